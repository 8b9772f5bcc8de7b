"""What every metric shares: the rows that workers return, and the protocol that reads them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from qbisect.metrics.logits import logit_noise
from qbisect.metrics.parts import Part
from qbisect_workers.runtimes.sessions import ModelError
from qbisect_workers.tasks.probes import Outputs

EXACT_DB = 150.0  # stands for no error at all; float32 itself ends near there


def decibels(signal: np.ndarray | float, noise: np.ndarray | float) -> np.ndarray:
    tiny = np.finfo(float).tiny
    ratio_db = 10 * (np.log10(np.maximum(signal, tiny)) - np.log10(np.maximum(noise, tiny)))
    return np.where(np.equal(noise, 0), EXACT_DB, np.clip(ratio_db, -EXACT_DB, EXACT_DB))


@dataclass(frozen=True)
class Rows:
    """One model's statistics, a row for each sample."""

    noise: np.ndarray  # a column for each part of the outputs
    signal: np.ndarray
    overlap: np.ndarray  # the inner product of its error and another model's
    tally: np.ndarray  # the metric's own columns
    typical: np.ndarray  # each part's usual signal
    pooling: int = 1  # samples that each row is the sum of
    ruined: np.ndarray = field(default_factory=lambda: np.zeros(1, bool))  # an output lost its numbers or its shape
    logits: np.ndarray = field(default_factory=lambda: np.full(1, np.nan))  # their noise. It comes with the overlap.

    def __len__(self) -> int:
        return len(self.noise)

    def pooled(self, counts: np.ndarray) -> "Rows":
        """A row of sums for each row of `counts`, which says how often each sample is drawn.

        Ruined samples stand for all of their draw, so that good ones, however many, do not make up for them.
        """
        hits = counts * self.ruined
        ruined = hits.any(axis=1)
        counts = np.where(ruined[:, None], hits * len(self) / np.maximum(hits.sum(axis=1, keepdims=True), 1), counts)
        tables = (self.noise, self.signal, self.overlap, self.tally)
        noise, signal, overlap, tally = (counts @ table for table in tables)
        return replace(self, noise=noise, signal=signal, overlap=overlap, tally=tally, pooling=len(self), ruined=ruined)

    @property
    def parts_db(self) -> np.ndarray:
        parts_db = decibels(self.signal.sum(axis=0), self.noise.sum(axis=0))
        return np.minimum(parts_db, 0) if self.ruined.any() else parts_db


@dataclass(frozen=True)
class Metric:
    name: ClassVar[str]
    unit: ClassVar[str] = ""
    healthy: ClassVar[float | None] = None  # from here up nothing needs doing; None leaves that to the worst part
    broken: ClassVar[float] = -np.inf  # below this a model is of no use
    useful_only: ClassVar[bool] = False  # an offset, and an input that passes through, are no signal
    by_item: ClassVar[bool] = False  # it needs the sequences of a batch apart, and a zero adds nothing to its scores

    @property
    def enough(self) -> float | None:
        """The score at which a plan needs no more."""
        return self.healthy

    def check(self, reference: Outputs) -> None:
        """Raise InputError if the metric cannot read outputs like these."""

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

    @property
    def task(self) -> str:
        """What the outputs are read as: classifier, detector, segmenter, ctc, embedding, or signal if unknown."""
        return "signal"

    def drops(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        """For each draw of samples, the estimated share of the task's accuracy that is lost, over 0 and up to 1."""
        pooled = rows.pooled(counts)
        return np.minimum(10 * 10 ** (-decibels(pooled.signal, pooled.noise).min(axis=1) / 10) + pooled.ruined, 1)

    def counted(self, rows: Rows) -> tuple[float, float] | None:
        """How many cases agree, and of how many, if the score is at most that share."""
        return None

    def cautious(self, rows: Rows) -> float:
        """A low estimate of the score on many more samples like these."""
        return self.score(rows)

    def loss(self, rows: Rows) -> np.ndarray:
        """For each sample, a smooth error that steers the search. Independent sources of it add up."""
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
        ruined = not all(map(_is_sound, reference, outputs))
        outputs = _sound(reference, outputs) if ruined else outputs
        errors = _errors(reference, outputs)
        noise, signal = (Part.products(self.parts, arrays, arrays) for arrays in (errors, reference))
        overlap, logits = [0.0] * len(self.parts), np.nan
        if beside:
            overlap = Part.products(self.parts, errors, _errors(reference, _sound(reference, beside)))
            logits = logit_noise(reference, outputs)
        tally = self.metric.tally(reference, outputs)
        return np.concatenate([[ruined, logits], noise, signal, overlap, tally], dtype=float)

    def rows(self, table: np.ndarray) -> Rows:
        noise, signal, overlap, tally = np.hsplit(table[:, 2:], len(self.parts) * np.arange(1, 4))
        typical = np.array([part.power or 1.0 for part in self.parts])
        useful = np.array([part.useful for part in self.parts])
        tally, ruined = self.metric.collate(tally), table[:, 0] > 0
        return Rows(noise, signal * useful, overlap, tally, typical, ruined=ruined, logits=table[:, 1])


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
