import numpy as np
import pytest

from jobs import run_inline
from models import Net, chain, make_twins
from qbisect import InputError
from qbisect.metrics import metric_named
from qbisect.metrics.examples import Examples
from qbisect.metrics.labels import Agreement
from qbisect.metrics.parts import find_parts
from qbisect.metrics.scoring import Rows, Scorer

RANDOM = np.random.default_rng(0)


def scored(name, reference, output, **known):
    """The score of one sample with one output."""
    reference, output = np.asarray(reference, "f"), np.asarray(output, "f")
    survey = {"0 power": np.square(reference).sum()}
    for axis in (1, -1):
        rows = np.moveaxis(reference, axis, 0).reshape(reference.shape[axis], -1)
        survey[f"0 {axis}"] = np.stack([rows.min(1), rows.max(1), np.square(rows).sum(1)])
    metric = metric_named(name)
    if isinstance(metric, Agreement):
        metric, _ = metric.fitted(Examples([[reference]], **known))
    scorer = Scorer(metric, find_parts(["out"], [survey], set()))
    return scorer.metric.score(scorer.rows(scorer.row([reference], [output])[None]))


@pytest.mark.parametrize("axis", [1, 2])
def test_auto_sees_a_ruined_small_part_that_sqnr_and_cosine_miss(axis):
    reference = RANDOM.uniform(size=(1, 200, 6)) * [600, 600, 300, 300, 1, 1]
    pair = [np.moveaxis(array, 2, axis) for array in (reference, reference * [1, 1, 1, 1, 0, 0])]
    assert scored("sqnr", *pair) > 50 and scored("cosine", *pair) > 0.9999
    assert scored("auto", *pair) == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize(
    "idle", [lambda x: 0 * x, lambda x: 1e-7 * (x - 0.5), lambda x: 1e-4 * x, lambda x: 1e-3 + 1e-8 * x]
)
def test_empty_and_constant_channels_do_not_dominate_auto(idle):
    reference = RANDOM.uniform(size=(1, 200, 6)) * [50, 50, 1, 1, 1, 1]
    reference[..., 5] = idle(reference[..., 5])
    assert scored("auto", reference, reference + RANDOM.normal(size=reference.shape) / 1000) > 45


def test_a_large_constant_channel_does_not_hide_the_others():
    reference = RANDOM.normal(size=(1, 200, 4)) + np.array([1e5, 0, 0, 0])
    assert scored("auto", reference, reference * [1, 0.9, 0.9, 0.9]) == pytest.approx(20, abs=0.1)


def test_an_output_that_is_not_finite_has_lost_its_signal():
    assert scored("sqnr", np.ones((1, 4)), [[1, 1, np.nan, 1]]) == 0


def test_top1_counts_each_step_of_a_sequence():
    assert scored("top1", np.eye(5)[None, :4], np.eye(5)[None, [0, 1, 2, 4]]) == 0.75


@pytest.mark.parametrize(("off", "on"), [(0.1, 0.9), (-4, 0.3)])
def test_mask_is_the_iou_of_probabilities_or_of_logits(off, on):
    masks = [np.where(np.array(pixels).reshape(1, 1, 2, 2), on, off) for pixels in ([1, 1, 0, 0], [0, 1, 1, 0])]
    assert scored("mask", *masks) == pytest.approx(1 / 3)


def test_mask_of_several_classes_leaves_the_background_out():
    masks = [np.eye(3)[pixels].T.reshape(1, 3, 2, 2) for pixels in ([0, 0, 1, 2], [0, 0, 1, 1])]
    assert scored("mask", *masks) == 0.5


@pytest.mark.parametrize("name", ["mask", "top1"])
@pytest.mark.parametrize(("height", "width", "classes"), [(4, 4, 3), (4, 8, 3), (4, 8, 21), (4, 8, 4), (4, 8, 8)])
def test_nhwc_scores_as_nchw_does(name, height, width, classes):
    pair = RANDOM.normal(size=(1, classes, height, width)) + RANDOM.normal(size=(2, 1, classes, height, width)) / 2
    wanted, got = pair.argmax(axis=2)
    counted = (wanted > 0) | (got > 0) | (name == "top1")
    for outputs in (pair, np.moveaxis(pair, 2, 4)):
        assert scored(name, *outputs, size=(8 * width, 8 * height)) == pytest.approx(np.mean((wanted == got)[counted]))


def test_the_option_settles_the_axes_of_a_cube_and_a_note_says_them_otherwise():
    outputs = [[np.zeros((1, 4, 4, 4))]]
    metric, (note,) = metric_named("mask").fitted(Examples(outputs))
    assert metric.axis == 1 and "read as nchw" in note
    assert metric_named("mask").fitted(Examples(outputs, layout="nhwc"))[0].axis == 3


@pytest.mark.parametrize("layout", ["v5", "v8"])
def test_detections_are_matched_by_class_and_overlap_after_nms(layout):
    def output(*boxes):
        anchors = np.zeros((1, 20, 6))
        anchors[0, : len(boxes)] = boxes
        return anchors.transpose(0, 2, 1) if layout == "v8" else np.insert(anchors, 4, 1, axis=2)

    cat, dog, echo = [50, 50, 20, 20, 0.9, 0], [150, 50, 20, 20, 0, 0.8], [52, 50, 20, 20, 0.6, 0]
    reference = output(cat, dog)
    assert scored("detections", reference, output(dog, echo, cat)) == 1
    assert scored("detections", reference, output(cat)) == pytest.approx(2 / 3)
    assert scored("detections", reference, output(cat, [150, 50, 20, 20, 0.8, 0])) == 0.5
    assert scored("detections", reference, output(cat, [165, 50, 20, 20, 0, 0.8])) == 0.5


def test_map_takes_the_float_models_confident_boxes_as_the_truth():
    reference = np.zeros((1, 6, 20))
    reference[0, :, :2] = np.transpose([[50, 50, 20, 20, 0.9, 0], [150, 50, 20, 20, 0, 0.8]])
    moved, faint = reference.copy(), reference * np.array([1, 1, 1, 1, 0.1, 0.1])[:, None]
    moved[0, 0, 0] += 3  # an IoU of 0.74, which passes 5 of the 10 levels
    assert scored("map", reference, faint) == pytest.approx(1) and scored("map", reference, moved) == pytest.approx(
        0.75
    )


def test_the_users_own_metric_sets_the_goal_and_an_edit_to_it_counts(tmp_path, monkeypatch):
    quants = make_twins(tmp_path, chain(6))
    quants.rescale("layer_2_out", 40)
    monkeypatch.chdir(tmp_path)
    source = "def near(reference, outputs):\n    return (abs(reference[0] - outputs[0]) < %s).mean()\n"
    (tmp_path / "mine.py").write_text(source % 0.05)
    result = run_inline(**quants.options(metric="mine:near", goal=0.95))
    assert (result["verdict"], [override["node"] for override in result["overrides"]]) == ("fixed", ["layer_2"])
    (tmp_path / "mine.py").write_text(source % 5)
    assert run_inline(**quants.options(metric="mine:near", goal=0.95))["verdict"] == "healthy"
    with pytest.raises(InputError, match=r"has no function far"):
        run_inline(**quants.options(metric="mine:far"))


def test_a_task_metric_with_nothing_to_find_is_refused(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    quants = make_twins(tmp_path, net.model(net("Sigmoid", net("Sub", net.conv("x", channels=(8, 1)), 9.0))))
    with pytest.raises(InputError, match="finds nothing in these samples"):
        run_inline(**quants.options(metric="mask"))


@pytest.mark.parametrize("samples", [12, 24, 48])
def test_a_score_exactly_at_a_goal_meets_it(samples):
    tally, none = np.zeros((samples, 2)), np.zeros((samples, 1))
    tally[0] = 49, 50
    assert metric_named("top1").score(Rows((), np.ones(1), none, none, none, tally, none, none[:, 0] > 0, none)) == 0.98
