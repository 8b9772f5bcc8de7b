from types import SimpleNamespace

import numpy as np
import pytest

from qbisect.metrics.parts import Part
from qbisect.metrics.scoring import Scorer
from qbisect.metrics.signal import Sqnr
from qbisect.search.objective import ScoreGoal
from qbisect.search.standings import overfitting


def rows(*noises):
    table = np.array([[0, np.nan, noise, 1, 0] for noise in noises])
    return Scorer(Sqnr(), (Part("y", 0, None, ((0, 1),), 1.0),)).rows(table)


def measured(*unseen_noises):
    """Of a fit that gains 10 dB on the search's samples."""
    return overfitting(
        ScoreGoal(None, SimpleNamespace(metric=Sqnr())),
        (rows(1, 1), rows(0.1, 0.1)),
        (rows(1, 1, 1, 1), rows(*unseen_noises)),
    )


def test_a_fit_overfits_by_what_all_unseen_samples_lose():
    assert measured(0.2, 0.2, 0.2, 0.2) == pytest.approx(3.01, abs=0.01)


def test_the_same_loss_from_one_unseen_sample_counts_less():
    assert measured(0.1, 0.1, 0.1, 0.5) < 2.3
