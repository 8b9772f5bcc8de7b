"""The shortest prefix of an order that meets a goal, found from few and noisy measurements."""

import math
from collections.abc import Callable, Mapping

import numpy as np

GALLOP = 1.5
CLOSE_ENOUGH = 0.1  # of the length: finer steps are smaller than the noise between two plans
STRIDE = 1.3
JUMP = 0.25  # of the rise over one stride: a score so far from the line is no scatter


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


def smoothed(score: Callable[[int], float], goal: float, guess: int, longest: int) -> int:
    """For a long plan, whose scores scatter by more than a move gains: where a line through them meets the goal.

    A build rolls the luck of each score again, so the length that is returned need not have passed itself.
    """
    scores, length = {guess: score(guess)}, guess
    step = STRIDE if scores[guess] < goal else 1 / STRIDE
    while (scores[length] < goal) == (step > 1):
        if length == (longest if step > 1 else 1):
            return length
        length = min(max(round(length * step), length + 1), longest) if step > 1 else int(length * step)
        scores[length] = score(length)
    ends = sorted(list(scores)[-2:])
    length = _crossing(scores, goal, *ends)
    scores[length] = score(length)
    if abs(scores[length] - goal) > JUMP * np.ptp([scores[end] for end in ends]):
        ends[scores[length] >= goal] = length
    return _crossing(scores, goal, *ends)


def _crossing(scores: Mapping[int, float], goal: float, failed: int, passed: int) -> int:
    near = {length: score for length, score in scores.items() if failed / STRIDE <= length <= passed * STRIDE}
    slope, level = np.polyfit(np.log(list(near)), list(near.values()), 1)
    return next((n for n in range(failed + 1, passed) if slope > 0 and level + slope * math.log(n) >= goal), passed)
