"""Outputs of no known task. Each channel must hold alone, and so must small values beside large ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qbisect.metrics.drop.protocol import GOAL_DROP, Drops, Estimator, means, rounded
from qbisect.metrics.examples import SQUASHING_OPS, Examples
from qbisect.metrics.parts import EMPTY_RANGE, EMPTY_SHARE, FLOAT_ROUNDING, PROBABILITY
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs

MOST_CHANNELS = 4096
GROUPS = 64  # more channels than this share a column of the tally with those of like size
MOST_VALUES = 1 << 16  # of an example that are looked at
MISSES = 0.1  # the share of samples, or of values, that may be wrong
# Gaussian errors of any mix of sizes pass t at most 0.33 times their mean square over t squared.
TAIL = 0.33 / MISSES
DECADE = 10.0  # between the quartiles of the sizes of values. A Gaussian's are 3.6 times apart.


@dataclass(frozen=True)
class Channels(Estimator):
    """The noise of each channel over its own variance, and the error of each value over its own size."""

    output: int
    name: str
    axis: int | None
    variances: tuple[float, ...]
    smallest: tuple[float, ...]  # of each channel: the size of its small values. 0 if those need no check.

    @property
    def outputs(self) -> tuple[int, ...]:
        return ()

    @property
    def width(self) -> int:
        return 1 + min(len(self.variances), GROUPS)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        if not reference[self.output].size:
            return [0.0] * self.width
        expected, got = (_by_channel(each[self.output], self.axis) for each in (reference, outputs))
        if len(expected) != len(self.variances):
            return [0.0] * self.width
        errors, smallest = np.square(got - expected, dtype=float), np.array(self.smallest)
        sized = smallest > 0
        sizes = np.square(expected[sized], dtype=float) + np.square(smallest[sized, None])
        noise = (errors.mean(axis=1) / self.variances)[self._order]
        starts = self._starts
        return [
            (errors[sized] / sizes).mean() if sized.any() else 0,
            *np.add.reduceat(noise, starts[:-1]) / np.diff(starts),
        ]

    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        pooled = means(table, counts)
        worst = self._order[self._starts[pooled[:, 1:].mean(axis=0).argmax()]]
        drops = {tr("the small values of {output}", output=self.name): TAIL * pooled[:, 0]}
        channel = tr("channel {index} of {output}", index=worst, output=self.name)
        return drops | {self.name if self.axis is None else channel: pooled[:, 1:].max(axis=1)}

    def loss(self, table: np.ndarray) -> np.ndarray:
        """The smallest channels weigh most. An error in a large one shows in its part's noise anyway."""
        weights = 1 / np.array(self.variances)[self._order[self._starts[:-1]]]
        return TAIL * table[:, 0] + table[:, 1:] @ weights / weights.sum()

    @property
    def _order(self) -> np.ndarray:
        return np.argsort(self.variances, kind="stable")

    @property
    def _starts(self) -> np.ndarray:
        return np.arange(self.width) * len(self.variances) // (self.width - 1)


@dataclass(frozen=True)
class WholeNumbers(Estimator):
    """Indexes, counts and labels. Each is right or wrong."""

    output: int
    name: str

    width = 1

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        wrong = np.abs(outputs[self.output] - reference[self.output]) >= 0.5
        return [wrong.mean() if wrong.size else 0.0]

    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        return {tr("the whole numbers of {output}", output=self.name): self.loss(means(table, counts))}

    def loss(self, table: np.ndarray) -> np.ndarray:
        return table[:, 0] * GOAL_DROP / MISSES


def nine_in_ten(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each draw, the value that nine of its samples in ten do not pass."""
    order = np.argsort(values, kind="stable")
    reached = counts[:, order].cumsum(axis=1)
    return values[order][(reached >= (1 - MISSES) * reached[:, -1:]).argmax(axis=1)]


def of_values(examples: Examples, index: int) -> Estimator:
    if examples.holds_whole_numbers(index):
        return WholeNumbers(index, examples.name(index))
    shape = examples.shapes[index]
    axes: list[int | None] = [
        a for a in range(len(shape) > 1, len(shape)) if 1 < shape[a] <= MOST_CHANNELS and examples.is_fixed(index, a)
    ]
    fits = (_channels(examples, index, axis) for axis in axes or [None])
    # The axis of the channels is the one along which the sizes differ most.
    return max(fits, key=lambda fit: np.log(np.mean(fit.variances)) - np.mean(np.log(fit.variances)))


def _channels(examples: Examples, index: int, axis: int | None) -> Channels:
    arrays, ops = [each[index] for each in examples.outputs], examples.last_ops(index)
    tables = [_by_channel(array, axis) for array in arrays if array.size] or [np.zeros((1, 1))]
    rng = np.random.default_rng(0)
    tables = [t[:, rng.integers(t.shape[1], size=MOST_VALUES // len(t))] if t.size > MOST_VALUES else t for t in tables]
    values = np.concatenate(tables, axis=1, dtype=float)
    sizes, variances = np.abs(values), values.var(axis=1)
    ranges, powers = sizes.max(axis=1), np.square(values).mean(axis=1)
    tenth, quarter, median, three_quarters = np.quantile(sizes, [0.1, 0.25, 0.5, 0.75], axis=1)

    variances = np.where((variances <= np.square(FLOAT_ROUNDING * ranges)) | examples.in_stream, powers, variances)
    empty = (ranges < min(EMPTY_SHARE * ranges.max(), EMPTY_RANGE)) | (variances == 0)
    variances[empty] = variances[~empty].min() if not empty.all() else 1
    # A score that hardly ever fires is on the scale of those that do.
    scores = (values.min(axis=1) >= 0) & (ranges <= PROBABILITY) & bool(ops & SQUASHING_OPS)
    rare = (values.min(axis=1) >= 0) & ((2 * median < np.sqrt(powers)) | (ranges < EMPTY_RANGE))
    for alike in (scores & (rare | (ops <= SQUASHING_OPS)), (median == 0) & ~scores):
        variances[alike] = np.maximum(variances[alike], variances[scores | alike].max(initial=0))

    # A depth or a size is judged by its ratio. Values of both signs pass through 0, so some are small by chance.
    smallest = np.where(values.min(axis=1) > 0, tenth, np.where(three_quarters > DECADE * quarter, quarter, 0))
    smallest[scores | empty | (quarter == 0)] = 0
    return Channels(index, examples.name(index), axis, rounded(variances), rounded(smallest))


def _by_channel(array: np.ndarray, axis: int | None) -> np.ndarray:
    return array.reshape(1, -1) if axis is None else np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)
