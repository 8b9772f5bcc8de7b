import numpy as np
import pytest

from qbisect.backends.cpu.stopwatch import Stopwatch
from qbisect.evaluate.timing import Timing

SAVINGS = np.array([7, 6, 4, 2]) / 8


def slowest(ratios, limit):
    """The search takes a plan whose own time is within its line."""
    watch = Stopwatch(SAVINGS, limit, lambda index, _: Timing(1.0, (ratios[index],)))
    return max((index for index in range(len(SAVINGS)) if watch.ratio(index) <= watch.line(index)), default=None)


def test_a_plan_whose_time_is_the_limit_is_left_in_every_run():
    ratios = 1 - 0.6 * SAVINGS
    runs = ratios + np.random.default_rng(0).normal(0, 0.012, (100, 4))
    assert 30 < sum(runs[:, 3] <= ratios[3]) < 70
    assert {slowest(run, ratios[3]) for run in runs} == {2}


@pytest.mark.parametrize(
    ("ratios", "expected"),
    [
        pytest.param([0.5, 0.6, 0.86, 0.9], 1, id="slower than expected, and over the limit"),
        pytest.param([0.5, 0.6, 0.84, 0.9], 2, id="slower than expected, but within it"),
        pytest.param([0.75, 0.76, 0.78, 0.9], 2, id="far faster than expected"),
        pytest.param([0.845, 0.87, 0.9, 0.95], 0, id="the fastest needs no room to spare"),
        pytest.param([0.855, 0.87, 0.9, 0.95], None, id="none"),
    ],
)
def test_a_plans_own_time_has_the_last_word(ratios, expected):
    assert slowest(ratios, 0.85) == expected
