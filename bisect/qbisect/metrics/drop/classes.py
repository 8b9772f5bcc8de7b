"""The loss of right answers, where a model picks a class: for a sample, for each step of a sequence, or for each pixel.

The float model's probability of a class stands for the chance that it is the true one. An answer that changes costs the
difference of the two chances, so a near tie costs next to nothing. Noise of variance v in the logits changes answers
whose lead is under about its root, and each costs about its lead. So the drop is v, times how common near ties are.
That factor is found once, from the float model. Then v is all that the samples must tell, and few of them can.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbisect.metrics.detectors.protocol import are_probabilities, softmax
from qbisect.metrics.drop.protocol import Drops, Estimator, rounded
from qbisect.metrics.examples import Examples
from qbisect.wording import tr
from qbisect_workers.tasks.probes import Outputs

RIVALS = 32  # the best classes of each answer that are looked at
MOST_VALUES = 1 << 20  # of an output. A larger one is looked at in some places.
NEAR = 2.0  # in logits: a class that is further behind has under a seventh of the winner's chance
TIE = 0.5  # in logits: the width over which near ties are counted
STEP = 1 / 255  # a probability that is rounded to 0 was under this
LEAST = 1e-30
COMMON = 0.01  # of the pixels. Classes that cover more count as much as each other, as in mIoU.


@dataclass(frozen=True)
class Classes(Estimator):
    """Columns: the noise among near rivals, how many there are, the cost of clear answers that changed, and a loss."""

    output: int
    axis: int | None  # None for a mask with one channel
    task: str
    probabilities: bool  # or else logits
    weights: tuple[tuple[int, float], ...] = ()  # of the classes that count for less than 1
    sharpness: float = 1.0  # a factor on the logits
    ties: float = 1.0  # the drop for a variance of 1
    rivals: float = 1.0  # in a usual sample
    right: float = 1.0  # answers in a usual sample

    width = 4

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        expected, got = (class_table(each[self.output], self.axis) for each in (reference, outputs))
        if not expected.size:
            return [0.0] * self.width
        if self.axis is None:
            expected, got = self._with_background(expected), self._with_background(got)
        classes = np.column_stack([_best(expected), got.argmax(axis=1)])
        expected, got = (np.take_along_axis(table, classes, axis=1).astype(float) for table in (expected, got))
        if self.probabilities:
            got = np.where(got > 0, got, np.minimum(expected, STEP))
        logits, weights = self._logits(expected), self._weights(classes)
        errors, behind = (self._logits(got) - logits)[:, :-1], logits[:, :1] - logits

        near = 1 / (1 + (behind[:, :-1] / NEAR) ** 4)
        variance, rivals = _variance(errors, near)
        rivals *= weights[:, :2].max(axis=1)
        noise = rivals @ (variance / (1 + self.ties * variance))  # no answer can lose more than all
        # A class that overtakes from far behind is no matter of chance, and is counted as it is.
        lost = softmax(logits[:, :-1])[:, 0] * -np.expm1(-behind[:, -1]) * weights[:, [0, -1]].max(axis=1)
        clear = lost @ (behind[:, -1] > NEAR) / self.right
        # One answer has few near rivals. The logits of the others have like noise, and steer better.
        broad = len(logits) == 1 and not self.probabilities
        return [noise, rivals.sum(), clear, errors.var(ddof=1) if broad else noise / self.rivals]

    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        noise, rivals, clear, _ = (counts @ table).T
        drop = self.ties * noise / np.maximum(rivals, LEAST) + clear / counts.sum(axis=1)
        labels = {"segmenter": tr("the classes of the pixels"), "classifier": tr("the best class")}
        return {labels.get(self.task, tr("the tokens")): drop}

    def loss(self, table: np.ndarray) -> np.ndarray:
        return self.ties * table[:, 3] + table[:, 2]

    def _with_background(self, table: np.ndarray) -> np.ndarray:
        return np.hstack([1 - table if self.probabilities else 0 * table, table])

    def _logits(self, table: np.ndarray) -> np.ndarray:
        return self.sharpness * (np.log(np.maximum(table, LEAST)) if self.probabilities else table)

    def _weights(self, classes: np.ndarray) -> np.ndarray:
        weights = np.ones(classes.shape)
        for kind, weight in self.weights:
            weights[classes == kind] = weight
        return weights


def of_classes(examples: Examples, index: int, axis: int | None, task: str) -> Classes:
    arrays = [each[index] for each in examples.outputs]
    table = np.concatenate([_widened(class_table(array, axis), arrays, axis) for array in arrays])
    sums_to_one = axis is None or np.abs(table.sum(axis=1) - 1).max(initial=0) < 0.01
    fit = Classes(index, axis, task, bool(table.size and sums_to_one and are_probabilities(table)))
    if not table.size:
        return fit
    table = fit._with_background(table) if axis is None else table
    classes = _best(table)
    fit = replace(fit, weights=_class_weights(classes[:, 0], task))
    logits, weights = fit._logits(np.take_along_axis(table, classes, axis=1).astype(float)), fit._weights(classes)
    sharpness = _sharpness(logits, weights[:, 0], table.shape[1])
    logits, pairs = sharpness * logits, weights[:, :2].max(axis=1)

    chances, tied = softmax(logits), 1 - np.square(softmax(logits / TIE)).sum(axis=1)
    right = weights[:, 0] @ chances[:, 0] + 1 / 2
    # With one tie more than was seen, as a model that shows none still has some.
    ties = (pairs @ (chances[:, :2].mean(axis=1) * tied) + 1 / 4) / (2 * TIE) / right
    rivals = pairs @ _variance(logits, 1 / (1 + ((logits[:, :1] - logits) / NEAR) ** 4))[1] + 1
    sharpness, ties, rivals, right = rounded(np.array([sharpness, ties, rivals / len(arrays), right / len(arrays)]))
    return replace(fit, sharpness=sharpness, ties=ties, rivals=rivals, right=right)


def class_table(output: np.ndarray, axis: int | None, most: int = MOST_VALUES) -> np.ndarray:
    """A row for each answer, or for a fixed random choice of them, and a column for each class."""
    moved = output[..., None] if axis is None else np.moveaxis(output, axis, -1)
    places = moved.shape[:-1]
    wanted = max(most // max(moved.shape[-1], RIVALS), RIVALS)
    if np.prod(places) <= wanted:
        return moved.reshape(int(np.prod(places)), moved.shape[-1])
    return moved[np.unravel_index(np.random.default_rng(0).integers(np.prod(places), size=wanted), places)]


def _widened(table: np.ndarray, arrays: Sequence[np.ndarray], axis: int | None) -> np.ndarray:
    """The classes may be the places of a sequence, whose number varies."""
    lacking = 0 if axis is None else max(array.shape[axis] for array in arrays) - table.shape[1]
    return np.pad(table, ((0, 0), (0, lacking)), "minimum") if lacking else table


def _best(table: np.ndarray) -> np.ndarray:
    """The best classes of each row, in order."""
    if table.shape[1] <= RIVALS:
        return np.argsort(-table, axis=1, kind="stable")
    some = np.argpartition(-table, RIVALS, axis=1)[:, :RIVALS]
    return np.take_along_axis(some, np.argsort(-np.take_along_axis(table, some, axis=1), axis=1), axis=1)


def _variance(errors: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row, with its degrees of freedom. An error that all classes share changes no answer."""
    errors, total = errors - errors[:, :1], weights.sum(axis=1)
    others = weights[:, 1:].sum(axis=1)
    freedom = (others * (total + 1) - np.square(weights[:, 1:]).sum(axis=1)) / total
    squares = (weights * errors**2).sum(axis=1) - np.square((weights * errors).sum(axis=1)) / total
    return np.maximum(squares, 0) / np.maximum(freedom, LEAST), freedom


def _class_weights(winners: np.ndarray, task: str) -> tuple[tuple[int, float], ...]:
    """A blank or a background is easy to get right, and nobody counts it. A majority counts as much as the rest."""
    shares = np.bincount(winners) / (len(winners) + 1)
    commonest = int(shares.argmax())
    if task == "ctc":
        return ((commonest, 0.0),)
    if task != "segmenter":
        return ((commonest, rounded(1 / shares[commonest] - 1)[0]),) if shares[commonest] > 1 / 2 else ()
    weights = {kind: rounded(COMMON / shares[kind])[0] for kind in np.flatnonzero(shares > COMMON).tolist()}
    return tuple((weights | ({0: 0.0} if commonest == 0 else {})).items())


def _sharpness(logits: np.ndarray, weights: np.ndarray, classes: int) -> float:
    """Scores such as cosines have no scale of their own, and would all look tied.

    A model in use is at least half way from chance to always right, so its logits are stretched until they say so.
    """
    some, factor = slice(None, None, -(-len(logits) // 4096)), 1.0
    logits, weights = logits[some], weights[some] + LEAST
    while factor < 1e6 and np.average(softmax(factor * logits)[:, 0], weights=weights) < (1 + 1 / classes) / 2:
        factor *= 1.1
    return factor
