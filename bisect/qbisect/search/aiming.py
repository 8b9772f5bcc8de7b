"""Checking a plan on held-out samples, and aiming higher if it falls short."""

from collections.abc import Callable
from dataclasses import replace

from qbisect import schema
from qbisect.backends.protocols import Toolchain
from qbisect.search.goal import Goal
from qbisect.search.plan import Plan, checked, lack_of, misses_in_search
from qbisect.search.trials import Trial

GROWTH = 1.5  # of the step from one try to the next
TRIES = 5  # at a plan that meets the goal when it is built, and on held-out samples. The last aims at the best.


def aiming_higher(
    goal: Goal,
    toolchain: Toolchain,
    given: Trial,
    prove: Callable[[Callable[[float], float]], dict[schema.Role, Trial]],
    lengthen: Callable[[float, float], None] | None = None,
    knows_best: Callable[[], bool] = lambda: True,
) -> Plan:
    """Where the plan falls short and a longer one could meet the goal, aim higher."""
    start, least, peeked = (given.guarded or given).rows, -float("inf"), False
    assert start

    def aim_for(best: float) -> float:
        return min(max(goal.aim(start, best), least), best)

    for attempt in range(TRIES):
        roles = prove(aim_for)
        proven, best = roles["plan"].score, roles["best"].score
        plan = replace(checked(goal.evaluator, toolchain, roles, guarded=goal.has_share), peeked=peeked)
        rows = plan.searched if misses_in_search(goal, plan) else plan.held_out
        if not lack_of(goal, rows) or (knows_best() and (lack_of(goal, rows, "best") or proven >= best)):
            break
        more = GROWTH**attempt * (lack_of(goal, rows) + goal.margin(start, best))
        if best > proven:  # the last steps toward the best cost by far the most
            more = min(more, (best - proven) / 2) if attempt < TRIES - 2 else best - proven
        least, peeked = proven + more, peeked or rows is plan.held_out
        if lengthen:
            lengthen(best - proven, more)
    return plan
