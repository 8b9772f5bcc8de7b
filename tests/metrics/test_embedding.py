import numpy as np
import pytest

from qbisect.metrics.drop.vectors import unit
from qbisect.metrics.embedding import NEIGHBOURS, Embedding
from qbisect.metrics.parts import Part
from qbisect.metrics.scoring import Scorer


def scores(reference, outputs):
    """The metric, and the plain mean cosine."""
    scorer = Scorer(Embedding(), (Part("out", 0, None, ((0, 1),), 1.0),))
    rows = scorer.rows(np.array([scorer.row([one], [other]) for one, other in zip(reference, outputs, strict=True)]))
    norms = np.linalg.norm(reference, axis=-1) * np.linalg.norm(outputs, axis=-1)
    return scorer.metric.score(rows), np.mean((reference * outputs).sum(axis=-1) / norms)


@pytest.mark.parametrize("width", [64, 3000])
def test_it_is_the_cosine_while_the_neighbours_stay(width):
    reference, noise = np.random.default_rng(0).normal(size=(2, 32, 1, width))
    score, cosine = scores(reference, reference + noise / 20)
    assert score == pytest.approx(cosine) and score > Embedding.healthy


def test_it_is_low_when_crowded_embeddings_lose_their_neighbours():
    reference, unrelated = 30 + np.random.default_rng(0).normal(size=(2, 32, 1, 64))
    score, cosine = scores(reference, unrelated)
    assert cosine > 0.998 and score < 0.3


def test_a_small_item_of_a_batch_counts_as_much_as_a_large_one():
    reference = np.random.default_rng(0).normal(size=(32, 4, 64)) * np.array([1, 1, 1, 1e-3])[:, None]
    score, cosine = scores(reference, reference * np.array([1, 1, 1, -1])[:, None])
    assert score == pytest.approx(cosine) == 0.5


def test_neighbours_are_sought_among_a_bounded_number_of_samples():
    """The last sample loses its twin, the first. That lies in another block, so it was never its neighbour."""
    expected = unit(np.random.default_rng(0).normal(size=(3 * NEIGHBOURS, 64)))
    expected[-1] = expected[0]
    got = np.vstack([-expected[:1], expected[1:]])
    kept = Embedding().collate(np.column_stack([np.ones(len(got)), expected, got]))[:, 1]
    assert not kept[0] and kept[NEIGHBOURS:].all()
