"""The moves of a round in one order, by gain for cost, and the shortest part of it that reaches a goal."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from statistics import median

import numpy as np

from qbisect.diagnose.causes import LEAST_SHARE
from qbisect.diagnose.findings import Findings
from qbisect.diagnose.sources import RoundingErrors
from qbisect.evaluate.evaluator import GLANCE
from qbisect.evaluate.intervals import draws
from qbisect.metrics.scoring import Rows
from qbisect.model.recipe import FLOAT, WIDE, Recipe
from qbisect.remedies.protocol import (
    LEAST_LEFT,
    NOTICEABLE,
    Draft,
    Move,
    Remedy,
    Stage,
    cost_of,
    recipe_of,
    running_costs,
)
from qbisect.search import frontier
from qbisect.search.objective import Objective
from qbisect.search.trials import Moves, Trial, Trials
from qbisect_workers.graph.edits import Quantize
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.probes import Probe, Simulated

LOG = logging.getLogger(__name__)
CLOSE_CALL = 3.0  # moves within this factor of the plan's last one, in gain for cost, get more samples
MOST_CLOSE_CALLS = 48
FAR_SHORT = 0.15  # of the way from the start to the goal
FEW, COSTLY = 8, 0.2  # moves, and a share of all int16's cost
LEFT_BY_A_REWRITE = 1 / 4  # of the error: it halves the step at least
WORTH_A_BUILD = 0.1  # of all that moves can still gain
UNDERRATED = 4  # a preview shows the error that a fit leaves in a usual layer, and the worst keep this much more
LONG = 16  # moves. The scores of longer plans scatter by more than one move gains.
PRUNING_TRIES, PRUNING_CONFIDENCE = 6, 0.8
NEGLIGIBLE = 0.05  # of the error that no move removes: the last moves gain less than this together, or 0.2 dB

Score = Callable[[Rows], float]


class Ranking:
    """Moves are ranked on the model with every rewrite that gains."""

    def __init__(
        self, trials: Trials, base: Recipe, remedies: Sequence[Remedy], findings: Findings, objective: Objective
    ) -> None:
        self._trials, self._base, self._findings, self._objective = trials, base, findings, objective
        self.points: dict[frozenset[Move], tuple[Moves, Rows]] = {}  # the plans that were estimated
        self.banned: list[Move] = []  # that the toolchain refused or spoiled
        self.too_slow: list[Move] = []
        self.most_cost = math.inf
        self.last_resorts = [remedy for remedy in remedies if remedy.is_last_resort and trials.drafts.fits(base)]
        backend, early = trials.drafts.given.backend, trials.drafts.of(trials.drafts.before(Stage.REWRITE, base))[0]
        offers = [self._proposed([remedy], early) for remedy in remedies if remedy.stage == Stage.REWRITE]
        rewrites: dict[Move, float] = {}
        for some in sorted(filter(None, offers), key=lambda some: median(move.cost for move in some)):
            rewrites |= self._gainful(some, tuple(rewrites))
        self._draft = self._with(rewrites)
        whole, glanced = self._draft.evaluator.simulated(Recipe()), trials.evaluator.few(GLANCE)
        usual = (any(not move.gain for move in rewrites) and _losses(self._draft, [whole], glanced).item()) or 1
        self._gains = {move: move.gain or gain / usual for move, gain in rewrites.items()}
        others = [remedy for remedy in remedies if remedy.stage != Stage.REWRITE and remedy not in self.last_resorts]
        self._gains |= {move: move.gain for move in self._proposed(others, self._draft)}
        self._rewrite_at = {name: move for move in rewrites if move.precedes for name in move.recipe.tensor_ids}
        self._fewest_bits = dict(sorted((pair for m in self._gains for pair in m.recipe.bits.items()), reverse=True))
        groups = [group for group in self._draft.quant.groups if group.raisable and self._fewest_bits]
        self._group_of = {q.tensor_id: at for at, group in enumerate(groups) for q in group.quantizers}
        if self._group_of and backend.most_groups:
            self._rounding.bisection.expose(NOTICEABLE, backend.most_groups)
            kept = sorted(self._ranked(), key=lambda pair: -pair[1])[: backend.most_groups]
            self._gains = {move: self._gains[move] for move, _ in kept}

    @property
    def whole(self) -> Moves:
        return tuple(move for move, _ in self._ranked())

    @property
    def order(self) -> Moves:
        """As far as `most_cost` allows."""
        whole = self.whole
        return whole[: sum(cost <= self.most_cost for cost in running_costs(whole)[1:])]

    def add_last_resorts(self) -> None:
        self._gains |= {move: UNDERRATED * move.gain for move in self._proposed(self.last_resorts, self._draft)}
        self.last_resorts = []

    def cheap(self) -> Moves:
        """The first few moves, or as many as cost a small share of int16 everywhere."""
        if self._group_of:
            self._rounding.bisection.expose(LEAST_SHARE, FEW)
        return max(self.beyond(COSTLY * self._draft.backend.full_cost(self._draft.quant)), self.order[:FEW], key=len)

    def beyond(self, cost: float) -> Moves:
        """The shortest plan that costs more."""
        order = self.order
        return order[: 1 + sum(total <= cost for total in running_costs(order)[1:])]

    def rows(self, *plans: Sequence[Move]) -> list[Rows]:
        new = {frozenset(moves): tuple(moves) for moves in plans if frozenset(moves) not in self.points}
        estimated = self._trials.estimated([Recipe.union([self._base, recipe_of(moves)]) for moves in new.values()])
        self.points |= zip(new, zip(new.values(), estimated, strict=True), strict=True)
        for moves, rows in zip(new.values(), estimated, strict=True):
            value, margin = self._objective.value(rows), self._objective.margin(rows, rows)
            LOG.info(
                "Estimated: %d moves of cost %.3g give %.2f, with a margin of %.2f",
                len(moves),
                cost_of(moves),
                value,
                margin,
            )
        return [self.points[frozenset(moves)][1] for moves in plans]

    def ban(self, trial: Trial) -> bool:
        """Leave out the moves that a build shows to be refused or spoiled. Returns whether it had any."""
        known = {culprit.node for culprit in self._trials.given.faults.culprits}
        spoiled = {*trial.artefact.spoiled, *(culprit.node for culprit in trial.faults.culprits)} - known
        quant, count = trial.quant, len(self.banned)
        for move in trial.moves:
            own = [quant.by_id[name] for name in move.recipe.tensor_ids if name in quant.by_id]
            near = {name for q in own for name in (q.node, *(n.name for n, _ in quant.topology.users(q.tensor_id)))}
            if move not in self.banned and (
                near & spoiled or (own and {q.tensor for q in own} <= {*trial.artefact.refused})
            ):
                self.banned.append(move)
        return len(self.banned) > count

    def worthwhile(self) -> Moves:
        """The order without its last moves, which buy latency and little else."""
        if not self._group_of:
            return self.order
        ranked, floor = self._ranked(), self._rounding.floor(*self.rows(self.whole))
        lost = list(accumulate(max(gain, 0) for _, gain in reversed(ranked)))
        return self.order[: sum(gain > NEGLIGIBLE * floor for gain in lost)]

    def gains_enough(self, length: int, longer: int) -> bool:
        """Whether the longer plan is worth a build."""
        gains = [max(gain, 0) for _, gain in self._ranked()]
        return sum(gains[length:longer]) >= WORTH_A_BUILD * sum(gains[length:])

    def resolve(self, share: float, is_short: Callable[[Rows], bool] = lambda _: False) -> int:
        """Make the order exact for this share of the way to all moves. Returns about how many moves that takes."""
        if not (self._group_of and self.whole):
            return 1
        floor = min(max(self._rounding.floor(*self.rows(self.whole)), 1e-6), 0.99)
        left = (floor**share - floor) / (1 - floor)  # of the error that moves remove, if a score is its dB
        self._rounding.resolve(left)
        self._probe_shifts(self._length_to_leave(left))
        self._expose(self._length_to_leave(left))
        length, longest = self._length_to_leave(left), len(self.order)
        # Errors do not quite add up, so the plan may have to be much longer than predicted.
        while length < longest and is_short(*self.rows(self.order[:length])):
            length = min(math.ceil(length * frontier.GALLOP), longest)
            self._expose(length)
        if length < LONG or not self._rounding.are_steady:
            self._look_closer(length)
        return length

    def cheapest(self, score: Score, goal: float) -> Moves:
        """By estimates. The whole order if nothing less will do."""
        (start,) = map(score, self.rows(()))
        if goal <= start:
            return ()
        top, whole = map(score, self.rows(self.order, self.whole))
        if goal >= top:
            return self.order
        share = (goal - start) / (max(top, whole) - start)
        guess = self.resolve(share, lambda rows: goal - score(rows) > FAR_SHORT * (goal - start))
        longest = len(self.order)
        tried = {longest: self.order}  # kept, as looking inside windows changes the order

        def of_length(length: int) -> float:
            self._isolate(length)
            tried[length] = self.order[:length]
            return score(*self.rows(tried[length]))

        if (guess := min(guess, longest)) < LONG:
            length = frontier.shortest(lambda length: of_length(length) >= goal, guess, longest)
        else:
            of_length(length := frontier.smoothed(of_length, goal, guess, longest))
        return self._pruned(tried[length], score, goal)

    def known(self, score: Score, goal: float) -> list[Moves]:
        """The plans that reached a goal when they were estimated. The order may have changed since."""
        allowed, most = set(self.whole), cost_of(self.order)
        plans = (moves for moves, rows in self.points.values() if allowed.issuperset(moves) and score(rows) >= goal)
        return [moves for moves in plans if cost_of(moves) <= most]

    def _proposed(self, remedies: Sequence[Remedy], draft: Draft) -> list[Move]:
        findings, taken = self._findings.on(draft.evaluator), self._base.bits.keys()
        offers = draft.evaluator.executor.map(lambda remedy: remedy.propose(findings, draft.backend), remedies)
        return [move for moves in offers for move in moves if taken.isdisjoint(move.recipe.tensor_ids)]

    def _with(self, moves: Iterable[Move]) -> Draft:
        return self._trials.drafts.of(Recipe.union([self._base, recipe_of(moves)]), preview=True)[0]

    def _gainful(self, rewrites: Sequence[Move], cheaper: Moves) -> dict[Move, float]:
        """Of one remedy. Each removes most of the loss of the quantizers around it, as the `cheaper` ones leave that.

        To probe the new quantizers too would measure luck: much of their loss is a shift, which a fit removes.
        Only a rewrite that replaces a cheaper one must show that it gains.
        """
        if all(move.gain for move in rewrites):
            return {move: move.gain for move in rewrites}
        executor, samples = self._trials.evaluator.executor, self._trials.evaluator.few(GLANCE)
        replaces = any(move.shared.keys() & other.shared.keys() for move in rewrites for other in cheaper)
        before, *after = executor.map(
            lambda some: _losses_around(rewrites, self._with((*cheaper, *some)), samples),
            ((), rewrites)[: 1 + replaces],
        )
        gains = before - (after[0] if after else LEFT_BY_A_REWRITE * before)
        return {move: gain for move, gain in zip(rewrites, gains.tolist(), strict=True) if gain > 0}

    @cached_property
    def _rounding(self) -> RoundingErrors:
        residue = self._trials.drafts.of(Recipe.union([self._base, recipe_of(self._gains)]), preview=True)[1]
        glances = (
            self._objective.job.wants_best and self._draft.evaluator.samples.are_large
        )  # no goal needs an exact cut
        return RoundingErrors(self._draft.evaluator, residue, not self._draft.ends_shifts, glances)

    def _ranked(self) -> list[tuple[Move, float]]:
        by_id = self._rounding.gains() if self._group_of else {}

        def of_rounding(move: Move) -> float:
            """Float gains only what 16 bits leave, where those can be had."""
            return sum(by_id[name] for name in self._widened(move) if move.recipe.bits[name] == self._fewest_bits[name])

        out = {*self.banned, *self.too_slow}
        gains = {move: gain + of_rounding(move) for move, gain in self._gains.items() if move not in out}
        ranked: dict[Move, float] = {}
        for move in _by_worth(gains):
            needed = (self._rewrite_at.get(name) for name in sorted(move.recipe.bits))
            ranked |= {each: gains[each] for each in (*needed, move) if each in gains}
        return list(ranked.items())

    def _widened(self, move: Move) -> list[str]:
        return [name for name, bits in move.recipe.bits.items() if bits >= WIDE and name in self._group_of]

    def _groups(self, moves: Sequence[Move]) -> set[int]:
        return {self._group_of[name] for move in moves for name in self._widened(move)}

    def _isolate(self, length: int) -> None:
        """A plan that reaches into windows which are still whole is bettered by looking inside them."""
        while self._group_of and self._rounding.bisection.isolate(self._groups(self.whole[:length])):
            self._probe_shifts(length)

    def _worths(self) -> list[tuple[Move, float]]:
        return sorted(((move, gain / move.cost) for move, gain in self._ranked()), key=lambda pair: -pair[1])

    def _probe_shifts(self, length: int) -> None:
        """Of the groups that could earn a cheap move a place in a plan of this length."""
        self._rounding.probe_shifts(self._worths()[length - 1][1] * min(move.cost for move in self._gains))

    def _length_to_leave(self, left: float) -> int:
        gained = list(accumulate(gain for _, gain in self._ranked()))
        return next((n for n, gain in enumerate(gained, 1) if gain >= (1 - left) * gained[-1]), len(gained))

    def _expose(self, length: int) -> None:
        """A whole window may hide one group that holds nearly all of its error."""
        self._rounding.expose(self._worths()[length - 1][1] * median(move.cost for move in self._gains))
        self._probe_shifts(length)
        self._isolate(length)

    def _look_closer(self, length: int) -> None:
        """Spend samples where they can change the plan: on the moves that are nearly in it, or nearly out."""
        worths = self._worths()
        last_in, first_out = worths[length - 1][1], worths[min(length, len(worths) - 1)][1]
        close = [pair for pair in worths if 0 < last_in / CLOSE_CALL < pair[1] < first_out * CLOSE_CALL]
        close.sort(key=lambda pair: abs(math.log(pair[1] / last_in)))
        self._rounding.bisection.sharpen(self._groups([move for move, _ in close[:MOST_CLOSE_CALLS]]), 1)
        self._probe_shifts(length)

    def _pruned(self, moves: Moves, score: Score, goal: float) -> Moves:
        """Drop what the goal is clearly met without. Probes cannot see that, as each is blind to the other errors."""
        (top,) = self.rows(self.order)
        counts, values = draws(len(top)), self._objective.values

        def clearly_meets(rows: Rows) -> bool:
            """Paired with the top, as samples that are hard for one model are hard for both."""
            behind = values(rows, counts) - values(top, counts)
            return bool(score(rows) - (np.median(behind) - np.quantile(behind, 1 - PRUNING_CONFIDENCE)) >= goal)

        if len(moves) > PRUNING_TRIES and not clearly_meets(*self.rows(moves)):
            return moves  # fewer moves would only by luck
        some = moves[:-1] if len(moves) <= PRUNING_TRIES else moves[len(moves) // 3 :]
        # Float first: beside it, 16 bits for the same tensor seem needless.
        doubtful = sorted((m for m in some if not m.recipe.steps), key=lambda m: FLOAT not in m.recipe.bits.values())
        drops = [doubtful[first::PRUNING_TRIES] for first in range(min(PRUNING_TRIES, len(doubtful)))]
        alone = self.rows(*([move for move in moves if move not in drop] for drop in drops))
        for drop, rows in zip(drops, alone, strict=True):
            rest = tuple(move for move in moves if move not in drop)
            if clearly_meets(rows) and clearly_meets(*self.rows(rest)):
                moves = rest
        return moves


def _by_worth(gains: Mapping[Move, float]) -> Iterator[Move]:
    """Next comes the move with the most gain for what is left to pay of its cost."""
    moves, gain, left = list(gains), np.array([*gains.values()]), np.array([move.cost for move in gains], float)
    least, waiting, sharing = left * LEAST_LEFT, np.ones(len(moves), bool), defaultdict(list)
    for at, move in enumerate(moves):
        for name in move.shared:
            sharing[name].append(at)
    for _ in moves:
        # Rounded, so that the two parts of a group tie where they should, and keep their order.
        worths = (gain / np.maximum(left, least)).astype(np.float32)
        waiting[at := int(np.flatnonzero(waiting)[worths[waiting].argmax()])] = False
        for name, cost in moves[at].shared.items():
            left[sharing.pop(name, [])] -= cost
        yield moves[at]


def _losses_around(rewrites: Sequence[Move], draft: Draft, samples: Sequence[str]) -> np.ndarray:
    by_id = draft.quant.by_id
    around = ((name for name in sorted(move.recipe.tensor_ids) if name in by_id) for move in rewrites)
    return _losses(draft, [Simulated(tuple(Quantize(n, by_id[n].qparams) for n in names)) for names in around], samples)


def _losses(draft: Draft, probes: Sequence[Probe], samples: Sequence[str]) -> np.ndarray:
    return np.array([draft.evaluator.metric.loss(rows).sum() for rows in draft.evaluator.rows(probes, samples)])
