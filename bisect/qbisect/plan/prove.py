"""The loop that proves a plan on any toolchain: build, measure, drop what the toolchain spoiled, build again."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from qbisect.job.options import Job
from qbisect.plan import frontier
from qbisect.plan.choose import Planner
from qbisect.plan.trials import EXCESS, Moves, Trial, is_clearly_worse, is_too_slow, measure_trials
from qbisect.remedies.protocol import Move, cost_of, recipe_of
from qbisect.targets.protocols import Target, Toolchain
from qbisect.twin.recipe import Recipe

GUARDED_BUILDS = 2  # of one plan: guards can bring out further faults
WORTHWHILE = 0.99  # of the gain: the longest plan stops here, as the rest buys latency and little else
# Two more builds are not worth a saving under these shares of a plan's cost, or of its price.
FINE_ENOUGH, SAME_PRICE = 0.15, 0.03


class Prover:
    def __init__(self, job: Job, planner: Planner, toolchain: Toolchain, given: Trial, target: Target) -> None:
        self._job, self._planner, self._meter, self._toolchain = job, planner, planner.meter, toolchain
        self._target = target
        self._guards = given.faults.guards  # against all faults of the toolchain that were met so far
        self.given = given
        self.trials: list[Trial] = []
        self.banned: list[Move] = []

    @property
    def best(self) -> Trial:
        """The most accurate build within the limit on latency, whether or not it can be recommended."""
        return max((self.given, *filter(self._is_fast_enough, self.trials)), key=lambda trial: trial.score)

    def prove(self, first: tuple[Move, ...], aim_for: Callable[[float], float]) -> Trial:
        """The cheapest build that meets the aim, else the most accurate one. `aim_for` takes the best score."""
        toolchain = self._toolchain
        all_int16: list[Moves] = [None] * (self._target.wide == "int16")
        if toolchain.faithful:
            for moves in (first, *all_int16, tuple(self._planner.moves)):  # one by one, as guards carry over
                self._try(self._new([moves]))
            if (trial := self.built(first) or self.given).rows and not self.banned:
                return trial
        plans = [first, *[()] * toolchain.repeats_given, *all_int16, self._order(), first[: len(first) // 2]]
        while plans := self._new(plans):
            self._try(plans)
            plans = list(self._next(aim_for(self.best.score), len(first)))
        fit = [t for t in self.trials if self._can_be_recommended(t) and t.score > self.given.score]
        # A build with a move that was refused or spoiled is the last resort.
        meeting = [trial for trial in fit if trial.score >= aim_for(self.best.score)]
        if meeting:
            return min(meeting, key=lambda t: (self._has_banned(t), t.artefact.price, cost_of(t.moves or ())))
        return max(fit, key=lambda trial: (trial.score, not self._has_banned(trial)), default=self.given)

    @property
    def _given_is_bare(self) -> bool:
        """Whether a plan with no moves is the user's own model."""
        return not (self._meter.twin.applied or self._guards)

    def _has_banned(self, trial: Trial) -> bool:
        return any(move in self.banned for move in trial.moves or ())

    def _is_fast_enough(self, trial: Trial) -> bool:
        return not is_too_slow(self._job, trial, self.given)

    def _can_be_recommended(self, trial: Trial) -> bool:
        changes = bool(trial.moves) or (trial.moves is not None and not self._given_is_bare)
        return changes and not trial.artefact.objection and self._is_fast_enough(trial)

    def _order(self) -> tuple[Move, ...]:
        gains = [(move, gain) for move, gain in self._planner.ranked() if move not in self.banned]
        total = sum(gain for _, gain in gains)
        before = [0.0, *accumulate(gain for _, gain in gains)]
        return tuple(move for (move, _), gained in zip(gains, before, strict=False) if gained < WORTHWHILE * total)

    def built(self, moves: Moves) -> Trial | None:
        return next((trial for trial in self.trials if _same(trial.moves, moves)), None)

    def _new(self, plans: Sequence[Moves]) -> list[Moves]:
        """Those that were not built yet, as far as the budget goes."""
        new: list[Moves] = []
        for moves in plans:
            known = moves == () and self._given_is_bare and not self._toolchain.repeats_given
            if not known and not self.built(moves) and not any(_same(moves, other) for other in new):
                new.append(moves)
        return new[: self._toolchain.budget - len(self.trials)]

    def _next(self, goal: float, guess: int) -> list[tuple[Move, ...]]:
        """Two plans that split what is still open, by cost, in three."""
        order = self._order()
        if not self.built(order):
            return [order, order[:guess]]
        built = {length: self.built(order[:length]) for length in range(1, len(order) + 1)}
        trials = {length: trial for length, trial in built.items() if trial}
        if slow := [length for length, trial in trials.items() if not self._is_fast_enough(trial)]:
            # The most accurate plan may be the longest one within the limit, so that is looked for first.
            quick = max((length for length in trials if length < min(slow)), default=0)
            if between := _thirds(order, quick, min(slow)):
                return between
            order, trials = order[:quick], {length: t for length, t in trials.items() if length <= quick}
        meets = {length: t.score >= goal and not t.artefact.objection for length, t in trials.items()}
        passing = min((length for length, met in meets.items() if met), default=len(order))
        failed, passed = frontier.bracket(
            {length: met for length, met in meets.items() if length <= passing}, len(order)
        )
        if not any(meets.values()):  # nothing passes, so the best may lie anywhere
            failed = max((length for length in meets if length < guess), default=0)
        prices = [(built.get(length) or self.given).artefact.price for length in (failed, passed)]
        if meets.get(passed) and 0 < prices[1] <= (1 + SAME_PRICE) * prices[0]:
            return []
        return _thirds(order, failed, passed)

    def _try(self, plans: Sequence[Moves]) -> None:
        for trial in self._build(plans):
            if trial.moves == () and trial.rows and self._given_is_bare:
                timed = replace(self.given.artefact, speed=trial.artefact.speed, price=trial.artefact.price)
                self.given = replace(self.given, artefact=timed)
            elif trial.rows and (trial.moves is not None or self._toolchain.faithful) and not self._is_in_line(trial):
                trial = self._examined(trial)
            self.trials.append(trial)

    def _is_in_line(self, trial: Trial) -> bool:
        """Whether it betters all shorter plans, after the longest has shown what a faithful toolchain can spoil."""
        shorter = [other.score for other in self.trials if other.moves and len(other.moves) < len(trial.moves or ())]
        seen = self._toolchain.faithful and self.built(tuple(self._planner.moves))
        return bool(seen and shorter) and trial.score > max(shorter)

    def _build(self, plans: Sequence[Moves]) -> list[Trial]:
        twin, guards = self._meter.twin, self._guards
        recipes = [
            None if moves is None and not guards else Recipe.union([self._recipe(moves), guards]) for moves in plans
        ]
        built = zip(plans, self._toolchain.build(twin, recipes), strict=True)
        return [replace(trial, guards=guards) for trial in measure_trials(self._meter, self._toolchain, list(built))]

    def _recipe(self, moves: Moves) -> Recipe:
        return self._target.all_int16(self._meter.twin) if moves is None else recipe_of(moves)

    def _examined(self, trial: Trial) -> Trial:
        """See what the toolchain made of a plan. Guard against its faults, or ban what it refused or spoiled."""
        twin, moves = self._meter.twin, trial.moves or ()
        if not self._has_banned(trial):  # else its fault is known already
            trial = self._guarded(trial)
        spoiled = {c.node for c in trial.faults.culprits} - {c.node for c in self.given.faults.culprits}
        for move in moves:
            quantizers = [twin.by_slot[slot] for slot in move.recipe.slots if slot in twin.by_slot]
            touched = {
                name for q in quantizers for name in (q.node, *(node.name for node, _ in twin.topology.users(q.slot)))
            }
            if touched & spoiled or (quantizers and all(q.tensor in trial.artefact.refused for q in quantizers)):
                self.banned.append(move)
        return trial

    def _guarded(self, first: Trial) -> Trial:
        """Guards make a model slower, so they stay only if it gains by them."""
        trial, known = first, self._guards
        (simulated,) = self._meter.rows([self._meter.simulated(self._recipe(trial.moves))])
        for _ in range(GUARDED_BUILDS):
            if not trial.rows or not is_clearly_worse(self._meter.metric, trial.rows, simulated):
                break
            faults = self._toolchain.faults(trial.artefact)
            if faults.guards.formats <= trial.guards.formats:
                trial = replace(trial, faults=faults)
                break
            self._guards = Recipe.union([self._guards, faults.guards])
            (trial,) = self._build([trial.moves])
        if trial.guards == first.guards or trial.share * EXCESS < first.share:
            return trial
        self._guards = known
        return replace(first, faults=trial.faults)


def _same(moves: Moves, others: Moves) -> bool:
    return moves is others if moves is None or others is None else set(moves) == set(others)


def _thirds(order: tuple[Move, ...], shorter: int, longer: int) -> list[tuple[Move, ...]]:
    """Two prefixes between these two lengths, or none if they are close enough."""
    costs = np.array([0.0, *accumulate(move.cost for move in order)])
    if longer - shorter < 2 or costs[longer] - costs[shorter] <= FINE_ENOUGH * costs[longer]:
        return []
    lengths = np.searchsorted(costs, np.linspace(costs[shorter], costs[longer], 4)[1:3])
    return [order[:length] for length in np.clip(lengths, shorter + 1, longer - 1)]
