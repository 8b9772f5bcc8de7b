"""Parts of the outputs that have ranges of their own, such as a detector's pixel boxes and its 0..1 scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from qbisect.errors import listing

RANGE_GAP = 8.0  # channels whose ranges lie this far apart, with none between, are different parts
EMPTY_SHARE, EMPTY_RANGE = 1e-4, 1e-2  # a channel under both, of the widest range and as it is, holds nothing
CONSTANT_SPREAD = 1e-3
FLOAT_ROUNDING = 1e-5  # of a channel's range: a spread under it holds no signal
PROBABILITY = 1.001


@dataclass(frozen=True)
class Part:
    label: str
    output: int
    axis: int | None  # None for a whole output
    spans: tuple[tuple[int, int], ...]  # of channels
    power: float  # in a usual sample
    useful: float = 1.0  # the share of its power that counts as signal

    @staticmethod
    def products(parts: Sequence["Part"], ones: Sequence[np.ndarray], others: Sequence[np.ndarray]) -> list[float]:
        """The inner product of two sets of outputs, in each part."""
        axes = {part.output: part.axis for part in parts}
        by_channel = {output: _by_channel(ones[output], others[output], axis) for output, axis in axes.items()}
        return [sum(by_channel[part.output][start:stop].sum() for start, stop in part.spans) for part in parts]


def _by_channel(one: np.ndarray, other: np.ndarray, axis: int | None) -> np.ndarray:
    axes = list(range(one.ndim))
    with np.errstate(over="ignore", invalid="ignore"):
        if axis is None:
            sums = np.vecdot(*np.atleast_1d(one, other)).sum(dtype=float).reshape(1)
        else:
            sums = np.einsum(one, axes, other, axes, [axes[axis]]).astype(float)
    overflowed = one.dtype != float and not np.isfinite(sums).all()
    return _by_channel(one.astype(float), other, axis) if overflowed else sums


def find_parts(
    names: Sequence[str], surveys: Sequence[Mapping[str, np.ndarray]], open_axes: set[tuple[int, int]]
) -> tuple[Part, ...]:
    """Parts from a Channels survey of some samples. `open_axes` are (output, axis) whose size may vary."""
    parts: list[Part] = []
    for output, name in enumerate(names):
        best: list[Part] = []
        for axis in (1, -1):
            tables = [survey.get(f"{output} {axis}", np.empty(0)) for survey in surveys]
            if tables[0].size and len({table.shape for table in tables}) == 1 and (output, axis) not in open_axes:
                table = np.stack(tables)
                groups = _groups(table[:, 0].min(axis=0), table[:, 1].max(axis=0))
                power = table[:, 2].mean(axis=0)
                found = [_part(name, output, axis, group, power) for group in groups]
                best = max(best, found, key=len)
        power = float(np.mean([survey[f"{output} power"] for survey in surveys]))
        parts += best if len(best) > 1 else [Part(name, output, None, ((0, 1),), power)]
    return tuple(part for part in parts if part.power > 0) or tuple(parts)


def _groups(lows: np.ndarray, highs: np.ndarray) -> list[np.ndarray]:
    """Channels by range. Those that say nothing stand apart if large, and join the smallest part if not."""
    ranges, spreads = np.maximum(-lows, highs), highs - lows
    constant = spreads <= CONSTANT_SPREAD * ranges
    if (lows >= 0).all() and highs.max() <= PROBABILITY:
        return []
    # A score that never fires is still on the scale of the others.
    scores = (lows >= 0) & (highs <= PROBABILITY)
    ranges = np.where(scores, ranges[scores].max(initial=0), ranges)
    live = ~constant & (ranges >= min(EMPTY_SHARE * ranges[~constant].max(initial=0), EMPTY_RANGE)) & (ranges > 0)
    if not live.any():
        return []
    groups = _split_at_gaps(np.flatnonzero(live), ranges)
    quiet = ~live & (ranges <= ranges[groups[0]].max())
    groups[0] = np.append(groups[0], np.flatnonzero(quiet))
    large = np.flatnonzero(~live & ~quiet)
    varying = ~scores & (ranges >= EMPTY_RANGE) & (spreads > FLOAT_ROUNDING * ranges)
    pieces = [piece for group in (*groups, large) for piece in _offsets_apart(group, varying, spreads, ranges)]
    return [np.sort(piece) for piece in pieces if piece.size]


def _offsets_apart(group: np.ndarray, varying: np.ndarray, spreads: np.ndarray, ranges: np.ndarray) -> list[np.ndarray]:
    """A small signal on a large offset would be lost in the power of channels that vary far more."""
    *narrow, _ = _split_at_gaps(group[varying[group]], spreads)
    offsets = [piece[RANGE_GAP * spreads[piece] <= ranges[piece]] for piece in narrow]
    return [np.setdiff1d(group, np.concatenate([[], *offsets])), *offsets]


def _split_at_gaps(channels: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    order = channels[np.argsort(sizes[channels], kind="stable")]
    return np.split(order, np.flatnonzero(sizes[order[1:]] >= RANGE_GAP * sizes[order[:-1]]) + 1)


def _part(name: str, output: int, axis: int, channels: np.ndarray, power: np.ndarray) -> Part:
    runs = [
        [channel for _, channel in run] for _, run in groupby(enumerate(channels.tolist()), lambda at: at[1] - at[0])
    ]
    spans = tuple((run[0], run[-1] + 1) for run in runs)
    label = listing((f"{run[0]}-{run[-1]}" if run[1:] else run[0] for run in runs), 4)
    return Part(f"{name}, channels {label}", output, axis, spans, float(power[channels].sum()))
