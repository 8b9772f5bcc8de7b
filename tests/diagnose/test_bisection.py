"""Finding the worst item where each probe is costly."""

import pytest

from qbisect.diagnose.bisection import Bisection


def worst_of(errors, find=Bisection.worst):
    probed = []

    def probe(windows, effort):
        probed.extend(windows)
        return [sum(errors[at] for at in window) for window in windows]

    return find(Bisection(len(errors), probe)).items, len(probed)


def test_the_worst_item_is_found_outside_the_worst_window():
    errors = dict.fromkeys(range(1000), 0.0) | {10: 2.0, 200: 2.0, 777: 3.0}
    assert worst_of(errors)[0] == range(777, 778)


def test_a_spread_error_does_not_have_every_window_split():
    items, probes = worst_of([1.0] * 1000)
    assert len(items) == 1 and probes < 50


@pytest.mark.parametrize(("at", "probes"), [(0, 4), (21, 7), (63, 13)])
def test_a_chase_probes_no_piece_that_cannot_be_the_worst(at, probes):
    errors = [0.01] * 64
    errors[at] = 1.0
    assert worst_of(errors, Bisection.chase) == (range(at, at + 1), probes)


def test_a_chase_goes_past_a_smaller_fault():
    errors = dict.fromkeys(range(64), 0.0) | {0: 2.0, 40: 3.0}
    assert worst_of(errors, Bisection.chase)[0] == range(40, 41)
