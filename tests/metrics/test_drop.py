"""The estimate against a truth that the test draws, and the tasks that are found."""

from collections import Counter

import numpy as np
import pytest

from qbisect.evaluate.intervals import draws
from qbisect.metrics.boxes import Boxes, around
from qbisect.metrics.detectors.protocol import sigmoid, softmax
from qbisect.metrics.drop.finding import find_reading
from qbisect.metrics.examples import Examples
from qbisect.metrics.parts import Part
from qbisect.metrics.precision import average_precisions, rankings
from qbisect.metrics.scoring import Scorer
from qbisect.metrics.signal import Auto
from qbisect.samples.labels import Objects
from qbisect.search.drops import bounded, bounded_with_skew

SIDE = 64


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("f")


def estimated(reference, outputs, told=None, **known):
    """The metric and its rows, for a model with one output. The arrays are stacks of samples."""
    metric = Auto(
        reading=find_reading(Examples([[each] for each in reference[:96]], **known), told), steers_by_drop=True
    )
    scorer = Scorer(metric, (Part("y", 0, None, ((0, 1),), float(np.square(reference[0]).sum())),))
    return metric, scorer.rows(np.array([scorer.row([a], [b]) for a, b in zip(reference, outputs, strict=True)]))


def drop(*arguments, **known):
    metric, rows = estimated(*arguments, **known)
    return metric.drop(rows)


def logits(samples, classes=20, lead=4.0):
    """Calibrated: a class is the true one as often as the softmax says."""
    truth = np.random.default_rng(1).integers(classes, size=samples)
    scale = np.sqrt(2 * lead)
    return (scale * normal(samples, 1, classes) + scale**2 * np.eye(classes, dtype="f")[truth][:, None]), truth


@pytest.mark.parametrize("noise", [0.3, 0.6, 1.5, 4])
@pytest.mark.parametrize("as_given", [np.asarray, softmax])
def test_a_classifiers_estimate_is_its_true_drop(noise, as_given):
    clean, truth = logits(200_000)
    noisy = clean + noise * normal(*clean.shape, seed=2)
    right, still = (np.mean(each.argmax(axis=2).ravel() == truth) for each in (clean, noisy))
    estimate = drop(as_given(clean[:300]), as_given(noisy[:300]), "classifier")
    assert 1 / 1.6 < estimate / (1 - still / right) < 1.6


def test_a_classifier_that_is_less_sure_than_it_is_right_loses_as_much():
    clean, _ = logits(1000, classes=100, lead=5.0)
    noisy = clean + 0.3 * normal(*clean.shape, seed=2)
    calibrated, smoothed = (drop(factor * clean, factor * noisy, "classifier") for factor in (1, 0.8))
    assert smoothed == pytest.approx(calibrated, rel=0.1)


def test_changed_answers_that_were_near_ties_cost_little_and_fifty_samples_tell_it():
    clean, _ = logits(2000, lead=2.5)
    noisy = clean + 0.25 * normal(*clean.shape, seed=2)
    assert np.mean(clean.argmax(axis=2) != noisy.argmax(axis=2)) > 0.05
    metric, rows = estimated(clean[:50], noisy[:50], "classifier")
    assert np.quantile(metric.drops(rows, draws(50)), 0.95) < min(0.01, 1.3 * metric.drop(rows))


def test_the_bounds_cover_the_luck_of_the_examples_that_show_the_near_ties():
    clean, _ = logits(3000)
    noisy = clean + 0.3 * normal(*clean.shape, seed=2)
    whole = np.median([drop(clean[start:][:300], noisy[start:][:300], "classifier") for start in range(0, 3000, 300)])
    misses = Counter()
    for start in range(0, 3000, 50):
        metric, rows = estimated(clean[start:][:50], noisy[start:][:50], "classifier")
        narrow = bounded(metric.drop(rows), metric.drops(rows, draws(50)), 50)
        wide = narrow.widened(metric.factor_error(rows))
        misses.update(narrow=not narrow.low < whole < narrow.high, wide=not wide.low < whole < wide.high)
    assert misses["wide"] <= 0.15 * 60 < misses["narrow"]


def test_the_upper_bound_holds_where_a_few_samples_have_much_of_the_loss():
    sets = np.random.default_rng(0).lognormal(-6, 1, (3000, 50))
    means = sets @ draws(50).T / 50
    highs = [bounded_with_skew(each.mean(), drawn, 50).high for each, drawn in zip(sets, means, strict=True)]
    assert np.mean(np.array(highs) > np.exp(-6 + 1 / 2)) > 0.9


def test_noise_counts_where_no_sample_is_near_a_tie_and_no_answer_changed():
    clean = 10 * np.eye(10, dtype="f")[np.arange(50) % 10][:, None] + normal(50, 1, 10) / 4
    noisy = clean + 2 * normal(*clean.shape, seed=3)
    assert (clean.argmax(axis=2) == noisy.argmax(axis=2)).all()
    assert drop(clean, noisy) > 0.01 > 0.001 > drop(clean, clean + (noisy - clean) / 10)


def test_a_sure_answer_that_is_clipped_and_still_sure_costs_nothing():
    clean = 40 * np.eye(10, dtype="f")[np.arange(50) % 10][:, None] + normal(50, 1, 10)
    assert drop(clean, clean.clip(max=10), "classifier") < 0.01


def test_scores_with_no_scale_of_their_own_are_not_all_ties():
    cosines = normal(100, 1, 30) / 50
    assert drop(cosines, cosines + normal(100, 1, 30, seed=1) / 100, "classifier") > 0.05


def test_a_common_class_does_not_hide_the_rare_ones():
    clean = np.tile(np.array([[[8, 0, 0, 0, 0]]], "f"), (400, 1, 1)) + normal(400, 1, 5) / 4
    clean[::50, 0, 3] += 16
    assert drop(clean, np.minimum(clean, 2) + np.eye(5, dtype="f")[0] * 6, "classifier") > 0.3


def test_ctc_tokens_may_move_by_a_frame_and_may_not_vanish():
    frames = np.zeros((20, 1, 60), int)
    frames[..., 5::10] = np.random.default_rng(0).integers(1, 12, (20, 1, 6))
    clean, moved, silent = (9 * np.eye(12, dtype="f")[each] for each in (frames, np.roll(frames, 1, 2), 0 * frames))
    clean, moved, silent = (each + normal(*clean.shape) / 4 for each in (clean, moved, silent))
    assert estimated(clean, clean)[0].task == "ctc"
    assert drop(clean, moved) < 0.01 < 0.7 < drop(clean, silent)


def scenes(count, edge_noise, score_noise):
    """YOLOv8's tables, clean and noisy, and the true boxes. Of an object's three anchors, the best fits best."""
    rng, tables, truths = np.random.default_rng(0), [], []
    places = np.array([(x, y) for x in (8, 24, 40, 56) for y in (8, 24, 40, 56)], float)
    for _ in range(count):
        chances, corners = rng.uniform(0, 1, 16) ** 2, around(places, np.full((16, 2), 10.0))
        real = rng.random(16) < chances
        truth = corners + 10 * rng.laplace(0, 0.05, (16, 4))
        truths.append(Objects(truth[real], np.zeros(real.sum(), int), np.zeros(real.sum(), bool)))
        boxes = corners.repeat(3, axis=0) + 10 * rng.laplace(0, np.tile([0.001, 0.03, 0.05], 16)[:, None], (48, 4))
        scores = chances.repeat(3) * np.tile([1, 0.7, 0.4], 16)
        logit = np.log(scores / (1 - scores)) + score_noise * rng.normal(size=48)
        pair = (boxes, scores), (boxes + 10 * edge_noise * rng.normal(size=(48, 4)), sigmoid(logit))
        tables.append([np.column_stack([b, s]).T[None] for b, s in pair])
    return *np.array(tables, "f").swapaxes(0, 1), truths


@pytest.mark.parametrize(("edge_noise", "score_noise"), [(0.02, 0), (0.04, 0), (0, 0.6), (0.03, 0.4)])
def test_a_detectors_estimate_is_its_true_drop(edge_noise, score_noise):
    clean, noisy, truths = scenes(500, edge_noise, score_noise)

    def true_map(tables):
        found = [Boxes(t[0, :4].T, t[0, 4], np.zeros(48, int)).best_first(0.01).suppressed(0.5, 100) for t in tables]
        return average_precisions(rankings(found, truths), np.ones((1, len(truths)))).mean()

    estimate = drop(clean[:24], noisy[:24], size=(SIDE, SIDE))
    assert 1 / 2 < estimate / (1 - true_map(noisy) / true_map(clean)) < 2


def test_crowded_embeddings_are_judged_by_what_tells_them_apart():
    spread, noise = normal(2, 40, 1, 64)
    assert drop(spread, spread + noise / 20, "embedding") == pytest.approx(1 / 400, rel=0.2)
    assert drop(30 + spread, 30 + spread + noise / 2, "embedding") == pytest.approx(1 / 4, rel=0.2)


@pytest.mark.parametrize("told", [None, "classifier", "embedding"])
def test_the_drop_falls_steadily_and_small_losses_add_up(told):
    clean, one, other = 3 * normal(3, 60, 1, 40)
    drops = [drop(clean, clean + size * one, told) for size in (3, 1, 0.3, 0.1, 0.01, 0.001, 0)]
    assert drops[0] <= 1 and (np.diff(drops) < 0).all() and drops[-1] > 0
    losses = [
        m.loss(rows).mean() for m, rows in (estimated(clean, clean + e / 50, told) for e in (one, other, one + other))
    ]
    assert losses[2] == pytest.approx(losses[0] + losses[1], rel=0.1)


def test_with_no_task_one_percent_is_30_db():
    clean, noise = normal(2, 40, 1, 8, 100)
    assert drop(clean, clean + noise / 10**1.5) == pytest.approx(0.01, rel=0.05)


def test_one_ruined_sample_in_many_is_not_outvoted():
    clean = normal(400, 1, 8, 10)
    for ruin, words in ((np.nan, "NaN"), (-2, "y")):
        outputs = clean.copy()
        outputs[7] *= ruin
        metric, rows = estimated(clean, outputs)
        assert metric.drop(rows) > 0.1 and words in metric.limiting(rows)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


IMAGE = {"size": (SIDE, SIDE)}
PIXELS = 8 * np.moveaxis(np.eye(6, dtype="f")[normal(8, 1, 16, 16, 6).argmax(axis=4)], 4, 2) + normal(8, 1, 6, 16, 16)


@pytest.mark.parametrize(
    ("task", "outputs", "known"),
    [
        ("classifier", logits(64, lead=8)[0], {}),
        ("classifier", softmax(normal(64, 1, 3)), {}),
        ("classifier", normal(64, 1, 2), {"names": ["logits"]}),
        ("decoder", 4 * normal(8, 1, 6, 1200), {"takes_tokens": True}),
        ("segmenter", PIXELS, IMAGE),
        ("segmenter", sigmoid(PIXELS[:, :, :1] * 3 - 12), IMAGE | {"ops": [{"Sigmoid"}]}),
        ("detector", scenes(8, 0, 0)[0], IMAGE),
        ("embedding", unit(normal(64, 1, 128)), {}),
        ("embedding", normal(8, 1, 9, 64), {"takes_tokens": True, "names": ["last_hidden_state"]}),
        ("signal", 10 * normal(64, 1, 512), {}),
        ("signal", np.maximum(normal(64, 1, 512), 0) ** 3, {}),
        ("signal", normal(64, 1, 7) * np.array([60, 20, 5, 1, 1, 1, 1], "f"), {}),
        ("signal", sigmoid(3 * normal(64, 1, 20)), {"ops": [{"Sigmoid"}]}),
        ("signal", sigmoid(normal(8, 1, 100, 8)), IMAGE | {"ops": [{"Sigmoid"}]}),
        ("signal", sigmoid(normal(8, 1, 1, SIDE, SIDE)), IMAGE | {"ops": [{"Sigmoid"}]}),
        ("signal", 255 * sigmoid(normal(8, 1, 3, SIDE, SIDE)), IMAGE),
        ("signal", 3 * normal(8, 1, 32, 16, 16), IMAGE),
    ],
)
def test_the_task_is_found_only_where_the_outputs_show_it(task, outputs, known):
    assert find_reading(Examples([[each] for each in outputs], **known)).task == task


def test_a_segmenters_small_class_counts_as_much_as_a_large_one():
    classes = np.ones((8, 1, SIDE, SIDE), int)
    classes[..., :24, :], classes[..., -4:, -4:] = 2, 3
    clean = np.moveaxis(softmax(9 * np.eye(4, dtype="f")[classes]), 4, 2)
    lost = np.moveaxis(softmax(9 * np.eye(4, dtype="f")[np.where(classes == 3, 1, classes)]), 4, 2)
    assert drop(clean, lost, **IMAGE) > 0.1


def sure_masks():
    """Calibrated, with soft edges and a background that is as sure as float32 allows."""
    smooth = normal(16, 1, 1, 8, 8).repeat(16, axis=3).repeat(16, axis=4)
    return 40 * (smooth - 1) + normal(*smooth.shape, seed=1), {"size": (128, 128), "ops": [{"Sigmoid"}]}


@pytest.mark.parametrize("noise", [0.5, 2])
def test_a_masks_estimate_is_its_true_drop_whether_or_not_its_sure_logits_are_clipped(noise):
    clean, known = sure_masks()
    chances, noisy = sigmoid(clean), clean + noise * normal(*clean.shape, seed=2)
    before, after = ((chances * on).sum() / (chances + on - chances * on).sum() for on in (clean > 0, noisy > 0))
    for limit in (np.inf, 4):
        assert 1 / 1.6 < drop(chances, sigmoid(noisy.clip(-limit, limit)), **known) / (1 - after / before) < 1.6


def test_a_decoder_is_judged_by_its_tokens_and_not_by_its_inner_outputs():
    names = ["logits", "present.0.key", "cross_attentions.0", "value"]
    outputs = [[4 * normal(1, 6, 50, seed=seed), *normal(3, 1, 2, 6, 8, seed=seed)] for seed in range(8)]
    reading = find_reading(Examples(outputs, names=names, takes_tokens=True))
    assert (reading.task, reading.unread) == ("decoder", {1, 2})


def test_near_copies_are_drawn_together():
    counts = draws(6, scenes=[7, 7, 7, 2, 2, 9])
    assert (counts[:, 0] == counts[:, 2]).all() and (counts[:, [0, 3, 5]].sum(axis=1) == 3).all()
