"""The ways to run one layer in int8, each with its expected noise and the work that it saves.

Both come from the samples and the shapes, and not from a clock. So the order of the plans is the same in every run.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np

from qbisect_workers.graph.cpu_weights import safe_steps

# In float multiply-adds: what int8 saves of one, and what one more pass over a tensor costs for each value.
SAVED, PASS = 0.42, 30.0
DYNAMIC_PASSES, CONV_PASSES = 0.4, 1.5  # a Conv's tensors change their layout too
STRENGTHS = (0.25, 0.5, 0.75, 1.0)  # of smoothing: how much of each channel's range moves into the weights
QUIETEST = 0.02  # of the usual channel's peak. A channel that the samples never wake must not be scaled without end.


@dataclass(frozen=True)
class Moments:
    """Of one tensor: a row for each sample, and a column for each channel."""

    lows: np.ndarray
    highs: np.ndarray
    sums: np.ndarray
    squares: np.ndarray
    counts: np.ndarray

    def of(self, samples: slice) -> "Moments":
        return Moments(*(table[samples] for table in vars(self).values()))

    @property
    def mean(self) -> np.ndarray:
        return self.sums.sum(0) / self.counts.sum(0)

    @property
    def variance(self) -> np.ndarray:
        return np.maximum(self.squares.sum(0) / self.counts.sum(0) - self.mean**2, 0)


@dataclass(frozen=True)
class Scheme:
    dynamic: bool = False  # the input's range is found at each run
    strength: float = 0.0
    centred: bool = False  # each channel's middle moves into the bias

    def transform(self, seen: Moments, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The shift and the factor of each input channel. SmoothQuant, Xiao et al. 2022."""
        low, high = seen.lows.min(0), seen.highs.max(0)
        shift = (low + high) / 2 * self.centred
        if not self.strength:
            return shift.astype(np.float32), np.ones(len(shift), np.float32)
        peaks, norms = _floored(np.maximum(high - shift, shift - low)), _floored(np.linalg.norm(weights, axis=1))
        return shift.astype(np.float32), (norms ** (1 - self.strength) / peaks**self.strength).astype(np.float32)

    def saving(self, seen: Moments, weights: np.ndarray, behind_norm: bool) -> float:
        passes = 1 + DYNAMIC_PASSES * self.dynamic + (0 if behind_norm else bool(self.strength) + self.centred)
        return float(seen.counts.mean() * (SAVED * weights.size - PASS * passes * len(weights)))


def matmul_noises(seen: Moments, weights: np.ndarray, smooth: bool) -> dict[Scheme, float]:
    """The noise power in the outputs. Ranges come from half of the samples and are tried on the others."""
    known, tried = seen.of(slice(0, None, 2)), seen.of(slice(len(seen.lows) > 1, None, 2))
    noises, powers = {}, np.einsum("ij,ij->i", weights, weights, dtype=float)
    for strength, centred in product((0.0, *STRENGTHS), (False, True)) if smooth else [(0.0, False)]:
        shift, factor = Scheme(False, strength, centred).transform(known, weights)
        lows, highs = (tried.lows - shift) * factor, (tried.highs - shift) * factor
        gains, variance = powers / factor**2, seen.variance * factor**2
        rounding = variance.sum() * np.square(safe_steps(weights / factor[:, None]), dtype=float).sum() / 12
        low, high = span((known.lows - shift) * factor, (known.highs - shift) * factor)
        beyond = np.maximum(low - lows, 0) ** 2 + np.maximum(highs - high, 0) ** 2
        clipping = (beyond.sum(0) / tried.counts.sum(0)) @ gains
        widths = np.maximum(highs.max(1), 0) - np.minimum(lows.min(1), 0)
        for dynamic, squared in ((False, (high - low) ** 2), (True, np.mean(widths**2))):
            noise = rounding + squared / 255**2 / 12 * gains.sum() + clipping * (not dynamic)
            noises[Scheme(dynamic, strength, centred)] = float(noise)
    return noises


def conv_saving(seen: Moments, result: Moments, weights: np.ndarray) -> float:
    values = sum(each.counts.sum(1).mean() for each in (seen, result))
    return float(SAVED * weights.size * result.counts.mean() - PASS * CONV_PASSES * values)


def span(lows: np.ndarray, highs: np.ndarray) -> tuple[float, float]:
    return float(lows.min(initial=0)), float(highs.max(initial=0))


def _floored(values: np.ndarray) -> np.ndarray:
    return np.maximum(values, QUIETEST * values.mean() or 1)
