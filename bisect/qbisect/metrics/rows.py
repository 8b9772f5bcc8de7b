"""The statistics that workers return for a model, a row for each sample."""

from dataclasses import dataclass, replace

import numpy as np

from qbisect.metrics.parts import Part

EXACT_DB = 150.0  # stands for no error at all; float32 itself ends near there


def decibels(signal: np.ndarray | float, noise: np.ndarray | float) -> np.ndarray:
    tiny = np.finfo(float).tiny
    ratio_db = 10 * (np.log10(np.maximum(signal, tiny)) - np.log10(np.maximum(noise, tiny)))
    return np.where(np.equal(noise, 0), EXACT_DB, np.clip(ratio_db, -EXACT_DB, EXACT_DB))


@dataclass(frozen=True)
class Rows:
    parts: tuple[Part, ...]
    counted: np.ndarray  # the share of each part's power that the metric counts as signal
    noise: np.ndarray  # a column for each part
    power: np.ndarray  # of the float model
    overlap: np.ndarray  # the inner product of the error and another model's
    tally: np.ndarray  # the metric's own columns
    estimates: np.ndarray  # those of the estimators of the drop
    ruined: np.ndarray  # an output lost its numbers or its shape
    logits: np.ndarray  # their noise. It comes with the overlap.
    pooling: int = 1  # samples that each row is the sum of

    def __len__(self) -> int:
        return len(self.noise)

    @property
    def signal(self) -> np.ndarray:
        return self.power * self.counted

    @property
    def typical(self) -> np.ndarray:
        """Each part's usual signal."""
        return np.array([part.power / part.useful or 1.0 for part in self.parts]) * self.counted

    @property
    def parts_db(self) -> np.ndarray:
        parts_db = decibels(self.signal.sum(axis=0), self.noise.sum(axis=0))
        return np.minimum(parts_db, 0) if self.ruined.any() else parts_db

    def pooled(self, counts: np.ndarray) -> "Rows":
        """A row of sums for each row of `counts`, which says how often each sample is drawn.

        Ruined samples stand for all of their draw, so that good ones, however many, do not make up for them.
        """
        hits = counts * self.ruined
        ruined = hits.any(axis=1)
        counts = np.where(ruined[:, None], hits, counts)
        counts = counts * (len(self) / counts.sum(axis=1, keepdims=True))
        noise, power, overlap, tally = (counts @ table for table in (self.noise, self.power, self.overlap, self.tally))
        return replace(self, noise=noise, power=power, overlap=overlap, tally=tally, pooling=len(self), ruined=ruined)
