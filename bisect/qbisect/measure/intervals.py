"""How far a score could move with other samples."""

from collections.abc import Sequence

import numpy as np

from qbisect.metrics.scoring import Metric, Rows

RESAMPLES = 1000


def draws(count: int, times: int = RESAMPLES) -> np.ndarray:
    """For each draw of so many samples, how often it holds each of them."""
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), times)


def resampled(metric: Metric, models: Sequence[Rows]) -> np.ndarray:
    """A bootstrap: a row of scores for each model. Every model gets the same draws, so differences are paired."""
    counts = draws(len(models[0]))
    return np.array([metric.drawn(rows, counts) for rows in models])


def interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95%."""
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high
