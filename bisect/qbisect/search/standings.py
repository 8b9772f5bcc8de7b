"""How the builds of a search compare, on the search's samples: which is the best, and which is to be shipped."""

from functools import cache

import numpy as np

from qbisect.evaluate.intervals import draws
from qbisect.metrics.scoring import Rows
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import cost_of, unseen_samples
from qbisect.search.drops import Judge, in_db
from qbisect.search.latency import Limit
from qbisect.search.objective import Objective, ShareGoal
from qbisect.search.trials import Trial, Trials

NO_GAIN = 0.8  # of the loss left: under 1 dB


class Standings:
    def __init__(self, trials: Trials, objective: Objective, limit: Limit, judge: Judge, must_change: bool) -> None:
        """`must_change` if the user's own model is no answer, however accurate."""
        self._trials, self.objective, self._limit, self._judge = trials, objective, limit, judge
        self.must_change, self._first_overfitting = must_change, dict[Recipe, float]()
        self._overfitting, self._shift = cache(self._overfitting_of), cache(self._shift_of)

    @property
    def sound(self) -> list[Trial]:
        """The builds that can be recommended."""
        measured = (trial for trial in self._trials.made if trial.rows and not trial.artefact.objection)
        return [trial for trial in measured if not self._limit.is_too_slow(trial)]

    @property
    def best(self) -> Trial:
        """The most accurate build within the limit, whether or not it can be recommended."""
        made = (trial for trial in (*self._trials.made, self._trials.all_int16) if trial and trial.rows)
        fast = [trial for trial in made if not self._limit.is_too_slow(trial)]
        return max([*fast] if self.must_change and fast else [self._trials.given, *fast], key=self.value)

    @property
    def chosen(self) -> Trial:
        """The cheapest build that meets the objective, else the most accurate one. A spoiled one is the last resort."""
        given = self._trials.given
        better = [trial for trial in self.sound if self.must_change or self.value(trial) > self.value(given)]
        if (meeting := list(filter(self.meets, better))) and not self.objective.job.wants_best:
            return min(meeting, key=lambda trial: (_is_spoiled(trial), trial.artefact.price, cost_of(trial.moves)))
        slow = (trial for trial in self._trials.made if trial.rows and not trial.artefact.objection)
        fastest = min(slow, key=lambda trial: trial.artefact.price, default=given) if self.must_change else given
        return max(better, key=lambda trial: (self.value(trial), not _is_spoiled(trial)), default=fastest)

    def value(self, trial: Trial) -> float:
        return self.objective.value(trial.rows) + self._correction(trial) if trial.rows else -np.inf

    def drop(self, trial: Trial) -> float | None:
        """On the search's samples, and as new ones would show it."""
        if not trial.rows:
            return None
        drop = self._trials.evaluator.metric.drop(trial.rows)
        return 10 ** (-self.value(trial) / 10) if self.objective.job.goal_is_drop else drop

    def meets(self, trial: Trial, margin: float = 1.0) -> bool:
        """With this share of the objective's margin."""
        if not trial.rows or trial.artefact.objection or self._limit.is_too_slow(trial):
            return False
        spared = (1 - margin) * self.objective.margin(trial.rows, self._best_rows)
        return self.surplus_of(trial) + spared >= 0 and not self.gains_too_little

    def surplus(self, rows: Rows) -> float:
        return self.objective.surplus(rows, self._best_rows)

    def surplus_of(self, trial: Trial) -> float:
        assert trial.rows
        shared = self._correction(self.best) if isinstance(self.objective, ShareGoal) else 0
        return self.surplus(trial.rows) + self._correction(trial) - shared

    def is_within_reach(self, rows: Rows) -> bool:
        """With no margin."""
        return self.objective.value(rows) >= self.objective.level(self._best_rows)

    @property
    def gains_too_little(self) -> bool:
        """A share of a gap is no fix where the best plan hardly gains, or is plainly broken."""
        if not isinstance(self.objective, ShareGoal):
            return False
        evaluator, given, best = self._trials.evaluator, self._trials.given.rows, self._best_rows
        assert given
        no_gain = evaluator.share(best) > NO_GAIN * evaluator.share(given) and not self.must_change
        return no_gain or evaluator.metric.score(best) < evaluator.metric.broken

    def gain_of_fit(self, recipe: Recipe) -> float:
        """Over its preview, on new samples."""
        trials, value = self._trials, self.objective.value
        if not trials.drafts.fits(recipe):
            return 0.0
        overfitted = self._first_overfitting.setdefault(recipe, self._overfitting(recipe))
        return value(trials.simulated(recipe)) - overfitted - value(*trials.estimated([recipe]))

    @property
    def _best_rows(self) -> Rows:
        rows = (self.best if isinstance(self.objective, ShareGoal) else self._trials.given).rows
        assert rows
        return rows

    def _correction(self, trial: Trial) -> float:
        """The few unseen samples tell the overfitting roughly, so it is pooled with that of the round's first fit."""
        own = self._overfitting(trial.recipe, trial)
        return self._shift(trial) - (own + self._first_overfitting.setdefault(trial.base, own)) / 2

    def _overfitting_of(self, recipe: Recipe, trial: Trial | None = None) -> float:
        """Of a build, or else of the simulation."""
        trials = self._trials
        if not trials.drafts.fits(recipe):
            return 0.0
        pairs = [
            (
                trials.estimated([recipe], some)[0],
                trials.rows(trial.artefact.probe, some) if trial else trials.simulated(recipe, some),
            )
            for some in (None, unseen_samples(trials.evaluator.samples))
        ]
        return overfitting(self.objective, *pairs)

    def _shift_of(self, trial: Trial) -> float:
        """What the test adds to the estimated drop, and what labels or the user's own score clearly correct in it."""
        evaluator = self._trials.evaluator
        if not (self.objective.job.goal_is_drop and trial.rows):
            return 0.0
        estimate, truth = self._judge.drops(trial, evaluator.samples.search)
        drop = estimate.value
        if truth and not truth.low <= drop <= truth.high:
            drop = truth.value if truth.low > drop else truth.high
        return float(in_db(drop)) - self.objective.value(trial.rows)


def overfitting(objective: Objective, searched: tuple[Rows, Rows], unseen: tuple[Rows, Rows]) -> float:
    """How much less a fit gains on the samples that it did not see. Each pair is from before it, and after.

    Those are few, so half a standard error is taken for chance.
    """
    gain, unseen_gain = (objective.value(after) - objective.value(before) for before, after in (searched, unseen))
    before, after = (objective.values(rows, draws(len(rows))) for rows in unseen)
    return max(gain - unseen_gain - float((after - before).std()) / 2, 0)


def _is_spoiled(trial: Trial) -> bool:
    return bool(trial.artefact.spoiled or trial.artefact.refused or trial.faults.culprits)
