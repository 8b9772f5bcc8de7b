"""The loop that proves a plan on the X5: compile, measure the integer model, mend the plan, compile again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np

from qbisect import frontier
from qbisect.diagnosis import Culprit
from qbisect.horizon.compiler import Compiler, Trial, integer_probe
from qbisect.horizon.integer import EXCESS, bisect_integer
from qbisect.moves import Move, plan_of, ranked
from qbisect.planning import Planner
from qbisect_workers.probes import Whole

WORTHWHILE = 0.99  # of the gain: the longest plan stops here, as the rest buys latency and little else
# Two more builds are not worth a saving under these shares of a plan's cost, or of its latency.
FINE_ENOUGH, SAME_LATENCY = 0.15, 0.03


@dataclass(frozen=True, eq=False)
class Measured:
    trial: Trial
    probe: Whole | None = None
    score: float = -np.inf
    share: float = np.inf  # its loss, as a share of the simulated int8 model's
    objection: str | None = None  # why it cannot be recommended
    refused: tuple[str, ...] = ()  # tensors that were asked for in int16 and did not get it
    spread: tuple[str, ...] = ()  # and that got it unasked
    culprits: tuple[Culprit, ...] = ()  # where compiling added error


class Prover:
    def __init__(self, planner: Planner, compiler: Compiler, own: Measured, budget: int) -> None:
        self.planner, self.study, self.compiler, self.own, self.budget = planner, planner.study, compiler, own, budget
        self.builds: list[Measured] = []
        self.banned = list[Move]()

    @property
    def best(self) -> Measured:
        """The most accurate build, whether or not it can be recommended."""
        return max((self.own, *self.builds), key=lambda build: build.score)

    def prove(self, simulated: Sequence[Move], goal_for: Callable[[float], float]) -> Measured:
        """The fastest build that meets the goal, else the most accurate one. `goal_for` takes the best score."""
        first = list(simulated)
        references = [None] if self.compiler.config.has_int16 else []
        # Latencies compare at one optimize level only.
        plans: list[Sequence[Move] | None] = [
            first,
            *([] if self.compiler.same_level and self.own.trial.speed else [()]),
        ]
        plans += [*references, self._order(), first[: len(first) // 2]]
        while plans := self._new(plans):
            self._try(plans)
            plans = list(self._next(goal_for(self.best.score), len(first)))
        fit = [
            build for build in self.builds if build.trial.moves and not build.objection and build.score > self.own.score
        ]
        meeting = [build for build in fit if build.score >= goal_for(self.best.score)]
        if meeting:
            return min(meeting, key=self._price)
        return max(fit, key=lambda build: build.score, default=self.own)

    def _price(self, build: Measured) -> tuple[float, float]:
        cost = sum(move.cost for move in build.trial.moves or ())
        # The compiler's latency leaves out the CPU, where an X3's plan does its work.
        return (build.trial.speed.latency_us if build.trial.speed and self.compiler.config.has_int16 else 0, cost)

    def _order(self) -> list[Move]:
        gains = [
            (move, gain) for move, gain in ranked(self.planner.moves, self.planner.sources) if move not in self.banned
        ]
        total = sum(gain for _, gain in gains)
        before = [0.0, *accumulate(gain for _, gain in gains)]
        return [move for (move, _), gained in zip(gains, before, strict=False) if gained < WORTHWHILE * total]

    def _built(self, moves: Sequence[Move] | None) -> Measured | None:
        return next((build for build in self.builds if _same(build.trial.moves, moves)), None)

    def _new(self, plans: Sequence[Sequence[Move] | None]) -> list[Sequence[Move] | None]:
        """Those that were not built yet, as far as the budget goes."""
        new: list[Sequence[Move] | None] = []
        for moves in plans:
            known = moves is not None and not moves and self.compiler.same_level and self.own.trial.speed
            if not known and not self._built(moves) and not any(_same(moves, other) for other in new):
                new.append(moves)
        return new[: self.budget - len(self.builds)]

    def _next(self, goal: float, guess: int) -> list[Sequence[Move]]:
        """Two plans that split what is still open, by cost, in three."""
        order = self._order()
        if not self._built(order):
            return [order, order[:guess]]
        built = {length: self._built(order[:length]) for length in range(1, len(order) + 1)}
        meets = {length: build.score >= goal and not build.objection for length, build in built.items() if build}
        passing = min((length for length, met in meets.items() if met), default=len(order))
        failed, passed = frontier.bracket(
            {length: met for length, met in meets.items() if length <= passing}, len(order)
        )
        if not any(meets.values()):  # nothing passes, so the best may lie anywhere
            failed = max((length for length in meets if length < guess), default=0)
        latencies = [self._price(built.get(length) or self.own)[0] for length in (failed, passed)]
        if meets.get(passed) and 0 < latencies[1] <= (1 + SAME_LATENCY) * latencies[0]:
            return []
        costs = np.array([0.0, *accumulate(move.cost for move in order)])
        if costs[passed] - costs[failed] <= FINE_ENOUGH * costs[passed]:
            return []
        lengths = np.searchsorted(costs, np.linspace(costs[failed], costs[passed], 4)[1:3])
        return [order[:length] for length in np.clip(lengths, failed + 1, max(passed - 1, failed + 1))]

    def _try(self, plans: Sequence[Sequence[Move] | None]) -> None:
        trials = self.compiler.build(plans)
        probes = {trial: integer_probe(self.study, trial.integer) for trial in trials if trial.integer}
        measured = dict(zip(probes, self.study.rows(list(probes.values())), strict=True))
        for trial in trials:
            if trial not in probes:
                errors = [line for line in trial.log.splitlines() if "ERROR" in line]
                self.builds.append(
                    Measured(trial, objection=f"the build failed: {(errors or ['see its log'])[0][-300:]}")
                )
                continue
            rows = measured[trial]
            build = Measured(trial, probes[trial], self.study.metric.score(rows), self.study.share(rows))
            if trial.moves == ():
                self.own = replace(self.own, trial=replace(self.own.trial, speed=trial.speed, level=trial.level))
            self.builds.append(self._examined(build) if trial.moves else build)

    def _examined(self, build: Measured) -> Measured:
        """See what the compiler made of a plan, and ban the moves that it refused or spoiled."""
        trial, twin = build.trial, self.study.twin
        assert trial.moves and trial.twin and trial.integer
        asked = {twin.by_slot[slot].tensor for slot in plan_of(trial.moves).grids}
        narrow, was_narrow = ({q.tensor for q in each.quantizers if q.grid.bits < 16} for each in (trial.twin, twin))
        wide = {quantizer.tensor for quantizer in trial.twin.quantizers} - narrow
        refused = asked & narrow - {q.tensor for q in trial.twin.quantizers if q.grid.bits == 16}
        culprits: list[Culprit] = []
        intact = not any(move in self.banned for move in trial.moves)  # or its fault is known already
        if intact and build.share > EXCESS * self.study.share(self.planner.rows(trial.moves)):
            culprits = bisect_integer(replace(self.study, twin=trial.twin), trial.integer, trial.log)[2]
        spoiled = {culprit.node for culprit in culprits} - {culprit.node for culprit in self.own.culprits}
        for move in trial.moves:
            quantizers = [twin.by_slot[slot] for slot in move.plan.grids]
            touched = {
                name for q in quantizers for name in (q.node, *(node.name for node, _ in twin.topology.users(q.slot)))
            }
            if touched & spoiled or (quantizers and all(q.tensor in refused for q in quantizers)):
                self.banned.append(move)
        spread = wide & was_narrow - asked
        return replace(
            build,
            objection=self._objection(trial),
            refused=tuple(sorted(refused)),
            spread=tuple(sorted(spread)),
            culprits=tuple(culprits),
        )

    def _objection(self, trial: Trial) -> str | None:
        if not self.compiler.config.has_int16:
            return None
        if moved := sorted(trial.cpu_nodes - self.own.trial.cpu_nodes):
            return f"it moves {moved[0]} to the CPU"
        if trial.speed and self.own.trial.speed and trial.speed.bpu_subgraphs > self.own.trial.speed.bpu_subgraphs:
            return "it splits the model into more BPU subgraphs"
        return None


def _same(moves: Sequence[Move] | None, others: Sequence[Move] | None) -> bool:
    return moves is others if moves is None or others is None else set(moves) == set(others)
