"""Surveys of the float tensors, for the remedies that change weights and ranges."""

from dataclasses import dataclass

import numpy as np

from qbisect_workers.fitting.rows import by_channel
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.worker import Subject, Worker

# A histogram's bin is a float's sign, exponent and first four binary digits, so that all samples share the bins.
SHIFT, SIGNED_BINS = 19, 2**12
SAMPLED_FROM, STRIDES, FOR_THE_BULK = 2**16, (13, 17, 19, 23), 64


@dataclass(frozen=True)
class OnSamples:
    subject: Subject
    samples: tuple[str, ...]

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps, *self.samples)


@dataclass(frozen=True)
class ChannelSpread(OnSamples):
    """For each tensor, (samples, 4, channels): the lowest value, the highest, the mean and the mean square."""

    tensors: tuple[str, ...]

    def run(self, worker: Worker) -> Arrays:
        found: dict[str, list[np.ndarray]] = {}
        for sample in self.samples:
            for arrays in worker.simulator(self.subject).trace({}, worker.arrays(sample), set(self.tensors)):
                for name, array in arrays.items():
                    rows = by_channel(array, 1)
                    # numpy is slow on many short rows, unless it can go along the columns.
                    ordered = np.asfortranarray(rows) if rows.shape[1] < rows.shape[0] else rows
                    means = np.stack([np.einsum("cv->c", rows), np.vecdot(rows, rows)]) / rows.shape[1]
                    found.setdefault(name, []).append(np.stack([ordered.min(1), ordered.max(1), *means]))
        return {name: np.stack(each) for name, each in found.items()}


@dataclass(frozen=True)
class Histograms(OnSamples):
    """For each tensor, a row of values and a row of how often each was seen."""

    tensors: tuple[str, ...]

    def run(self, worker: Worker) -> Arrays:
        counts = {name: np.zeros(2 * SIGNED_BINS, np.int64) for name in self.tensors}
        for sample in self.samples:
            for arrays in worker.simulator(self.subject).trace({}, worker.arrays(sample), counts):
                for name, array in arrays.items():
                    counts[name] += binned(np.ascontiguousarray(array, np.float32).ravel())
        middles = ((np.arange(2 * SIGNED_BINS, dtype=np.uint32) << SHIFT) + 2 ** (SHIFT - 1)).view(np.float32)
        middles[[0, SIGNED_BINS]] = 0
        seen = {name: (each > 0) & np.isfinite(middles) for name, each in counts.items()}
        return {name: np.stack([middles[where], counts[name][where]]) for name, where in seen.items()}


def binned(values: np.ndarray) -> np.ndarray:
    """A large tensor's tails are counted exactly, as they decide a range. Its bulk is sampled, which is far quicker."""

    def counted(some: np.ndarray) -> np.ndarray:
        return np.bincount(some.view(np.uint32) >> SHIFT, minlength=2 * SIGNED_BINS)

    stride = next((each for each in STRIDES if len(values) % each), None)  # so that it meets every row and channel
    if len(values) < SAMPLED_FROM or stride is None:
        return counted(values)
    some = values[::stride].copy()
    low, high = (end.reduce(some[::FOR_THE_BULK]) for end in (np.fmin, np.fmax))
    return stride * counted(some[(some >= low) & (some <= high)]) + counted(values[(values < low) | (values > high)])
