"""What every metric shares: a score against the float model, the estimated drop, and a loss that steers the search."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from qbisect.metrics.drop.finding import Told
from qbisect.metrics.drop.protocol import Drops
from qbisect.metrics.drop.reading import Reading
from qbisect.metrics.examples import Examples, as_floats
from qbisect.metrics.logits import logit_noise
from qbisect.metrics.parts import Part
from qbisect.metrics.rows import Rows, decibels
from qbisect.wording import tr
from qbisect_workers.runtimes.sessions import ModelError
from qbisect_workers.tasks.probes import Outputs

__all__ = ["Metric", "Rows", "Scorer", "decibels"]

LEAST_DROP = 1e-12  # so that drops have a logarithm


@dataclass(frozen=True, kw_only=True)
class Metric:
    name: ClassVar[str]
    unit: ClassVar[str] = ""
    healthy: ClassVar[float | None] = None  # from here up nothing needs doing; None leaves that to the worst part
    broken: ClassVar[float] = -np.inf  # below this a model is of no use
    useful_only: ClassVar[bool] = False  # an offset, and an input that passes through, are no signal
    tells: ClassVar[Told] = None  # the task that a user names with this metric

    reading: Reading = field(default_factory=Reading)
    steers_by_drop: bool = False  # or else by the score
    sign: int = 1  # -1 if the user's own figure is better when it is lower. Scores are that figure times this.

    @property
    def task(self) -> str:
        """What the outputs are read as: classifier, detector, segmenter, ctc, embedding, decoder, or else signal."""
        return self.reading.task

    def fitted(self, examples: Examples) -> tuple["Metric", list[str]]:
        """The metric for outputs like these, and notes on how it reads them. Raises InputError if it cannot."""
        return self, []

    def check_rows(self, rows: Rows) -> None:
        """Raise InputError if these samples give the metric nothing to compare."""

    def tally(self, reference: Outputs, outputs: Outputs) -> Sequence[float]:
        return ()

    def collate(self, tally: np.ndarray) -> np.ndarray:
        """The columns that `scores` reads, from the tallies of all samples. Only here can samples be compared."""
        return tally

    def scores(self, rows: Rows) -> np.ndarray:
        """Of each row."""
        raise NotImplementedError

    def score(self, rows: Rows) -> float:
        return self.drawn(rows, np.ones((1, len(rows)))).item()

    def drawn(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        """The score of each draw of samples. A ruined one gets 0 at most, if the metric's scale is known."""
        pooled = rows.pooled(counts)
        scores = self.scores(pooled)
        return np.where(pooled.ruined & np.isfinite(self.broken), np.minimum(scores, 0), scores)

    def drops(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        """For each draw of samples, the estimated share of the task's accuracy that is lost, over 0 and up to 1."""
        drops = np.nan_to_num(np.max([*self._drops(rows, counts).values()], axis=0), nan=np.inf)
        drops = drops.clip(LEAST_DROP, 1 / LEAST_DROP)
        return drops / (1 + drops**4) ** (1 / 4)  # under 1, and still smaller for a model that is less ruined

    def drop(self, rows: Rows) -> float:
        return self.drops(rows, np.ones((1, len(rows)))).item()

    def limiting(self, rows: Rows) -> str:
        """A few words on what sets the drop."""
        drops = self._drops(rows, np.ones((1, len(rows))))
        return max(drops, key=lambda label: drops[label].item())

    def factor_error(self, rows: Rows) -> float:
        """A relative standard error of the drop, beside that which draws of the samples show."""
        return self.reading.factor_error(rows, self.limiting(rows))

    def score_drops(self, rows: Rows, counts: np.ndarray) -> Drops:
        """What the score itself tells of the drop."""
        return {}

    def _drops(self, rows: Rows, counts: np.ndarray) -> Drops:
        ruined = {
            tr("outputs that are NaN or infinite, or have another shape"): (counts @ rows.ruined > 0) / LEAST_DROP
        }
        return self.reading.drops(rows, counts) | self.score_drops(rows, counts) | ruined

    def counted(self, rows: Rows) -> tuple[float, float] | None:
        """How many cases agree, and of how many, if the score is at most that share."""
        return None

    def cautious(self, rows: Rows) -> float:
        """A low estimate of the score on many more samples like these."""
        return self.score(rows)

    def loss(self, rows: Rows) -> np.ndarray:
        """For each sample, a smooth error that steers the search. Independent sources of it add up."""
        return self.reading.loss(rows) if self.steers_by_drop else self.score_loss(rows)

    def for_loss(self) -> "Metric":
        """With the same loss. To estimate the drop takes time, so that is left out unless it steers."""
        return self if self.steers_by_drop else replace(self, reading=replace(self.reading, estimators=()))

    def score_loss(self, rows: Rows) -> np.ndarray:
        return self.weigh(rows.noise, rows.typical)

    def weigh(self, powers: np.ndarray, typical: np.ndarray) -> np.ndarray:
        """For each sample, one power for all parts of the outputs."""
        return (powers / typical).sum(axis=1)


@dataclass(frozen=True)
class Scorer:
    """Runs on the workers, and turns outputs into a row."""

    metric: Metric
    parts: tuple[Part, ...]

    def row(self, reference: Outputs, outputs: Outputs, beside: Outputs | None = None) -> np.ndarray:
        if not all(np.isfinite(expected).all() for expected in reference):
            raise ModelError(
                "The float model gives NaN or infinity for a sample. "
                "Check how the samples are scaled, or end the model before a mask of -inf"
            )
        reference, outputs = as_floats(reference), as_floats(outputs)
        ruined = not all(map(_is_sound, reference, outputs))
        outputs = _sound(reference, outputs) if ruined else outputs
        errors = _errors(reference, outputs)
        noise, signal = (Part.products(self.parts, arrays, arrays) for arrays in (errors, reference))
        overlap, logits = [0.0] * len(self.parts), np.nan
        if beside:
            overlap = Part.products(self.parts, errors, _errors(reference, _sound(reference, as_floats(beside))))
            logits = logit_noise(reference, outputs)
        tallies = self.metric.reading.tally(reference, outputs), self.metric.tally(reference, outputs)
        return np.concatenate([[ruined, logits], noise, signal, overlap, *tallies], dtype=float)

    def rows(self, table: np.ndarray) -> Rows:
        widths = [len(self.parts)] * 3 + [sum(estimator.width for estimator in self.metric.reading.estimators)]
        noise, power, overlap, estimates, tally = np.hsplit(table[:, 2:], np.cumsum(widths))
        counted = np.array([part.useful if self.metric.useful_only else 1.0 for part in self.parts])
        tally, ruined = self.metric.collate(tally), table[:, 0] > 0
        return Rows(self.parts, counted, noise, power, overlap, tally, estimates, ruined, table[:, 1])


def _is_sound(expected: np.ndarray, output: np.ndarray) -> bool:
    return output.shape == expected.shape and bool(np.isfinite(output).all())


def _sound(reference: Outputs, outputs: Outputs) -> Outputs:
    """An output that lost its shape, or its numbers, has lost all of its signal."""
    return [
        output if _is_sound(expected, output) else np.zeros_like(expected)
        for expected, output in zip(reference, outputs, strict=True)
    ]


def _errors(reference: Outputs, outputs: Outputs) -> Outputs:
    return [output - expected for expected, output in zip(reference, outputs, strict=True)]
