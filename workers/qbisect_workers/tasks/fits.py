"""Surveys of the float tensors, for the remedies that change weights and ranges."""

from dataclasses import dataclass

import numpy as np

from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.worker import Subject, Worker

# A histogram's bin is a float's sign, exponent and first four binary digits, so that all samples share the bins.
SHIFT, SIGNED_BINS = 19, 2**12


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
                    rows = array.swapaxes(0, 1).reshape(array.shape[1], -1)
                    squares = np.einsum("cv,cv->c", rows, rows) / rows.shape[1]
                    found.setdefault(name, []).append(np.stack([rows.min(1), rows.max(1), rows.mean(1), squares]))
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
                    bins = np.ascontiguousarray(array, np.float32).view(np.uint32).ravel() >> SHIFT
                    counts[name] += np.bincount(bins, minlength=2 * SIGNED_BINS)
        middles = ((np.arange(2 * SIGNED_BINS, dtype=np.uint32) << SHIFT) + 2 ** (SHIFT - 1)).view(np.float32)
        middles[[0, SIGNED_BINS]] = 0
        seen = {name: (each > 0) & np.isfinite(middles) for name, each in counts.items()}
        return {name: np.stack([middles[where], counts[name][where]]) for name, where in seen.items()}
