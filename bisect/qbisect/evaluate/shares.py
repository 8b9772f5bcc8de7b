"""A probe's share of the quantized model's loss, estimated from the losses of both on a few samples."""

from collections.abc import Callable

import numpy as np

# Takes the probe's losses, the quantized model's on the same samples, and its mean over all samples.
Average = Callable[[np.ndarray, np.ndarray, float], float]
LEAST_OF_MEAN = 0.01  # no sample counts for less, or a single zero would decide a geometric mean


def mean_share(losses: np.ndarray, whole: np.ndarray, usual: float) -> float:
    """Each sample counts about equally, however noisy it is."""
    weights = _weights(whole, usual)
    return float(losses @ weights / (whole @ weights or 1))


def typical_share(losses: np.ndarray, whole: np.ndarray, usual: float) -> float:
    """The geometric mean, for an error that every sample has, as rounding is.

    Where a softmax is on the verge of another class, any small error may tip it, and that luck rules a plain mean.
    Luck does not explain a large share, though, which may be a fault that only some samples bring out.
    """
    mean, counted = mean_share(losses, whole, usual), whole > 0
    if not (mean > 0 and counted.any()):
        return mean
    logs = np.log(losses[counted] / whole[counted] + LEAST_OF_MEAN * mean)
    typical = np.exp(np.average(logs, weights=(whole * _weights(whole, usual))[counted]))
    return max(min(float(typical), mean), mean * min(mean, 1))


def scatter(losses: np.ndarray, whole: np.ndarray, usual: float) -> float:
    """The factor by which the share differs between samples: its geometric standard deviation."""
    mean, counted = mean_share(losses, whole, usual), whole > 0
    if not (mean > 0 and counted.sum() > 1):
        return 1.0
    return float(np.exp(np.log(losses[counted] / whole[counted] + LEAST_OF_MEAN * mean).std(ddof=1)))


def _weights(whole: np.ndarray, usual: float) -> np.ndarray:
    return 1 / (whole + usual / 4 + np.finfo(float).tiny)
