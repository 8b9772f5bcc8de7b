"""The one search: rounds with more and more remedies, until a build meets the objective."""

import logging
import math
from collections.abc import Sequence
from functools import cache

from qbisect import schema
from qbisect.diagnose.findings import Findings, diagnose
from qbisect.errors import InputError
from qbisect.evaluate.executor import OutOfTime
from qbisect.inputs import Inputs
from qbisect.job.progress import DIAGNOSING, PLANNING
from qbisect.model.recipe import Recipe
from qbisect.remedies import round_of
from qbisect.remedies.protocol import Remedy, Stage, cost_of, fit_samples
from qbisect.search import start
from qbisect.search.latency import Limit
from qbisect.search.rank import Ranking
from qbisect.search.standings import Standings
from qbisect.search.trials import Moves, Trial, Trials

LOG = logging.getLogger(__name__)
TRIES = 4  # at one aim
RESOLVED = 0.7  # of the way to all moves: with no goal to reach, the order is made exact that far
FINE_ENOUGH = 0.15  # of a plan's cost: a smaller saving is not worth a build
COSTLY = 0.2  # of all int16's cost. For a plan beyond that, the next round may well find a cheaper one.


class Search:
    def __init__(self, inputs: Inputs, trials: Trials, standings: Standings, limit: Limit) -> None:
        self._inputs, self.trials, self.standings, self.limit = inputs, trials, standings, limit
        self.findings = Findings(trials.evaluator)
        self.rankings: dict[Recipe, Ranking] = {}  # by base
        self.out_of_time = False
        self._kept, self._builds = inputs.kept_in_float, trials.toolchain.budget
        may_remake = inputs.backend.takes_new_weights(inputs.pair.quant)
        self._rounds = [round_of(names, inputs.remedies, may_remake) for names in inputs.rounds]

    def run(self, deadline: float | None) -> None:
        """What was built by then, on the monotonic clock, is all that counts."""
        executor = self.trials.evaluator.executor
        executor.deadline = deadline
        fitted = len(fit_samples(self.trials.evaluator.samples))
        executor.progress.expect_rounds([fitted if any(r.remakes for r in each) else 0 for each in self._rounds])
        try:
            self._run()
        except OutOfTime:
            self.out_of_time = True
        finally:
            executor.deadline = None
            executor.drop_ahead()

    def diagnose(self) -> None:
        evaluator, faults = self.trials.evaluator, self.trials.given.faults
        evaluator.executor.progress.enter(DIAGNOSING)
        findings = diagnose(evaluator, self._inputs.backend.all_int16(evaluator.quant))
        self.findings = findings.adding(faults.culprits, faults.trees)

    def try_plan(self, moves: Moves) -> Trial:
        """The user's own moves, with no search. They add to an earlier plan that has new weights."""
        self.diagnose()
        earlier = self._inputs.earlier
        base, more = self._again(earlier) if earlier and earlier.steps else (self._kept, ())
        trial = self.trials.built(base, (*more, *moves))
        if not (trial and trial.rows):
            cause = trial.artefact.error if trial else "no build is left"
            raise InputError(f"This plan cannot be measured: {cause}. Try other nodes.")
        return trial

    def _run(self) -> None:
        if self._rounds and self._inputs.earlier:
            trial = self.trials.built(*self._again(self._inputs.earlier))
            if trial and self.standings.meets(trial):
                return
        if self._rounds and self._inputs.job.time_limit:
            self._quick_gains(self._rounds[-1])
        self.diagnose()
        passed_over = []
        for at, remedies in enumerate(self._rounds, 1):
            reach = self._round(remedies, is_last=at == len(self._rounds))
            passed_over += [] if reach is None else [reach]
            if self._is_settled():
                return
        best = self.standings.best
        remade = any(remedy.remakes for remedies in self._rounds for remedy in remedies)
        in_vain = best is self.trials.given or max(passed_over, default=-math.inf) > self.standings.value(best)
        if remade and in_vain and not self.standings.meets(best):  # new weights did not help, or did not compile
            self._round(round_of(self._inputs.rounds[-1], self._inputs.remedies, False), is_last=True)

    def _again(self, earlier: schema.Result) -> tuple[Recipe, Moves]:
        return start.earlier_plan(self.trials, self._kept, self._inputs.remedies, self.findings, earlier)

    def _quick_gains(self, remedies: Sequence[Remedy]) -> None:
        """What needs no bisection, each step as soon as it can be measured."""
        base = start.with_first_choices(start.with_repairs(self.trials, self._kept, remedies, self.findings), remedies)
        for recipe in dict.fromkeys((self.trials.drafts.before(Stage.FIT, base), base)):
            self.trials.built(recipe, ())

    def _is_settled(self) -> bool:
        chosen, objective = self.standings.chosen, self.standings.objective
        is_cheap = cost_of(chosen.moves) <= COSTLY * self._inputs.backend.full_cost(chosen.quant)
        is_open = objective.job.goal_is_drop and not is_cheap and len(chosen.moves) > TRIES
        return self.standings.meets(chosen) and not is_open and not objective.wants_best

    def _round(self, remedies: Sequence[Remedy], is_last: bool) -> float | None:
        """A round that cannot reach the goal builds nothing, unless it is the last. It returns its best value then."""
        trials, standings = self.trials, self.standings
        trials.evaluator.executor.progress.enter(PLANNING)
        base = start.with_best_choices(
            trials, start.with_repairs(trials, self._kept, remedies, self.findings), remedies
        )
        self.limit.restart()
        if "builds" not in self._inputs.job.model_fields_set and len(self._rounds) > 1:
            trials.toolchain.budget = self._builds  # a number that the user gave is for all rounds together

        @cache
        def ranking() -> Ranking:
            made = self.rankings[base] = Ranking(trials, base, remedies, self.findings, standings.objective)
            if self.limit.limit_us:
                made.resolve(RESOLVED)
                made.most_cost = self.limit.most_cost(base, made)
            return made

        (free,) = trials.estimated([base])
        offset = standings.gain_of_fit(base, free)
        steps = sorted(f"{step.remedy} {step.choice}".strip() for step in base.steps)
        LOG.info("A round starts at %.2f, and %+.2f by a fit, with: %s", standings.objective.value(free), offset, steps)
        is_cheap_or_needed = trials.toolchain.faithful or (standings.objective.needs_best and not self.limit.limit_us)
        if is_cheap_or_needed and trials.toolchain.simulates and not any(remedy.remakes for remedy in remedies):
            trials.build_all_int16(base)
        if standings.objective.needs_best:
            self._top(base, ranking())
        elif standings.surplus(free) + offset >= 0 and (trial := trials.built(base, ())) and standings.meets(trial):
            return None
        if not standings.objective.wants_best:
            (top,) = ranking().rows(ranking().order)
            if standings.surplus(top) + offset < 0 and not is_last:
                return standings.objective.value(top)
            self._cheapest(base, ranking(), offset)
        if not any(trial.base == base for trial in standings.sound):
            trials.built(base, ())
        return None

    def _top(self, base: Recipe, ranking: Ranking) -> Trial | None:
        """The most accurate plan that is worth its cost, and that the toolchain builds within the limit."""
        trial = None
        for _ in range(TRIES):
            if not (self.limit.limit_us or self.trials.toolchain.faithful):
                ranking.resolve(RESOLVED)
            exact = self.trials.toolchain.faithful and self.standings.is_within_reach(*ranking.rows(ranking.order))
            trial = self.trials.built(base, ranking.order if exact or self.limit.limit_us else ranking.worthwhile())
            if not (trial and self._rules_out(trial, ranking)):
                break
        if trial and not self.trials.toolchain.faithful and self.trials.is_faulty(trial):
            # A compiler may compute int16 less exactly than it is simulated, and lose more by it than it gains.
            self.trials.built(base, tuple(move for move in trial.moves if move.recipe.steps))
        return trial

    def _cheapest(self, base: Recipe, ranking: Ranking, offset: float) -> None:
        """Estimates choose a plan, and each build corrects them by how far it lies from its own."""
        standings, short, passed = self.standings, 0.0, math.inf  # the costs of the nearest builds on both sides
        tried_top = False
        for attempt in range(TRIES + 1):
            if standings.surplus(*ranking.rows(ranking.order)) + offset < 0 or attempt == TRIES:
                if tried_top or passed < math.inf:
                    return
                trial, tried_top = self._top(base, ranking), True
            else:
                moves = ranking.cheapest(standings.surplus, -offset)
                if attempt and not (
                    cost_of(moves) < (1 - FINE_ENOUGH) * passed and (cost_of(moves) > short or not short)
                ):
                    if passed < math.inf:
                        return
                    moves = ranking.beyond((1 + FINE_ENOUGH) * short)
                trial = self.trials.built(base, moves)
                if trial and self._rules_out(trial, ranking):
                    continue
            if not (trial and trial.rows):
                return
            surplus = standings.surplus_of(trial)
            LOG.info("Built: %d moves lie %+.2f from the aim", len(trial.moves), surplus)
            offset = surplus - standings.surplus(*ranking.rows(trial.moves))
            if surplus >= 0:
                passed = cost_of(trial.moves)
            else:
                short, offset = cost_of(trial.moves) or 1e-12, offset + surplus * attempt / 2  # ever longer strides
            if not passed or short >= (1 - FINE_ENOUGH) * passed:
                return

    def _rules_out(self, trial: Trial, ranking: Ranking) -> bool:
        """Learn from a build that was spoiled, failed or is too slow. False for a sound one."""
        if ranking.ban(trial):
            return True
        if not trial.moves or not (trial.artefact.objection or self.limit.is_too_slow(trial)):
            return False
        self.limit.note(trial)
        ranking.most_cost = math.inf
        ranking.most_cost = self.limit.most_cost(trial.base, ranking)
        return True
