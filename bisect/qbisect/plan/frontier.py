"""The shortest prefix of an order that meets a goal, found from few and noisy measurements."""

import math
from collections.abc import Callable, Mapping

import numpy as np

GALLOP = 1.5
CLOSE_ENOUGH = 0.1  # of the length: finer steps are smaller than the noise between two plans
NEAR = 2.0  # prefixes within this factor of a length tell of its score


def bracket(meets: Mapping[int, bool], longest: int) -> tuple[int, int]:
    """The longest prefix known to fail, and the shortest beyond it that passes. The whole order is taken to pass."""
    failed = max((length for length, met in meets.items() if not met and length < longest), default=0)
    return failed, min((length for length, met in meets.items() if met and length > failed), default=longest)


def shortest(meets: Callable[[int], bool], guess: int, longest: int) -> int:
    """Any change re-rolls later rounding, so a prefix can pass by luck. It counts if a longer one passes too."""
    known: dict[int, bool] = {}
    while True:
        failed, passed = bracket(known, longest)
        if failed < guess < passed:
            length = guess
        elif passed - failed <= max(1, CLOSE_ENOUGH * passed):
            length = math.ceil(passed * GALLOP)
            if length >= longest or any(passed < other <= length for other in known):
                return passed
        elif passed == longest and failed * GALLOP < passed - 1:
            length = max(math.ceil(failed * GALLOP), 1)
        else:
            length = int(passed / GALLOP) if failed == 0 else (failed + passed) // 2
        known[length] = meets(length)


def reconsidered(scores: Mapping[int, float], measure: Callable[[int], float], goal: float, passed: int) -> int:
    """A prefix can fail by luck too. So try where a line through the scores meets the goal.

    That one may miss it by as much as the others scatter: a build rolls that luck again.
    """
    scores = {length: score for length, score in scores.items() if passed / NEAR <= length <= passed * NEAR}
    if len(scores) <= 2:
        return passed
    logs, values = np.log(list(scores)), np.array(list(scores.values()))
    slope, level = np.polyfit(logs, values, 1)
    lengths = (length for length in range(min(scores), passed) if level + slope * math.log(length) >= goal)
    length = next(lengths, None)
    if length is None or slope <= 0:
        return passed
    return length if measure(length) >= goal - np.std(values - level - slope * logs) else passed
