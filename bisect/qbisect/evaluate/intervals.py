"""How far a score could move with other samples."""

import math
from collections.abc import Sequence

import numpy as np

from qbisect.metrics.scoring import Metric, Rows

RESAMPLES = 1000
Z = 1.96


def draws(count: int, times: int = RESAMPLES, scenes: Sequence[int] | None = None) -> np.ndarray:
    """For each draw of so many samples, how often it holds each of them. The samples of a scene come together."""
    places = np.arange(count) if scenes is None else np.unique(scenes, return_inverse=True)[1]
    count = places.max() + 1
    return np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), times)[:, places]


def resampled(metric: Metric, models: Sequence[Rows], scenes: Sequence[int] | None = None) -> np.ndarray:
    """A bootstrap: a row of scores for each model. Every model gets the same draws, so differences are paired."""
    counts = draws(len(models[0]), scenes=scenes)
    return np.array([metric.drawn(rows, counts) for rows in models])


def score_interval(metric: Metric, rows: Rows, scenes: Sequence[int] | None = None) -> tuple[float, float]:
    """A bootstrap of cases that all agree has no width, however few they are."""
    low, high = interval(resampled(metric, [rows], scenes))
    return min(low, least_share(*counted) if (counted := metric.counted(rows)) else low), high


def least_share(agreed: float, possible: float) -> float:
    """The lower end of Wilson's 95% interval."""
    if not possible:
        return 0.0
    spread = Z * math.sqrt(agreed * (possible - agreed) / possible + Z**2 / 4)
    return float(max(agreed + Z**2 / 2 - spread, 0) / (possible + Z**2))


def interval(values: np.ndarray) -> tuple[float, float]:
    """The central 95%."""
    low, high = np.quantile(values, [0.025, 0.975]).tolist()
    return low, high
