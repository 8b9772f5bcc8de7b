"""The ranges that a first quantization needs."""

from dataclasses import dataclass

import numpy as np

from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.tasks.worker import Subject, Worker


@dataclass(frozen=True)
class Calibrate:
    """For each tensor, (samples, 3, channels): the lowest value, the highest and the mean."""

    subject: Subject
    samples: tuple[str, ...]
    tensors: tuple[tuple[str, int | None], ...]  # each with the axis of its channels; with None, it is one channel

    @property
    def blobs(self) -> tuple[str, ...]:
        return (self.subject.graph, self.subject.swaps, *self.samples)

    def run(self, worker: Worker) -> Arrays:
        axes, found = dict(self.tensors), dict[str, list[np.ndarray]]()
        for sample in self.samples:
            for arrays in worker.simulator(self.subject).trace({}, worker.arrays(sample), axes):
                for name, array in arrays.items():
                    if array.size:
                        found.setdefault(name, []).append(_statistics(array, axes[name]))
        return {name: np.stack(each) for name, each in found.items()}


def _statistics(array: np.ndarray, axis: int | None) -> np.ndarray:
    rows = array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
    with np.errstate(all="ignore"):  # a mask may hold minus infinity
        return np.stack([rows.min(1), rows.max(1), rows.mean(1)])
