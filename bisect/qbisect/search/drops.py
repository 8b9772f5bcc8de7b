"""The share of its accuracy that a model loses: estimated, and by the user's labels or score."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from qbisect import schema
from qbisect.diagnose.premises import ranges_without_holdout
from qbisect.evaluate.accuracy import Truth, UserScore, known_samples, true_scores
from qbisect.evaluate.evaluator import Evaluator
from qbisect.metrics.scoring import Rows
from qbisect.model.recipe import FLOAT, Recipe
from qbisect.search.trials import Trial
from qbisect_workers.graph.edits import Clamp
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.probes import Probe, Simulated

BOUND = 1.645  # standard errors from an estimate to its one-sided 95% bound
UNSEEN_EVENTS = 3  # that none of n samples showed a wrong answer puts their share under 3 / n, at 95%
LEAST_DROP = 1e-12


@dataclass(frozen=True)
class Drop:
    value: float
    low: float  # each bound aims at 95%
    high: float
    count: int  # of samples, with near copies as one
    source: schema.DropSource = "estimate"

    def adding(self, more: float) -> "Drop":
        return replace(
            self, value=min(self.value + more, 1), low=min(self.low + more, 1), high=min(self.high + more, 1)
        )

    def widened(self, error: float) -> "Drop":
        """By a relative standard error from another source."""
        down, up = (math.exp(math.hypot(math.log(end / self.value), BOUND * error)) for end in (self.low, self.high))
        return replace(self, low=self.value / down, high=min(self.value * up, 1))

    def needed(self, most: float) -> int:
        """About how many samples would put both bounds on one side of this level."""
        reach = self.high - self.value if self.value <= most else self.value - self.low
        count = self.count * max(reach / max(abs(most - self.value), most / 10), 1) ** 2
        return int(float(f"{max(count, 2 * self.count):.2g}"))


def in_db(drop: np.ndarray | float) -> np.ndarray:
    return -10 * np.log10(np.maximum(drop, LEAST_DROP))


def estimated_drop(evaluator: Evaluator, rows: Rows, samples: Sequence[str]) -> Drop:
    """To steer by. Its skew is left out, as one sample can change that a lot."""
    return bounded(*_drawn(evaluator, rows, samples))


def _drawn(evaluator: Evaluator, rows: Rows, samples: Sequence[str]) -> tuple[float, np.ndarray, int]:
    drops = evaluator.metric.drops(rows, np.vstack([np.ones(len(rows)), evaluator.draws(samples)]))
    return drops[0].item(), drops[1:], evaluator.samples.count_scenes(samples)


def deciding(estimate: Drop, truth: Drop | None, most: float) -> Drop:
    """The truth decides, unless its samples are too few to prove anything and it does not speak against a "Yes"."""
    if truth and (truth.high <= most or truth.low > most):
        return truth
    return truth if truth and estimate.low <= most < truth.value else estimate


@dataclass(frozen=True, eq=False)
class Judge:
    evaluator: Evaluator
    reference: Probe
    truth: Truth | None

    def drops(self, trial: Trial, samples: Sequence[str]) -> tuple[Drop, Drop | None]:
        """The estimate, and the true drop if some of these samples have labels."""
        assert trial.artefact.probe
        (rows,) = self.evaluator.rows([trial.artefact.probe], samples, self.reference)
        metric = self.evaluator.metric
        bounds = bounded if metric.task == "signal" else bounded_with_skew  # its goals spare one sample in ten
        estimate = bounds(*_drawn(self.evaluator, rows, samples)).widened(metric.factor_error(rows))
        return estimate.adding(self.hidden_clipping(trial.changes)), self._true_drop(trial.artefact.probe, samples)

    def hidden_clipping(self, changes: Recipe) -> float:
        """The drop from clipping that no sample shows, because all of them set the ranges."""
        roomy = {*changes.spans, *(name for name, bits in changes.bits.items() if bits == FLOAT)}
        clamps = () if changes.is_remade else tuple(clamp for clamp in self._clamps if clamp.tensor not in roomy)
        held = self.evaluator.samples.holdout
        return self.evaluator.metric.drop(*self.evaluator.rows([Simulated(clamps)], held)) if clamps else 0.0

    @cached_property
    def _clamps(self) -> list[Clamp]:
        return ranges_without_holdout(self.evaluator)

    def _true_drop(self, probe: Probe, samples: Sequence[str]) -> Drop | None:
        evaluator = self.evaluator
        if not (self.truth and (samples := known_samples(self.truth, samples))):
            return None
        _, score = true_scores(evaluator, self.truth, self.reference, [probe], samples)
        drop = bounded(score.drop, score.drops, evaluator.samples.count_scenes(samples))
        if len(np.unique(score.drops.round(9))) < len(score.drops) / 2:  # it counts answers, and few or none changed
            drop = replace(drop, high=max(drop.high, drop.value + UNSEEN_EVENTS / drop.count))
        return replace(drop, source="evaluate" if isinstance(self.truth, UserScore) else "labels")


def bounded(value: float, drawn: np.ndarray, count: int) -> Drop:
    """A bootstrap of few samples is too narrow. So its tails lie as far out as Student's t puts them."""
    tail = NormalDist().cdf(-_errors_to_bound(count))
    low, high = np.quantile(drawn, [tail, 1 - tail]).tolist()
    return Drop(value, min(low, value), max(high, value), count)


def bounded_with_skew(value: float, drawn: np.ndarray, count: int) -> Drop:
    """Where a few samples hold much of the loss, a set that lacks them has a low mean and also a small spread.

    Hall's transformation of Student's t allows for that. Of the skew, one standard error is taken for chance.
    """
    drop, error = bounded(value, drawn, count), float(drawn.std())
    skew = float(np.mean(((drawn - drawn.mean()) / max(error, LEAST_DROP)) ** 3)) - math.sqrt(6) / count
    if skew <= 0:
        return drop
    reach = 3 / skew * (1 - math.cbrt(1 - skew * (_errors_to_bound(count) + skew / 6)))
    return replace(drop, high=max(drop.high, min(value + reach * error, 1)))


def _errors_to_bound(count: int) -> float:
    free = max(count - 1, 1)
    t = BOUND + (BOUND**3 + BOUND) / (4 * free) + (5 * BOUND**5 + 16 * BOUND**3 + 3 * BOUND) / (96 * free**2)
    return t * math.sqrt(count / free)
