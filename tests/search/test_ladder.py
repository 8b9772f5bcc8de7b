import numpy as np
import pytest

from qbisect.metrics.scoring import Rows
from qbisect.metrics.signal import Sqnr
from qbisect.search.ladder import clear_flattery


def rows(*noises):
    noise = np.array(noises, float)[:, None]
    return Rows(noise, np.ones_like(noise), np.zeros_like(noise), noise[:, :0], np.ones(1))


def flattery(*unseen_noises):
    """Of a fit that gains 10 dB on the search's samples."""
    return clear_flattery(Sqnr(), (rows(1, 1), rows(0.1, 0.1)), (rows(1, 1, 1, 1), rows(*unseen_noises)))


def test_a_fit_is_flattered_by_what_all_unseen_samples_lose():
    assert flattery(0.2, 0.2, 0.2, 0.2) == pytest.approx(3.01, abs=0.01)


def test_the_same_loss_from_one_unseen_sample_is_mostly_chance():
    assert flattery(0.1, 0.1, 0.1, 0.5) < 1.5
