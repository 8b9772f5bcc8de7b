"""From the bisected error to the cheapest plan that meets the goal, in simulation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import median

import numpy as np

from qbisect import frontier
from qbisect.intervals import resampled
from qbisect.metrics.scoring import Rows
from qbisect.moves import Move, plan_of, ranked
from qbisect.sources import Sources
from qbisect.study import Study

CLOSE_CALL = 3.0  # moves within this factor of the plan's last one, in gain for cost, get more samples
FAR_SHORT = 0.15  # of the way from int8 to the goal
PRUNING_TRIES = 6
PRUNING_CONFIDENCE = 0.8


@dataclass(frozen=True)
class Point:
    """A plan, measured on the search's samples."""

    moves: tuple[Move, ...]
    score: float

    @property
    def cost(self) -> float:
        return sum(move.cost for move in self.moves)


class Planner:
    def __init__(self, study: Study, sources: Sources, moves: Sequence[Move]) -> None:
        self.study, self.sources, self.moves = study, sources, moves
        self.points: dict[frozenset[Move], Point] = {}
        self._least_cost = min((move.cost for move in moves), default=0)
        self.int8 = self.point([])
        self.ceiling = self.point(moves)
        self._ceiling_rows = self.rows(moves)
        self.floor = study.share(self._ceiling_rows)  # the share of the int8 error that all moves leave

    @property
    def order(self) -> list[Move]:
        return [move for move, _ in ranked(self.moves, self.sources)]

    def rows(self, moves: Sequence[Move]) -> Rows:
        return self._rows_of([moves])[0]

    def point(self, moves: Sequence[Move]) -> Point:
        key = frozenset(moves)
        if key not in self.points:
            self.points[key] = Point(tuple(moves), self.study.metric.score(self.rows(moves)))
        return self.points[key]

    def cheapest(self, goal: float) -> Point:
        """The goal must lie above int8, and not above the ceiling."""
        left = self._share_to_leave(goal)
        self.sources.resolve(left)
        self._probe_shifts(self._predicted_length(left))
        length = self._predicted_length(left)
        # Errors do not quite add up, so the plan may have to be much longer than predicted.
        while length < len(self.moves) and self._far_short(self.order[:length], goal):
            length = min(math.ceil(length * frontier.GALLOP), len(self.moves))
            self._isolate(length)
        self._look_closer(length)
        tried = {len(self.moves): self.order}  # kept, as looking inside windows changes the order

        def score(length: int) -> float:
            self._isolate(length)
            tried[length] = self.order[:length]
            return self.point(tried[length]).score

        length = frontier.shortest(lambda length: score(length) >= goal, length, len(self.moves))
        scores = {length: self.point(moves).score for length, moves in tried.items()}
        moves = tried[frontier.reconsidered(scores, score, goal, length)]
        self.point(moves[: len(moves) // 3])  # so that the frontier shows what much less would buy
        return self._pruned(moves, goal)

    def _far_short(self, moves: Sequence[Move], goal: float) -> bool:
        return goal - self.point(moves).score > FAR_SHORT * (goal - self.int8.score)

    def _isolate(self, length: int) -> None:
        """A plan that reaches into windows which are still whole is bettered by looking inside them."""
        while self.sources.rounding.isolate([site for move in self.order[:length] for site in move.sites]):
            self._probe_shifts(length)

    def _probe_shifts(self, length: int) -> None:
        """Of the sites that could earn a cheap move a place in a plan of this length."""
        self.sources.probe_shifts(self._worths()[length - 1][1] * self._least_cost)

    def _worths(self) -> list[tuple[Move, float]]:
        return [(move, gain / move.cost) for move, gain in ranked(self.moves, self.sources)]

    def _share_to_leave(self, goal: float) -> float:
        """How much of the error that moves can remove may stay, if the metric rises with the loss in dB."""
        recover = (goal - self.int8.score) / (self.ceiling.score - self.int8.score)
        floor = min(max(self.floor, 1e-6), 0.99)
        return (floor**recover - floor) / (1 - floor)

    def _predicted_length(self, left: float) -> int:
        gained = list(accumulate(gain for _, gain in ranked(self.moves, self.sources)))
        return next(length for length, gain in enumerate(gained, 1) if gain >= (1 - left) * gained[-1])

    def _look_closer(self, length: int) -> None:
        """Spend samples where they can change the plan: on the moves that are nearly in it, or nearly out."""
        # A whole window may hide one site that holds nearly all of its error.
        self.sources.expose(self._worths()[length - 1][1] * median(move.cost for move in self.moves))
        self._probe_shifts(length)
        worths = self._worths()
        last_in, first_out = worths[length - 1][1], worths[min(length, len(worths) - 1)][1]
        close = [move for move, worth in worths if last_in / CLOSE_CALL < worth < first_out * CLOSE_CALL]
        self.sources.rounding.sharpen({site for move in close for site in move.sites}, 1)
        self.sources.probe_shifts(last_in * self._least_cost)

    def _pruned(self, moves: list[Move], goal: float) -> Point:
        """Drop what the goal is clearly met without. Probes cannot see that, as each is blind to the other errors."""
        doubtful = moves[:-1] if len(moves) <= PRUNING_TRIES else moves[len(moves) // 3 :]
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
        scores, ceilings = resampled(self.study.metric, [rows, self._ceiling_rows])
        return bool(np.quantile(scores - ceilings, 1 - PRUNING_CONFIDENCE) >= goal - self.ceiling.score)

    def _rows_of(self, plans: Sequence[Sequence[Move]]) -> list[Rows]:
        return self.study.rows([self.study.simulated(plan_of(moves)) for moves in plans])
