"""One round of the search: from what its remedies give for free, along their ranked moves, to a plan that is built."""

import logging
import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from qbisect.diagnose.findings import Findings
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import Remedy, cost_of
from qbisect.search.latency import Limit
from qbisect.search.rank import Ranking
from qbisect.search.standings import Standings
from qbisect.search.trials import Moves, Trial, Trials
from qbisect_workers.runtimes.cache import cached_property

LOG = logging.getLogger(__name__)
TRIES = 4  # builds, at one aim
RESOLVED = 0.7  # of the way to all moves: with no goal to reach, the order is made exact that far
FINE_ENOUGH = 0.2  # of a plan's cost: a smaller saving is not worth a build
CLOSE = 0.75  # of the margin for chance


class Round:
    def __init__(
        self,
        trials: Trials,
        standings: Standings,
        limit: Limit,
        base: Recipe,
        remedies: Sequence[Remedy],
        findings: Findings,
    ) -> None:
        self._trials, self._standings, self._limit, self.base = trials, standings, limit, base
        self._remedies, self._findings = remedies, findings
        self.ranking: Ranking | None = None  # until a plan needs moves
        self._offsets: dict[bool, tuple[float, float]] = {}  # for the last build under the aim, and that over it
        self.reach = -math.inf  # its best estimated value, if it left the plan to the next round

    def run(self, is_last: bool) -> None:
        trials, standings, objective = self._trials, self._standings, self._standings.objective
        self._limit.restart()
        LOG.info("A round starts with: %s", sorted(f"{step.remedy} {step.choice}".strip() for step in self.base.steps))
        if objective.needs_best:
            self._build_all_int16()
            self._ranked.add_last_resorts()
            self._top()
        elif self._surplus(()) >= 0 and (trial := trials.built(self.base, ())) and standings.meets(trial):
            self._build_all_int16()
            return
        elif not is_last and self._is_left_to_the_next():
            return
        if not objective.job.wants_best:
            self._build_all_int16()
            self._cheapest()
        if not any(trial.base == self.base for trial in standings.sound):
            trials.built(self.base, ())

    @property
    def _ranked(self) -> Ranking:
        if self.ranking is None:
            self.ranking = Ranking(self._trials, self.base, self._remedies, self._findings, self._standings.objective)
        return self.ranking

    @cached_property
    def _limited(self) -> Ranking:
        """With its order cut at the limit on latency."""
        if self._limit.limit_us:
            self._ranked.resolve(RESOLVED)
            self._ranked.most_cost = self._limit.most_cost(self.base, self._ranked)
        return self._ranked

    @cached_property
    def _offset(self) -> float:
        """How much better a build is than its estimate, as far as the builds have shown."""
        trials, standings = self._trials, self._standings
        if trials.toolchain.effort or not trials.drafts.fits(self.base):
            return standings.gain_of_fit(self.base)
        trial = trials.built(self.base, ())  # it takes no longer than its fit
        if not (trial and trial.rows):
            return 0.0
        return standings.surplus_of(trial) - standings.surplus(*trials.estimated([self.base]))

    @cached_property
    def _close(self) -> float:
        """Each fit and each compiler rounds differently. A build that lies up to this far over the aim will do."""
        trials = self._trials
        if not (trials.drafts.fits(self.base) or trials.toolchain.effort):
            return 0.0
        return CLOSE * self._standings.objective.chance(*trials.estimated([self.base]))

    def _surplus(self, moves: Moves) -> float:
        (rows,) = self._ranked.rows(moves) if moves else self._trials.estimated([self.base])
        return self._standings.surplus(rows) + self._offset

    def _is_left_to_the_next(self) -> bool:
        """A round that cannot reach the goal, or only at great cost, builds nothing."""
        ranking, backend = self._ranked, self._trials.drafts.given.backend
        is_thrifty = self._standings.objective.job.goal_is_drop or backend.prefers_new_weights
        if self._surplus(ranking.cheap() if is_thrifty else ranking.order) >= 0:
            return False
        self.reach = self._standings.objective.value(*ranking.rows(ranking.order))
        return True

    def _build_all_int16(self) -> None:
        """As a yardstick. A slow compiler builds it only where it may be the best plan that a goal is a share of."""
        toolchain, is_needed = self._trials.toolchain, self._standings.objective.needs_best and not self._limit.limit_us
        if (toolchain.faithful or is_needed) and toolchain.simulates and not any(r.remakes for r in self._remedies):
            self._trials.build_all_int16(self.base)

    def _top(self) -> Trial | None:
        """The most accurate plan that is worth its cost, and that the toolchain builds within the limit."""
        trials, ranking, trial = self._trials, self._limited, None
        for _ in range(TRIES):
            may_pass = trials.toolchain.faithful and self._standings.is_within_reach(*ranking.rows(ranking.order))
            if not (may_pass or self._limit.limit_us):
                ranking.resolve(RESOLVED)
            trial = trials.built(self.base, ranking.order if may_pass or self._limit.limit_us else ranking.worthwhile())
            if trial and self._rules_out(trial):
                continue
            if not (trial and self._limit.leaves_room(trial)):
                break
            self._cut_again(trial)
        trials.evaluator.executor.drop_ahead()
        if trial and not trials.toolchain.faithful and trials.is_faulty(trial):
            # A compiler may compute int16 less exactly than it is simulated, and lose more by it than it gains.
            trials.built(self.base, tuple(move for move in trial.moves if move.recipe.steps))
        return trial

    def _cheapest(self) -> None:
        """Estimates choose a plan, and each build corrects them. The builds close in on the aim from both sides."""
        ranking, short, enough = self._limited, -1.0, math.inf  # the costs of the nearest builds on each side
        for attempt in range(TRIES + 1):
            if ranking.last_resorts and enough == math.inf and self._surplus(ranking.cheap()) < 0:
                ranking.add_last_resorts()
            if enough == math.inf and (attempt == TRIES or self._surplus(ranking.order) < 0):
                trial = self._top()
                if not (trial and self._standings.meets(trial)):
                    return
            else:
                if attempt == TRIES or (moves := self._next_plan(short, enough)) is None:
                    return
                trial = self._built(moves)
                if trial and self._rules_out(trial):
                    continue
            if not (trial and trial.rows):
                return
            surplus = self._standings.surplus_of(trial)
            LOG.info("Built: %d moves lie %+.2f from the aim", len(trial.moves), surplus)
            self._correct(surplus, surplus - self._surplus(trial.moves) + self._offset)
            short, enough = (short, cost_of(trial.moves)) if surplus >= 0 else (cost_of(trial.moves), enough)
            if short >= (1 - FINE_ENOUGH) * enough or not enough or 0 <= surplus <= self._close:
                return

    def _next_plan(self, short: float, enough: float) -> Moves | None:
        """The cheapest by its estimate, if that lies between the costs of two builds and saves enough."""
        ranking, score, aim = self._limited, self._standings.surplus, self._close / 2 - self._offset
        least, most = (1 + FINE_ENOUGH) * short, (1 - FINE_ENOUGH) * enough
        plans = [moves for moves in ranking.known(score, aim) if cost_of(moves) > least >= 0]
        if most == math.inf or score(*ranking.rows(ranking.beyond(most))) >= aim:
            moves = ranking.cheapest(score, aim)
            plans.insert(0, moves if cost_of(moves) > short else ranking.beyond(least))
        return min((moves for moves in plans if cost_of(moves) < most), key=cost_of, default=None)

    def _correct(self, surplus: float, offset: float) -> None:
        """With a build on each side of the aim, the offset that counts is the one between them."""
        self._offsets[surplus >= 0] = surplus, offset
        surpluses, offsets = zip(*sorted(self._offsets.values()), strict=True)
        self._offset = float(np.interp(self._close / 2, surpluses, offsets))

    def _built(self, moves: Moves) -> Trial | None:
        """Idle workers build the plan that comes next if this one falls just short."""
        trials, longer = self._trials, self._ranked.beyond((1 + FINE_ENOUGH) * cost_of(moves))
        if trials.toolchain.budget > 1:
            trials.evaluator.executor.speculate([partial(trials.building, self.base, longer)])
        return trials.built(self.base, moves)

    def _rules_out(self, trial: Trial) -> bool:
        """Learn from a build that was spoiled, failed or is too slow. False for a sound one."""
        if self._ranked.ban(trial):
            return True
        if not trial.moves or not (trial.artefact.objection or self._limit.is_too_slow(trial)):
            return False
        self._cut_again(trial)
        return True

    def _cut_again(self, trial: Trial) -> None:
        self._limit.note(trial)
        self._ranked.most_cost = math.inf
        self._ranked.most_cost = self._limit.most_cost(self.base, self._ranked)
