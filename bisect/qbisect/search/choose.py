"""From the bisected error to the cheapest plan that meets the goal, in simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import numpy as np

from qbisect.diagnose.sources import RoundingErrors
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.intervals import resampled
from qbisect.metrics.scoring import Rows
from qbisect.model.recipe import FLOAT, WIDE
from qbisect.remedies.protocol import NOTICEABLE, Move, cost_of, recipe_of
from qbisect.search import frontier

CLOSE_CALL = 3.0  # moves within this factor of the plan's last one, in gain for cost, get more samples
MOST_CLOSE_CALLS = 48
FAR_SHORT = 0.15  # of the way from int8 to the goal
FEW, LONG = 4, 16  # moves
PRUNING_TRIES = 6
PRUNING_CONFIDENCE = 0.8


@dataclass(frozen=True)
class Point:
    """A plan, measured on the search's samples."""

    moves: tuple[Move, ...]
    score: float

    @property
    def cost(self) -> float:
        return cost_of(self.moves)


class Planner:
    def __init__(
        self, evaluator: Evaluator, moves: Sequence[Move], most: int | None = None, shifts: bool = True
    ) -> None:
        """`most` is how many moves a plan may have. Without `shifts`, ending one gains nothing."""
        self.evaluator, self.moves, self.rounding = (
            evaluator,
            moves,
            RoundingErrors(evaluator, recipe_of(moves), shifts),
        )
        self._fewest_bits = dict(sorted((pair for move in moves for pair in move.recipe.bits.items()), reverse=True))
        self._group_of = {q.tensor_id: at for at, group in enumerate(self.rounding.groups) for q in group.quantizers}
        if most:
            self.rounding.bisection.expose(NOTICEABLE, most)
            self.moves = moves = [move for move, _ in sorted(self.ranked(), key=lambda pair: -pair[1])[:most]]
        self.points: dict[frozenset[Move], Point] = {}
        self._least_cost = min((move.cost for move in moves), default=0)
        self.int8 = self.point([])
        self.ceiling = self.point(moves)
        self._ceiling_rows = self.rows(moves)

    @property
    def order(self) -> list[Move]:
        return [move for move, _ in self.ranked()]

    def ranked(self) -> list[tuple[Move, float]]:
        """The moves with their gains, by gain for cost."""
        by_id = self.rounding.gains()

        def of_rounding(move: Move) -> float:
            """Float gains only what 16 bits leave, where those can be had."""
            bits = move.recipe.bits
            return sum(
                by_id[tensor_id] for tensor_id in self._widened(move) if bits[tensor_id] == self._fewest_bits[tensor_id]
            )

        gains = [(move, move.gain + of_rounding(move)) for move in self.moves]
        # Rounded, so that the two parts of a group tie where they should, and keep their order.
        return sorted(gains, key=lambda pair: -np.float32(pair[1] / pair[0].cost))

    def rows(self, moves: Sequence[Move]) -> Rows:
        return self._rows_of([moves])[0]

    def point(self, moves: Sequence[Move]) -> Point:
        key = frozenset(moves)
        if key not in self.points:
            self.points[key] = Point(tuple(moves), self.evaluator.metric.score(self.rows(moves)))
        return self.points[key]

    def resolve(self, goal: float) -> int:
        """Make the order exact as far as a goal between int8 and the ceiling needs. Returns about how far that is."""
        left = self._share_to_leave(goal)
        self.rounding.resolve(left)
        self._probe_shifts(self._predicted_length(left))
        self._expose(self._predicted_length(left))
        length = self._predicted_length(left)
        # Errors do not quite add up, so the plan may have to be much longer than predicted.
        while length < len(self.moves) and self._far_short(self.order[:length], goal):
            length = min(math.ceil(length * frontier.GALLOP), len(self.moves))
            self._expose(length)
        if length < LONG or not self.rounding.are_steady:
            self._look_closer(length)
        return length

    def cheapest(self, goal: float) -> Point:
        """The goal must not lie above the ceiling, unless int8 does too."""
        if goal <= self.int8.score:
            return self.int8
        length = self.resolve(goal)
        tried = {len(self.moves): self.order}  # kept, as looking inside windows changes the order

        def score(length: int) -> float:
            self._isolate(length)
            tried[length] = self.order[:length]
            return self.point(tried[length]).score

        if length < LONG:
            length = frontier.shortest(lambda length: score(length) >= goal, length, len(self.moves))
        else:
            length = frontier.smoothed(score, goal, length, len(self.moves))
            score(length)
        moves = tried[length]
        if not any(0 < len(point.moves) < length * 2 / 3 for point in self.points.values()):
            self.point(moves[: length // 3])  # so that the frontier shows what much less would buy
        return self._pruned(moves, goal)

    def extended(self, moves: Sequence[Move], short: float, more: float) -> tuple[Move, ...]:
        """A plan that is `short` of the best, with the next moves of the order: as many as should add `more`."""
        if more >= short or self.ceiling.score <= self.int8.score:
            return self.ceiling.moves
        score, taken = max(self.ceiling.score - short, self.int8.score), set(moves)
        left = max(self._share_to_leave(score + more) / self._share_to_leave(score), 0)
        while rest := [(move, gain) for move, gain in self.ranked() if move not in taken]:
            added = [move for move, _ in rest[: min(_length_to_leave(left, rest), max(len(moves), FEW))]]
            if not self.rounding.bisection.isolate(self._groups(added)):
                return (*moves, *added)
        return self.ceiling.moves

    def _widened(self, move: Move) -> list[str]:
        return [
            tensor_id for tensor_id, bits in move.recipe.bits.items() if bits >= WIDE and tensor_id in self._group_of
        ]

    def _groups(self, moves: Sequence[Move]) -> set[int]:
        return {self._group_of[tensor_id] for move in moves for tensor_id in self._widened(move)}

    def _far_short(self, moves: Sequence[Move], goal: float) -> bool:
        return goal - self.point(moves).score > FAR_SHORT * (goal - self.int8.score)

    def _isolate(self, length: int) -> None:
        """A plan that reaches into windows which are still whole is bettered by looking inside them."""
        while self.rounding.bisection.isolate(self._groups(self.order[:length])):
            self._probe_shifts(length)

    def _probe_shifts(self, length: int) -> None:
        """Of the groups that could earn a cheap move a place in a plan of this length."""
        self.rounding.probe_shifts(self._worths()[length - 1][1] * self._least_cost)

    def _worths(self) -> list[tuple[Move, float]]:
        return [(move, gain / move.cost) for move, gain in self.ranked()]

    def _share_to_leave(self, goal: float) -> float:
        """How much of the error that moves can remove may stay, if the metric rises with the loss in dB."""
        recover = (goal - self.int8.score) / (self.ceiling.score - self.int8.score)
        floor = min(max(self.rounding.floor(self._ceiling_rows), 1e-6), 0.99)
        return (floor**recover - floor) / (1 - floor)

    def _predicted_length(self, left: float) -> int:
        return _length_to_leave(left, self.ranked())

    def _expose(self, length: int) -> None:
        """A whole window may hide one group that holds nearly all of its error."""
        self.rounding.expose(self._worths()[length - 1][1] * median(move.cost for move in self.moves))
        self._probe_shifts(length)
        self._isolate(length)

    def _look_closer(self, length: int) -> None:
        """Spend samples where they can change the plan: on the moves that are nearly in it, or nearly out."""
        worths = self._worths()
        last_in, first_out = worths[length - 1][1], worths[min(length, len(worths) - 1)][1]
        close = [pair for pair in worths if 0 < last_in / CLOSE_CALL < pair[1] < first_out * CLOSE_CALL]
        close.sort(key=lambda pair: abs(math.log(pair[1] / last_in)))
        self.rounding.bisection.sharpen(self._groups([move for move, _ in close[:MOST_CLOSE_CALLS]]), 1)
        self.rounding.probe_shifts(last_in * self._least_cost)

    def _pruned(self, moves: list[Move], goal: float) -> Point:
        """Drop what the goal is clearly met without. Probes cannot see that, as each is blind to the other errors."""
        if len(moves) > PRUNING_TRIES and not self._clearly_meets(self.rows(moves), goal):
            return self.point(moves)  # fewer moves would only by luck
        doubtful = moves[:-1] if len(moves) <= PRUNING_TRIES else moves[len(moves) // 3 :]
        # Float first: beside it, 16 bits for the same tensor seem needless.
        doubtful = sorted(doubtful, key=lambda move: FLOAT not in move.recipe.bits.values())
        tries = min(PRUNING_TRIES, len(doubtful))
        drops = [doubtful[first::tries] for first in range(tries)]
        alone = self._rows_of([[move for move in moves if move not in drop] for drop in drops])
        for drop, rows in zip(drops, alone, strict=True):
            rest = [move for move in moves if move not in drop]
            if self._clearly_meets(rows, goal) and self._clearly_meets(self.rows(rest), goal):
                moves = rest
        return self.point(moves)

    def _clearly_meets(self, rows: Rows, goal: float) -> bool:
        """Paired with the ceiling, as the goal is: samples that are hard for one model are hard for both."""
        scores, ceilings = resampled(self.evaluator.metric, [rows, self._ceiling_rows])
        return bool(np.quantile(scores - ceilings, 1 - PRUNING_CONFIDENCE) >= goal - self.ceiling.score)

    def _rows_of(self, plans: Sequence[Sequence[Move]]) -> list[Rows]:
        return self.evaluator.rows([self.evaluator.simulated(recipe_of(moves)) for moves in plans])


def _length_to_leave(left: float, ranked: Sequence[tuple[Move, float]]) -> int:
    """How many moves it takes until only this share of all their gain is left."""
    gained = list(accumulate(gain for _, gain in ranked))
    return next(length for length, gain in enumerate(gained, 1) if gain >= (1 - left) * gained[-1])
