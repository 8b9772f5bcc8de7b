"""The stage and the time left, on a clock that the work moves."""

from itertools import pairwise

import pytest

from qbisect.job.progress import BUILDS, INFERENCES, Progress

GROUPS, SAMPLES = 100, 20
START = [("Measuring", 80), ("Diagnosing", 220)]
ROUND, FITTING_ROUND, END = ("Planning", 560), ("Planning", 560 + 240 + 8 * 50), ("Reporting", 60)


def statuses(stages, rounds=(0,), building=0):
    """The time, and what is shown, after each piece of work. An inference takes a second."""
    shown, after, now = [], [], 0
    job = Progress(shown.append, clock=lambda: now)
    job.schedule(GROUPS, SAMPLES, building)
    job.expect_rounds(rounds)
    for name, count, *build in stages:
        job.enter(name)
        kind, effort, seconds = (BUILDS, *build) if build else (INFERENCES, 1, 1)
        for _ in range(count):
            job.expect(effort, kind)
            now += seconds
            job.advance(effort, kind)
            after.append((now, shown[-1]))
    return after


def test_the_time_left_and_the_share_are_right_for_a_job_that_keeps_its_schedule():
    shown = statuses([*START, ROUND, FITTING_ROUND, END], rounds=(0, 50))
    assert shown[0][1].seconds_left is None and shown[1000][1].round == 2
    for now, status in (shown[100], shown[400], shown[1000]):
        assert status.seconds_left == pytest.approx(len(shown) - now, rel=0.05)
        assert status.share == pytest.approx(now / len(shown), abs=0.03)


def test_builds_count_by_the_seconds_that_they_take():
    shown = statuses([*START, ROUND, ("Building", 5, 10, 3000), END], building=100)
    now, status = shown[-64]
    assert status.seconds_left == pytest.approx(shown[-1][0] - now, rel=0.05)


def test_a_stage_that_runs_long_does_not_claim_to_be_nearly_done_and_the_share_never_goes_back():
    shown = [status for _, status in statuses([*START, ROUND, ("Building", 1000), ROUND])]
    assert shown[1859].seconds_left > 400 and shown[1859].share < 0.8
    assert all(earlier.share <= later.share for earlier, later in pairwise(shown[80:]))
