"""How much of an order fits within a limit on latency, from builds that are only timed."""

import logging
import math
from functools import partial

import numpy as np

from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import running_costs
from qbisect.search.rank import Ranking
from qbisect.search.trials import Moves, Trial, Trials

LOG = logging.getLogger(__name__)
TIMINGS = 6
KEPT = 2  # builds, for the plan itself
FULL_PRICE = 3.0  # a first guess: the whole order adds this many times the latency of int8
USED_UP, NEARLY_ALL = 0.85, 0.99  # of the latency that may be added
STEP = 0.96  # from the cost of one plan that may be timed to that of the next
SLACK = 0.05  # of the given model's latency. With less left, a move that does not fit ends the order.


class Limit:
    def __init__(self, trials: Trials, limit_us: float | None) -> None:
        self._trials, self.limit_us = trials, limit_us
        speed = trials.given.artefact.speed
        self._most = limit_us / (speed.latency_us or 1) if limit_us and speed else math.inf
        self._times: list[tuple[float, float]] = []  # the cost of a plan, and its latency over the given model's
        self._errors: list[tuple[float, float]] = []  # the cost of a plan, and what its own build added to that ratio

    def is_too_slow(self, trial: Trial) -> bool:
        return bool(self.limit_us) and (self._with_margin(trial) or 0) > self._most

    def ratio(self, trial: Trial) -> float | None:
        """Its latency over that of the given model, built in the same way. A quick build's is corrected."""
        usual = (self._trials.given.artefact if trial.rows else self._trials.quick_given).speed
        speed = trial.artefact.speed
        error = 0 if trial.rows else sum(_error_at(_cost(trial), *each) for each in self._errors)
        return speed.latency_us / (usual.latency_us or 1) + error if speed and usual else None

    def needed_for(self, trial: Trial) -> float:
        """The least --max-latency, as a factor, that a build with a known speed is within."""
        given = self._trials.given.artefact
        assert given.speed
        latency_us = (self._with_margin(trial) or 1) * given.speed.latency_us
        return math.ceil(round(100 * latency_us / self._trials.toolchain.unit_us(given), 9)) / 100

    def restart(self) -> None:
        """For another order."""
        self._times = []

    def note(self, trial: Trial) -> None:
        """A plan that cannot be built, or must not be, counts as far too slow, so that a shorter one is tried."""
        cost = _cost(trial)
        ratio = (not trial.artefact.objection and self._with_margin(trial)) or math.inf
        if trial.rows:  # it corrects the quick builds of shorter plans, and overrules the others
            error = self._error_shown_by(trial)
            self._errors.append((cost, error))
            self._times = [(less, quick + _error_at(less, cost, error)) for less, quick in self._times if less < cost]
        self._times.append((cost, ratio))
        LOG.info("Timed: %d moves of cost %.3g take %.3f times as long", len(trial.moves), cost, ratio)

    def leaves_room(self, trial: Trial) -> bool:
        """Whether a plan's own build is clearly faster than its quick one was."""
        return -self._error_shown_by(trial) > (1 - USED_UP) * abs(self._most - 1)

    def most_cost(self, base: Recipe, ranking: Ranking) -> float:
        """A line through the nearest builds on both sides tells which one to time next."""
        if self.limit_us is None:
            return min((cost / 2 for cost, _ in self._times), default=math.inf)
        left = TIMINGS - len(self._times)
        while left > 0:
            order = ranking.whole[: len(ranking.worthwhile())]
            costs = np.array(running_costs(order))
            (fast, fast_ratio), slow = self._bracket()
            known, wanted = int(np.searchsorted(costs, fast * (1 + 1e-9), "right")) - 1, self._guess(costs[-1])
            if known == len(order) or self._trials.toolchain.budget <= KEPT:
                break
            # The less latency is left, the less a move is worth a try that may well be too slow.
            has_room = self._most - fast_ratio > max(SLACK, (1 - USED_UP) * (self._most - 1))
            end = min(slow[0] * (1 - 1e-9) if slow else math.inf, math.inf if has_room or not fast else wanted)
            nearest = sorted(
                (n for n in _steps(costs) if n > known and costs[n] < end), key=lambda n: abs(costs[n] - wanted)
            )
            if nearest and (not fast or ranking.gains_enough(known, nearest[0])):
                left -= 1
                self._time(base, ranking, [order[:length] for length in nearest], order[:known])
            elif self._trials.toolchain.simulates and slow and has_room:
                between = order[known : max(int(np.searchsorted(costs, end)), known + 1)]
                ranking.too_slow.append(max(between, key=lambda move: move.cost))  # cheaper moves wait behind it
                self._times = [time for time in self._times if time[0] <= fast]
            else:
                break
        return self._bracket()[0][0] * (1 + 1e-9)

    def _with_margin(self, trial: Trial) -> float | None:
        ratio, speed = self.ratio(trial), trial.artefact.speed
        return ratio * (1 + speed.margin_us / (speed.latency_us or 1)) if ratio and speed else None

    def _error_shown_by(self, trial: Trial) -> float:
        ratio, quick = self._with_margin(trial), dict(self._times).get(_cost(trial), math.inf)
        return ratio - quick if ratio and quick < math.inf and not trial.artefact.objection else 0.0

    def _bracket(self) -> tuple[tuple[float, float], tuple[float, float] | None]:
        slow = min((time for time in self._times if time[1] > self._most), default=None)
        fast = (time for time in self._times if time[1] <= self._most and not (slow and time[0] >= slow[0]))
        return max(fast, default=(0.0, 1.0)), slow

    def _guess(self, whole_cost: float) -> float:
        (fast, fast_ratio), slow = self._bracket()
        if slow and math.isinf(slow[1]):
            return (fast + slow[0]) / 2
        first, first_ratio = min(self._times, default=(fast, fast_ratio))
        if slow:
            slope = (slow[1] - fast_ratio) / ((slow[0] - fast) or 1)
        elif first < fast and first_ratio < fast_ratio:  # not from int8: a plan's free changes may save time
            slope = (fast_ratio - first_ratio) / (fast - first)
        elif self._trials.drafts.given.backend.costs_are_us and (speed := self._trials.given.artefact.speed):
            slope = 1 / (speed.latency_us or 1)
        else:
            slope = (fast_ratio - 1) / fast if fast_ratio > 1 else FULL_PRICE / (whole_cost or 1)
        aim = NEARLY_ALL if self._times else (NEARLY_ALL + USED_UP) / 2
        return fast + (1 + (self._most - 1) * aim - fast_ratio) / (slope or math.inf)

    def _time(self, base: Recipe, ranking: Ranking, plans: list[Moves], fitting: Moves) -> None:
        """The first of some plans. Spare workers build what may come next: the others, and the longest that fits."""
        trials = self._trials
        others = [partial(trials.timing, base, moves) for moves in plans[1:]]
        trials.evaluator.executor.speculate([*others[:2], partial(trials.building, base, fitting), *others[2:]])
        if not ranking.ban(trial := trials.timed(base, plans[0])):
            self.note(trial)


def _cost(trial: Trial) -> float:
    """On the scale that an order is cut by."""
    return running_costs(trial.moves)[-1]


def _error_at(cost: float, known_cost: float, known_error: float) -> float:
    """A quick build's error grows with the plan, as far as one is known."""
    return known_error * (cost / known_cost if cost < known_cost else 1)


def _steps(costs: np.ndarray) -> list[int]:
    """The lengths that may be timed, from the longest down. They are few, so that all can be built ahead."""
    lengths = [len(costs) - 1]
    for length in range(len(costs) - 2, 0, -1):
        if costs[length] <= STEP * costs[lengths[-1]]:
            lengths.append(length)
    return lengths
