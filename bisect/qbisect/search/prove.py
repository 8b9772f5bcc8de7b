"""The loop that proves a plan on any toolchain: build, measure, drop what the toolchain spoiled, build again."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np

from qbisect.job.options import Job
from qbisect.remedies.protocol import Move, cost_of
from qbisect.search import frontier
from qbisect.search.builds import Builds
from qbisect.search.choose import Planner
from qbisect.search.trials import Moves, Trial, is_too_slow

WORTHWHILE = 0.99  # of the gain: the longest plan stops here, as the rest buys latency and little else
# Two more builds are not worth a saving under these shares of a plan's cost, or of its price.
FINE_ENOUGH, SAME_PRICE = 0.15, 0.03


class Prover:
    def __init__(self, job: Job, planner: Planner, builds: Builds) -> None:
        self._job, self._planner, self._builds = job, planner, builds

    @property
    def best(self) -> Trial:
        """The most accurate build within the limit on latency, whether or not it can be recommended."""
        fast = filter(self._is_fast_enough, self._builds.trials)
        return max((self._builds.given, *fast), key=lambda trial: trial.score)

    def prove(self, first: tuple[Move, ...], aim_for: Callable[[float], float]) -> Trial:
        """The cheapest build that meets the aim, else the most accurate one. `aim_for` takes the best score."""
        builds, toolchain = self._builds, self._builds.toolchain
        all_int16: list[Moves] = [None] * (builds.backend.wide == "int16")
        if toolchain.faithful:
            for moves in (first, *all_int16, tuple(self._planner.moves)):  # one by one, as guards carry over
                builds.add(builds.new([moves]))
            if (trial := builds.of(first) or builds.given).rows and not builds.banned:
                return trial
        plans = [first, *[()] * toolchain.repeats_given, *all_int16, self._order(), first[: len(first) // 2]]
        while plans := builds.new(plans):
            builds.add(plans)
            plans = list(self._next(aim_for(self.best.score), len(first)))
        fit = [t for t in builds.trials if self._can_be_recommended(t) and t.score > builds.given.score]
        # A build with a move that was refused or spoiled is the last resort.
        meeting = [trial for trial in fit if trial.score >= aim_for(self.best.score)]
        if meeting:
            return min(meeting, key=lambda t: (builds.has_banned(t), t.artefact.price, cost_of(t.moves or ())))
        return max(fit, key=lambda trial: (trial.score, not builds.has_banned(trial)), default=builds.given)

    def _is_fast_enough(self, trial: Trial) -> bool:
        return not is_too_slow(self._job, trial, self._builds.given)

    def _can_be_recommended(self, trial: Trial) -> bool:
        changes = bool(trial.moves) or (trial.moves is not None and not self._builds.given_is_bare)
        return changes and not trial.artefact.objection and self._is_fast_enough(trial)

    def _order(self) -> tuple[Move, ...]:
        gains = [(move, gain) for move, gain in self._planner.ranked() if move not in self._builds.banned]
        total = sum(gain for _, gain in gains)
        before = [0.0, *accumulate(gain for _, gain in gains)]
        return tuple(move for (move, _), gained in zip(gains, before, strict=False) if gained < WORTHWHILE * total)

    def _next(self, goal: float, guess: int) -> list[tuple[Move, ...]]:
        """Two plans that split what is still open, by cost, in three."""
        order = self._order()
        if not self._builds.of(order):
            return [order, order[:guess]]
        built = {length: self._builds.of(order[:length]) for length in range(1, len(order) + 1)}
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
        prices = [(built.get(length) or self._builds.given).artefact.price for length in (failed, passed)]
        if meets.get(passed) and 0 < prices[1] <= (1 + SAME_PRICE) * prices[0]:
            return []
        return _thirds(order, failed, passed)


def _thirds(order: tuple[Move, ...], shorter: int, longer: int) -> list[tuple[Move, ...]]:
    """Two prefixes between these two lengths, or none if they are close enough."""
    costs = np.array([0.0, *accumulate(move.cost for move in order)])
    if longer - shorter < 2 or costs[longer] - costs[shorter] <= FINE_ENOUGH * costs[longer]:
        return []
    lengths = np.searchsorted(costs, np.linspace(costs[shorter], costs[longer], 4)[1:3])
    return [order[:length] for length in np.clip(lengths, shorter + 1, longer - 1)]
