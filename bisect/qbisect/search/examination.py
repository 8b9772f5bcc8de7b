"""The test of one model, on samples that had no say in choosing it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qbisect import schema
from qbisect.evaluate.intervals import least_share
from qbisect.job.options import Job
from qbisect.metrics.drop.protocol import HEALTHY_DB
from qbisect.metrics.scoring import Metric, Rows
from qbisect.search.drops import Drop, Judge, bounded, deciding
from qbisect.search.objective import ShareGoal
from qbisect.search.standings import Standings
from qbisect.search.trials import Trial
from qbisect.wording import figure, percent, tr

RUINED_DB = 6.0  # the noise has half of the signal's amplitude

Roles = Mapping[schema.Role, Trial]


@dataclass(frozen=True)
class Shortfall:
    reason: str
    remedy: str = ""
    is_open: bool = False  # more samples may show that the model is good


@dataclass(frozen=True, eq=False)
class Examination:
    job: Job
    judge: Judge
    standings: Standings

    def tested_on(self, trial: Trial) -> tuple[str, ...]:
        """No sample chose the user's own model. So all can test it, which is worth the time if it may pass.

        The search's samples favour a plan. So they count only against it: they show when the test was lucky.
        """
        samples = self.judge.evaluator.samples
        if not self._passes_search(trial):
            return samples.holdout
        if not trial.changes:
            return tuple(samples.names)
        both = self._searched_and_held
        return both if self.job.goal_is_drop and self._was_lucky(trial, both) else samples.holdout

    def drop(self, trial: Trial) -> Drop:
        """The one that its verdict goes by."""
        return deciding(*self.judge.drops(trial, self.tested_on(trial)), self.job.max_drop)

    def held_out(self, *trials: Trial) -> list[Rows]:
        return self._rows(trials, self.judge.evaluator.samples.holdout)

    def is_healthy(self, given: Trial) -> bool:
        """The held-out samples are looked at only if the search's own leave that possible."""
        assert given.rows
        standings, metric = self.standings, self.judge.evaluator.metric
        if isinstance(standings.objective, ShareGoal):
            level = metric.healthy
            good = (
                metric.score(rows) >= level if level else rows.parts_db.min() >= HEALTHY_DB
                for rows in (given.rows, *self.held_out(given))
            )
            return all(good) and not self.shortfall(given, {}, level)
        return self._passes_search(given) and not self.shortfall(given, {})

    def goal(self, roles: Roles) -> float | None:
        """The score to reach on the held-out samples."""
        scores = map(self.judge.evaluator.metric.score, self.held_out(*roles.values()))
        return self._goal(dict(zip(roles, scores, strict=True)))

    def shortfall(self, trial: Trial, roles: Roles, level: float | None = None) -> Shortfall | None:
        """Why a model gets no "Yes"."""
        assert trial.rows
        (held,) = self.held_out(trial)
        if trial.rows.ruined.any() or held.ruined.any():
            return Shortfall(tr("For some samples the model gives NaN, infinity or an output of the wrong shape."))
        if self.job.goal_is_drop:
            return self._of_drop(trial)
        found = []
        if (level := self.goal(roles) if level is None else level) is not None:
            found = [self._of_score(trial, roles, level), self._hidden(held), self._luck(trial.rows, held, level)]
        worst = min(filter(None, found), key=lambda each: each.is_open, default=None)
        return worst if worst and not worst.is_open else self._of_labels(trial) or worst

    def _rows(self, trials: Sequence[Trial], samples: Sequence[str]) -> list[Rows]:
        probes = [probe for trial in trials if (probe := trial.artefact.probe)]
        return self.judge.evaluator.rows(probes, samples, self.judge.reference)

    def _goal(self, scores: Mapping[schema.Role, float]) -> float | None:
        if isinstance(objective := self.standings.objective, ShareGoal) and "best" in scores:
            return objective.between(scores.get("guarded", scores["int8"]), max(scores["best"], scores["plan"]))
        return None if self.job.goal is None else self.judge.evaluator.metric.sign * self.job.goal

    @property
    def _searched_and_held(self) -> tuple[str, ...]:
        samples = self.judge.evaluator.samples
        return tuple(dict.fromkeys((*samples.search, *samples.holdout)))

    def _passes_search(self, trial: Trial) -> bool:
        return bool(trial.rows and self.standings.value(trial) >= self.standings.objective.level(trial.rows))

    def _was_lucky(self, trial: Trial, more: Sequence[str]) -> bool:
        """Whether the measure that passes the test fails on more samples."""
        most = self.job.max_drop
        tested = deciding(*self.judge.drops(trial, self.judge.evaluator.samples.holdout), most)
        return tested.high <= most and any(
            drop and drop.source == tested.source and drop.high > most for drop in self.judge.drops(trial, more)
        )

    def _of_drop(self, trial: Trial) -> Shortfall | None:
        drop, most = self.drop(trial), self.job.max_drop
        if drop.high <= most and self._passes_search(trial):
            return None
        if drop.high <= most:
            searched = percent(self.standings.drop(trial))
            reason = tr(
                "On the search's samples the drop is {drop}, over the limit of {most}.",
                drop=searched,
                most=percent(most),
            )
            if deciding(*self.judge.drops(trial, self._searched_and_held), most).low <= most:
                return _by_chance(reason)
            return Shortfall(reason, tr("Look at the worst samples in the report."))
        if drop.low > most:
            reason = tr("{drop} That is over the limit of {most}.", drop=in_words(drop), most=percent(most))
            return Shortfall(reason, _like_held_out() if self._passes_search(trial) else "")
        more = tr(
            "About {count} different test samples would settle it. Give them with --holdout.", count=drop.needed(most)
        )
        if drop.source == "estimate" and self.judge.evaluator.metric.factor_error(*self.held_out(trial)):
            more += " " + tr("Give more with --samples too. They show how common near ties are.")
        return Shortfall(
            tr(
                "{drop} These samples cannot settle whether it is within {most}.",
                drop=in_words(drop),
                most=percent(most),
            ),
            more,
            is_open=True,
        )

    def _of_score(self, trial: Trial, roles: Roles, level: float) -> Shortfall | None:
        assert trial.rows
        metric = self.judge.evaluator.metric
        searched, held = (metric.score(rows) for rows in (trial.rows, *self.held_out(trial)))
        if self.job.goal is not None and searched < level:
            scores = {"goal": shown(metric, level), "score": shown(metric, min(searched, held))}
            reason, remedy = tr("It scores {score}, and misses the goal of {goal}.", **scores), ""
        elif held < level:
            scores = {"goal": shown(metric, level), "score": shown(metric, held)}
            reason = tr("On the held-out samples it scores {score}, and misses the goal of {goal}.", **scores)
            remedy = _like_held_out()
        else:
            return None
        # Held-out samples are of the same kind as the search's, unless the user chose them.
        evidence = [self._searched_and_held, *([self.judge.evaluator.samples.holdout] if self.job.holdout else [])]
        if any(self._misses_clearly(trial, roles, level, samples) for samples in evidence):
            return Shortfall(reason, remedy)
        return _by_chance(reason)

    def _misses_clearly(self, trial: Trial, roles: Roles, level: float, samples: Sequence[str]) -> bool:
        """Whether the upper bound of its score is under the goal. A share of the gap moves with the samples too."""
        evaluator = self.judge.evaluator
        counts = np.vstack([np.ones(len(samples)), evaluator.draws(samples)])
        scores = evaluator.metric.drawn(self._rows([trial], samples)[0], counts)
        if self.job.goal is None and roles:
            models = self._rows([*roles.values()], samples)
            drawn = np.transpose([evaluator.metric.drawn(rows, counts) for rows in models])
            surpluses = scores - np.array([self._goal(dict(zip(roles, each, strict=True))) for each in drawn])
        else:
            surpluses = scores - level
        return bounded(surpluses[0], surpluses[1:], evaluator.samples.count_scenes(samples)).high < 0

    def _hidden(self, held: Rows) -> Shortfall | None:
        evaluator, parts_db = self.judge.evaluator, held.parts_db
        if not (evaluator.metric.name in ("sqnr", "cosine") and parts_db.min() < RUINED_DB < np.ptp(parts_db)):
            return None
        part, db = evaluator.scorer.parts[int(parts_db.argmin())].label, figure(parts_db.min(), "dB")
        return Shortfall(
            tr("This metric hides a ruined part: {part} has {db}.", part=part, db=db),
            tr("Run again with --metric auto."),
        )

    def _luck(self, searched: Rows, held: Rows, level: float) -> Shortfall | None:
        """For a noisy model whose few decisions meet the goal, though many of them were close."""
        metric, sets = self.judge.evaluator.metric, (searched, held)
        if self.job.goal is None and level != metric.healthy:
            return None
        if not (counts := [counted for rows in sets if (counted := metric.counted(rows))]):
            return None
        low = np.average([metric.cautious(rows) for rows in sets], weights=[len(rows) for rows in sets])
        if max(low, least_share(*np.sum(counts, axis=0))) >= level or min(r.parts_db.min() for r in sets) >= HEALTHY_DB:
            return None
        return Shortfall(
            tr(
                "The {metric} score may be luck: the samples are few, and the error comes close to changing many "
                "answers. On more samples it may be as low as {low:.2f}.",
                metric=metric.name,
                low=low,
            ),
            tr("Give a few hundred samples with --holdout, or leave the goal out."),
            is_open=True,
        )

    def _of_labels(self, trial: Trial) -> Shortfall | None:
        """No score overrules a drop that the labels prove."""
        truth = self.judge.drops(trial, self.tested_on(trial))[1] if self.judge.truth else None
        if not (truth and truth.low > self.job.max_drop):
            return None
        return Shortfall(
            in_words(truth), tr("Give --max-drop with the share that you can afford to lose, in place of the goal.")
        )


def _by_chance(miss: str) -> Shortfall:
    return Shortfall(
        f"{miss} {tr('With so few samples, that may be chance.')}",
        tr("More samples can settle it. Give them with --samples and --holdout."),
        is_open=True,
    )


def _like_held_out() -> str:
    return tr("It passed on the search's samples. Run again with some like the held-out ones among --samples.")


def shown(metric: Metric, score: float) -> str:
    """As the user's metric gives it, even where lower is better."""
    return figure(metric.sign * score, metric.unit)


def in_words(drop: Drop) -> str:
    figures = {"drop": percent(drop.value), "low": percent(drop.low), "high": percent(drop.high)}
    if drop.source == "estimate":
        return tr("The estimated drop in accuracy is {drop} ({low} to {high}).", **figures)
    if drop.source == "labels":
        return tr("On your labels the drop in accuracy is {drop} ({low} to {high}).", **figures)
    return tr("By your own score the drop is {drop} ({low} to {high}).", **figures)
