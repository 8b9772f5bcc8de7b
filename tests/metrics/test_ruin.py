import numpy as np
import pytest

from qbisect.evaluate.intervals import resampled
from qbisect.job.functions import UserFunction
from qbisect.metrics import metric_named
from qbisect.metrics.custom import Custom
from qbisect.metrics.examples import Examples
from qbisect.metrics.parts import Part
from qbisect.metrics.scoring import Scorer

PARTS = (Part("large", 0, None, ((0, 1),), 1.0), Part("small", 1, None, ((0, 1),), 1e-6))
REFERENCE = [np.array([[1, 0.5]], "f"), np.array([[1e-3, 0]], "f")]


def one_bad_sample(metric, value):
    scorer = Scorer(metric, PARTS)
    bad = [REFERENCE[0], np.array([[value, 0]], "f")]
    return scorer.rows(np.array([scorer.row(REFERENCE, bad), *[scorer.row(REFERENCE, REFERENCE)] * 1999]))


@pytest.mark.parametrize("name", ["auto", "sqnr", "cosine", "top1"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_one_value_that_is_not_finite_among_many_samples_ruins_the_score(name, value):
    metric = metric_named(name)
    if name == "top1":
        metric, _ = metric.fitted(Examples([REFERENCE]))
    rows = one_bad_sample(metric, value)
    assert metric.score(rows) <= 0 and rows.parts_db.min() <= 0
    assert np.median(resampled(metric, [rows])) <= 0


def test_the_users_own_metric_scores_the_ruined_samples_alone():
    metric = Custom(UserFunction("--metric", lambda reference, outputs: -abs(reference[1] - outputs[1]).max()))
    assert metric.score(one_bad_sample(metric, np.nan)) == pytest.approx(-1e-3)


def test_a_value_whose_square_overflows_gives_a_low_and_finite_score():
    metric = metric_named("auto")
    rows = one_bad_sample(metric, 3e38)
    assert metric.score(rows) == -150 and np.isfinite(resampled(metric, [rows])).all()
