"""Metrics of the outputs as signals, for a model of any task."""

from collections.abc import Sequence

import numpy as np

from qbisect.metrics.scoring import Metric, Rows, decibels
from qbisect_workers.tasks.probes import Outputs

BROKEN_DB = 10.0  # the noise has a third of the signal's amplitude


class Auto(Metric):
    """The SQNR of the worst part of the outputs, for what is useful in it."""

    name, unit, broken = "auto", "dB", BROKEN_DB
    useful_only = True

    def scores(self, rows: Rows) -> np.ndarray:
        return decibels(rows.signal, rows.noise).min(axis=1)


class Sqnr(Metric):
    """Signal over noise, with the power of each pooled over outputs and samples."""

    name, unit, broken = "sqnr", "dB", BROKEN_DB

    def scores(self, rows: Rows) -> np.ndarray:
        return decibels(rows.signal.sum(axis=1), rows.noise.sum(axis=1))

    def weigh(self, powers: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return powers.sum(axis=1) / typical.sum()


class Cosine(Metric):
    """The cosine of all outputs as one vector, averaged over samples."""

    name, broken = "cosine", 0.95

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        expected, got = (
            np.concatenate([array.ravel() for array in arrays], dtype=float) for arrays in (reference, outputs)
        )
        norms = np.linalg.norm(expected) * np.linalg.norm(got)
        return [expected @ got / norms if norms else float(np.array_equal(expected, got))]

    def scores(self, rows: Rows) -> np.ndarray:
        return rows.tally[:, 0] / rows.pooling

    def score_loss(self, rows: Rows) -> np.ndarray:
        return np.maximum(1 - rows.tally[:, 0], 0)

    def weigh(self, powers: np.ndarray, typical: np.ndarray) -> np.ndarray:
        return Sqnr().weigh(powers, typical)
