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
SHARPNESS = 8  # of the smooth step that counts a class as it overtakes
STEP = 1 / 255  # a probability that is rounded to 0 was under this
FAR = 10.0  # in logits: a range may clip a larger lead to this, and that is no noise
LEAST = 1e-30
# Training with smoothed labels makes a classifier less sure than it is right, by a temperature of down to about 0.8.
SURE, MOST_SMOOTHED = 0.98, 1.25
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
    ties_error: float = 0.0  # its relative standard error
    rivals: float = 1.0  # in a usual sample
    right: float = 1.0  # answers in a usual sample

    width = 4

    @property
    def outputs(self) -> tuple[int, ...]:
        return (self.output,)

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        expected, got = self.table(reference[self.output]), self.table(outputs[self.output])
        if not expected.size:
            return [0.0] * self.width
        classes = np.column_stack([_best(expected), got.argmax(axis=1)])  # the last is the model's answer
        logits, noisy = (np.take_along_axis(table, classes, axis=1).astype(float) for table in (expected, got))
        if self.probabilities:
            noisy = np.where(noisy > 0, noisy, np.minimum(logits, STEP))
        errors = self.logits(noisy) - (logits := self.logits(logits))

        variance, rivals = _variance(errors[:, :-1], _nearness(self.rivalling(logits, classes)[:, :-1]))
        rivals *= self.counting(classes[:, :2]).max(axis=1)
        # Near ties have only so much to lose. This is within a few percent of the integral over their leads.
        noise = rivals @ (variance / (1 + variance / NEAR))

        # A class that comes from far behind is counted where it is seen. One that nearly wins counts a little.
        # A mask has so many answers that it needs less of that.
        leads, weights = logits[:, :1] - logits, self.counting(classes)
        counts = (leads > NEAR) & ~self._only_moved(classes, classes[:, -1:])
        counts[:, :-1] &= classes[:, :1] == classes[:, -1:]
        left, span = leads - (errors - errors[:, :1]), np.clip(leads, NEAR, NEAR if self.task == "segmenter" else FAR)
        reach = np.clip(1 - left / span, 0, 2) ** SHARPNESS
        lost = counts * reach / (1 + reach) * -np.expm1(-leads) * np.maximum(weights, weights[:, :1])
        clear = softmax(logits[:, :-1])[:, 0] @ lost.max(axis=1) / self.right

        # One answer has few near rivals. The logits of the others have like noise, and steer better.
        broad = len(logits) == 1 and not self.probabilities
        return [noise, rivals.sum(), clear, errors[:, :-1].var(ddof=1) if broad else rivals @ variance / self.rivals]

    def drops(self, table: np.ndarray, counts: np.ndarray) -> Drops:
        near, clear = self._near_and_clear(table, counts)
        labels = {"segmenter": tr("the classes of the pixels"), "classifier": tr("the best class")}
        return {labels.get(self.task, tr("the tokens")): near + clear}

    def factor_error(self, table: np.ndarray) -> float:
        near, clear = self._near_and_clear(table, np.ones((1, len(table))))
        return self.ties_error * (near / (near + clear + LEAST)).item()

    def loss(self, table: np.ndarray) -> np.ndarray:
        return self.ties * table[:, 3] + table[:, 2]

    def table(self, output: np.ndarray) -> np.ndarray:
        table = class_table(output, self.axis, output.size * RIVALS if self.task == "ctc" else MOST_VALUES)
        return np.hstack([1 - table if self.probabilities else 0 * table, table]) if self.axis is None else table

    def logits(self, table: np.ndarray) -> np.ndarray:
        return self.sharpness * (np.log(np.maximum(table, LEAST)) if self.probabilities else table)

    def counting(self, classes: np.ndarray) -> np.ndarray:
        """How much each of these classes counts."""
        weights = np.ones(classes.shape)
        for kind, weight in self.weights:
            weights[classes == kind] = weight
        return weights

    def rivalling(self, logits: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Without the classes that could win and change nothing. A mask has enough near ties to spare its far ones."""
        harmless = self._only_moved(classes, classes[:, :2]) & (classes != classes[:, :1])
        if self.task == "segmenter":
            harmless |= logits[:, :1] - logits > 2 * NEAR
        return np.where(harmless, -np.inf, logits)

    def _near_and_clear(self, table: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        noise, rivals, clear, _ = (counts @ table).T
        return self.ties * noise / np.maximum(rivals, LEAST), clear / counts.sum(axis=1)

    def _only_moved(self, classes: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """In CTC a class may replace the winner, if a frame beside it had that class, and one has kept the winner."""
        if self.task != "ctc":
            return np.zeros(classes.shape, bool)

        def is_beside(tokens: np.ndarray, frames: np.ndarray) -> np.ndarray:
            padded = np.pad(frames, ((1, 1), (0, 0)), constant_values=-1)
            around = np.hstack([padded[:-2], padded[2:]])
            return (tokens[:, :, None] == around[:, None]).any(axis=2) | (tokens == self.weights[0][0])

        return is_beside(classes[:, :1], kept) & is_beside(classes, classes[:, :1])


def of_classes(examples: Examples, index: int, axis: int | None, task: str) -> Classes:
    arrays = [each[index] for each in examples.outputs if each[index].size]
    sums_to_one = axis is None or all(np.abs(array.sum(axis=axis) - 1).max() < 0.01 for array in arrays)
    fit = Classes(index, axis, task, sums_to_one and all(map(are_probabilities, arrays)))
    if not arrays:
        return fit
    tables = [fit.table(array) for array in arrays]
    best = [_best(table) for table in tables]
    count = min(each.shape[1] for each in best)  # it may vary, as where the classes are the places of a sequence
    classes = np.vstack([each[:, :count] for each in best])
    logits = fit.logits(np.vstack([np.take_along_axis(t, b[:, :count], 1) for t, b in zip(tables, best, strict=True)]))
    fit = replace(fit, weights=_class_weights(classes[:, 0], task))
    counted, pairs = fit.counting(classes[:, 0]), fit.counting(classes[:, :2]).max(axis=1)
    sharpness = _sharpness(logits, counted, tables[0].shape[1])
    if task == "classifier":
        sharpness = max(
            sharpness, _unsmoothed(fit.logits(np.vstack([t for t in tables if t.shape == tables[0].shape])))
        )

    chances, logits = softmax(sharpness * logits), fit.rivalling(sharpness * logits.astype(float), classes)
    tied = chances[:, :2].mean(axis=1) * (1 - np.square(softmax(logits / TIE)).sum(axis=1))
    # With one tie more than was seen, as a model that shows none still has some.
    right, rivals = counted @ chances[:, 0] + 1 / 2, pairs @ _variance(chances, _nearness(logits))[1] + 1
    ties = (pairs @ tied + 1 / 4) / (2 * TIE) / right
    example = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    apart = np.bincount(example, pairs * tied / (2 * TIE * ties) - counted * chances[:, 0])
    error = apart.std() * np.sqrt(len(apart)) / right
    sharpness, ties, error, rivals, right = rounded(
        np.array([sharpness, ties, error, rivals / len(arrays), right / len(arrays)])
    )
    return replace(fit, sharpness=sharpness, ties=ties, ties_error=error, rivals=rivals, right=right)


def class_table(output: np.ndarray, axis: int | None, most: int = MOST_VALUES) -> np.ndarray:
    """A row for each answer, or for a fixed random choice of them, and a column for each class."""
    moved = output[..., None] if axis is None else np.moveaxis(output, axis, -1)
    places = moved.shape[:-1]
    wanted = max(most // max(moved.shape[-1], RIVALS), RIVALS)
    if np.prod(places) <= wanted:
        return moved.reshape(int(np.prod(places)), moved.shape[-1])
    return moved[np.unravel_index(np.random.default_rng(0).integers(np.prod(places), size=wanted), places)]


def _best(table: np.ndarray) -> np.ndarray:
    """The best classes of each row, in order. Many rows need fewer each."""
    count = RIVALS if len(table) == 1 else RIVALS // 4
    if table.shape[1] <= count:
        return np.argsort(-table, axis=1, kind="stable")
    some = np.sort(np.argpartition(-table, count, axis=1)[:, :count])
    return np.take_along_axis(some, np.argsort(-np.take_along_axis(table, some, axis=1), axis=1, kind="stable"), axis=1)


def _nearness(logits: np.ndarray) -> np.ndarray:
    """It never reaches 0, so that samples with no near tie still tell the noise."""
    return 1 / (1 + np.square(np.square((logits[:, :1] - logits) / NEAR)))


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


def _unsmoothed(logits: np.ndarray) -> float:
    """The factor on the logits with which the model is sure of its easiest quarter of the samples."""
    factors = np.linspace(1, MOST_SMOOTHED, 6)
    sure = (each for each in factors if np.quantile(softmax(each * logits).max(axis=1), 3 / 4) >= SURE)
    return float(next(sure, MOST_SMOOTHED))
