"""Which of two models is better, and whether one is good enough: by --max-drop, --goal or --recover.

The test samples are used once. So a plan aims over its goal, by a margin for chance.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from qbisect.evaluate.evaluator import Evaluator
from qbisect.job.options import Job
from qbisect.metrics.scoring import Rows
from qbisect.search.drops import BOUND, estimated_drop, in_db

LEAST_MARGIN_DB = 1.0  # new samples are clipped now and then, which no spread of the known ones shows
SURE_DB = 1.5  # up to this margin, a plan aims at 95% to reach a --goal. docs/benchmarks.md has what it was tuned on.
TASK_MARGIN_DB = 3.0  # an estimate of a task's drop can be half of what labels show: see docs/metrics.md


@dataclass(frozen=True, eq=False)
class Objective(ABC):
    job: Job
    evaluator: Evaluator

    @property
    def needs_best(self) -> bool:
        return self.job.wants_best

    def value(self, rows: Rows) -> float:
        """Higher is better."""
        return self.values(rows, np.ones((1, len(rows)))).item()

    def values(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        """Of each draw of samples."""
        return self.evaluator.metric.drawn(rows, counts)

    def surplus(self, rows: Rows, best: Rows) -> float:
        """How far a model's rows on the search's samples are over what it needs to pass the test."""
        return self.value(rows) - self.level(best) - self.margin(rows, best)

    @abstractmethod
    def level(self, best: Rows) -> float:
        """The value to reach on the search's samples."""

    @abstractmethod
    def margin(self, rows: Rows, best: Rows) -> float: ...

    def chance(self, rows: Rows) -> float:
        """The standard error between a model's value on the search's samples and in the test."""
        return self._chance(float(self.values(rows, self.evaluator.draws(self.evaluator.samples.search)).std()))

    @property
    def _fewer(self) -> float:
        """A standard error on the test samples, over one on the search's."""
        samples = self.evaluator.samples
        return math.sqrt(samples.count_scenes(samples.search) / samples.held_scenes)

    def _chance(self, error: float) -> float:
        """The same, from a standard error on the search's samples."""
        return error * math.hypot(1, self._fewer)


class DropGoal(Objective):
    """Its values are the estimated drop in dB, in which errors add up as they do in an SQNR."""

    def values(self, rows: Rows, counts: np.ndarray) -> np.ndarray:
        return in_db(self.evaluator.metric.drops(rows, counts))

    def level(self, best: Rows) -> float:
        return float(in_db(self.job.max_drop))

    def margin(self, rows: Rows, best: Rows) -> float:
        """The test judges by the upper bound."""
        drop = estimated_drop(self.evaluator, rows, self.evaluator.samples.search)
        least = LEAST_MARGIN_DB if self.evaluator.metric.task == "signal" else TASK_MARGIN_DB
        spread = float(in_db(drop.value) - in_db(drop.high))
        of_factor = -float(in_db(math.exp(BOUND * self.evaluator.metric.factor_error(rows))))
        return max(math.hypot(spread * self._fewer, of_factor) + self._chance(spread / BOUND), least)


class ScoreGoal(Objective):
    def level(self, best: Rows) -> float:
        assert self.job.goal is not None
        return self.evaluator.metric.sign * self.job.goal

    def margin(self, rows: Rows, best: Rows) -> float:
        """A large error in dB comes from one rare sample, and to be sure of those takes int16 nearly everywhere."""
        chance = self.chance(rows)
        return max(chance, min(BOUND * chance, SURE_DB)) if self.evaluator.metric.unit == "dB" else chance


@dataclass(frozen=True, eq=False)
class ShareGoal(Objective):
    """A share of the gap between the user's model and the best one."""

    start: Rows  # the user's model on the search's samples

    @property
    def needs_best(self) -> bool:
        return True

    def level(self, best: Rows) -> float:
        return self.between(self.value(self.start), self.value(best))

    def between(self, start: float, best: float) -> float:
        """It goes past a broken model, where the best does."""
        metric = self.evaluator.metric
        start = max(start, 0) if metric.unit == "dB" and best > 0 else start  # under 0 dB, all is equally lost
        level = start + self.job.recover * (best - start)
        return min(max(level, metric.broken) if metric.broken < best else level, best)

    def margin(self, rows: Rows, best: Rows) -> float:
        counts = self.evaluator.draws(self.evaluator.samples.search)
        own, first, last = (self.values(each, counts) for each in (rows, self.start, best))
        chance = self._chance(float(np.std(own - first - self.job.recover * (last - first))))
        return min(chance, (self.value(best) - self.level(best)) / 2)  # the last steps to the best cost the most


def objective_of(job: Job, evaluator: Evaluator, start: Rows) -> Objective:
    if job.goal_is_drop:
        return DropGoal(job, evaluator)
    return ShareGoal(job, evaluator, start) if job.goal is None else ScoreGoal(job, evaluator)
