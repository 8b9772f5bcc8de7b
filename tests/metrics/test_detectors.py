"""One scene, written in each layout as its makers define it, must come back as the same boxes."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from jobs import run_inline
from models import Net, make_twins
from qbisect import InputError
from qbisect.metrics import metric_named
from qbisect.metrics.detectors import find_detector
from qbisect.metrics.drop.finding import find_reading
from qbisect.metrics.examples import Examples
from qbisect.metrics.parts import Part
from qbisect.metrics.scoring import Rows, Scorer
from qbisect.metrics.signal import Auto
from qbisect.model.pair import showing
from qbisect_workers.runtimes.sessions import OrtSession
from scores import held_out

SIZE, STRIDES, CLASSES = (160, 96), (8, 16, 32), 7
CORNERS = np.array([[20.0, 10, 70, 60], [90, 30, 150, 80]])
SCORES, KINDS = np.array([0.9, 0.6]), np.array([5, 0])
CENTRED = np.hstack([(CORNERS[:, :2] + CORNERS[:, 2:]) / 2, CORNERS[:, 2:] - CORNERS[:, :2]])
GRID = np.array([(x, y, s) for s in STRIDES for y in range(SIZE[1] // s) for x in range(SIZE[0] // s)])
OWNERS = [GRID.tolist().index([x // 16, y // 16, 16]) for x, y in CENTRED[:, :2]]


def noise(*shape):
    return np.random.default_rng(0).uniform(size=shape)


def logit(p):
    return np.log(p / (1 - p))


def centred():
    boxes = np.hstack([(GRID[:, :2] + noise(len(GRID), 2)) * GRID[:, 2:], GRID[:, [2, 2]] * 1.5])
    boxes[OWNERS] = CENTRED
    return boxes


def cornered():
    centres, sizes = np.hsplit(centred(), 2)
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def class_scores(classes=CLASSES):
    scores = 1e-6 + 1e-4 * noise(len(GRID), classes)
    scores[OWNERS, KINDS] = SCORES
    return scores


def with_objectness():
    scores = np.hstack([np.full((len(GRID), 1), 1e-4), 0.01 + 0.3 * noise(len(GRID), CLASSES)])
    scores[OWNERS, 0], scores[OWNERS, KINDS + 1] = SCORES / 0.95, 0.95
    return scores


def yolox():
    boxes = centred() / GRID[:, 2:]
    offsets = boxes[:, :2] - GRID[:, :2]
    offsets[:100] -= 0.5
    return [np.hstack([offsets, np.log(boxes[:, 2:]), with_objectness()])]


def queries(table):
    return table[[*OWNERS, *range(0, 240, 5)]]


def shares():
    return queries(centred()) / np.tile(SIZE, 2)


def detr():
    scores = queries(class_scores())
    return [np.log(np.column_stack([scores, 1 - scores.sum(axis=1)])) + 5, shares()]


def picks(boxes):
    scores = queries(class_scores())
    order = np.argsort(-scores.max(axis=1))
    return np.column_stack([boxes, scores.max(axis=1), scores.argmax(axis=1)])[order]


def by_stride(table):
    return [table[GRID[:, 2] == s].reshape(SIZE[1] // s, SIZE[0] // s, -1) for s in STRIDES]


def reaches():
    return np.abs(cornered() / GRID[:, 2:] - np.tile(GRID[:, :2] + 0.5, 2))


def dfl():
    return np.log(np.maximum(1 - np.abs(reaches()[..., None] - np.arange(16)), 1e-6)).reshape(-1, 64) + 12


def heads(*tables):
    return [head for level in zip(*map(by_stride, tables), strict=True) for head in level]


def nchw(outputs):
    return [output.transpose(2, 0, 1) for output in outputs]


def yolov5_heads():
    table = np.zeros((len(GRID), 3, 5 + CLASSES))
    table[..., 4:] = logit(with_objectness()[:1])
    table[OWNERS, 1, :2] = logit((CENTRED[:, :2] / 16 - GRID[OWNERS, :2] + 0.5) / 2)
    table[OWNERS, 1, 2:4] = logit(np.sqrt(CENTRED[:, 2:] / [62, 45]) / 2)
    table[OWNERS, 1, 4:] = logit(with_objectness()[OWNERS])
    return by_stride(table)


def fastestdet():
    table = np.zeros((len(GRID), 5 + CLASSES))
    table[:, 5:] = np.eye(CLASSES)[1]
    table[OWNERS, 0], table[OWNERS, 5:] = SCORES ** (1 / 0.6), np.eye(CLASSES)[KINDS]
    table[OWNERS, 1:3] = np.arctanh(CENTRED[:, :2] / 16 - GRID[OWNERS, :2])
    table[OWNERS, 3:5] = logit(CENTRED[:, 2:] / SIZE)
    return nchw(by_stride(table)[1:2])


V5, V8 = np.hstack([centred(), with_objectness()]), np.hstack([centred(), class_scores()])
WEIGHTS, PROTOTYPES, KEYPOINTS = 2 * noise(len(GRID), 32) - 1, noise(32, 24, 40), 90 * noise(len(GRID), 51)
LOGITS, PICKED = logit(class_scores()), picks(queries(cornered()))
EXTRAS = np.concatenate([WEIGHTS, KEYPOINTS, noise(len(GRID), 1)], axis=None).astype("f")
EXPORTS = {
    "YOLOv5": ("yolov5", 0, [V5]),
    "YOLOv5, transposed": ("yolov5", 0, [V5.T]),
    "YOLOv5 segmentation": ("yolov5", 32, [np.hstack([V5, WEIGHTS]), PROTOTYPES]),
    "YOLOv6, whose objectness is 1": ("yolov5", 0, [np.insert(V8, 4, 1, axis=1)]),
    "YOLOv8": ("yolov8", 0, [V8.T]),
    "YOLOv8, transposed": ("yolov8", 0, [V8]),
    "YOLOv8 in shares of the input": ("yolov8", 0, [(V8 / [*SIZE, *SIZE, *[1] * CLASSES]).T]),
    "YOLOv8 segmentation": ("yolov8", 32, [PROTOTYPES, np.hstack([V8, WEIGHTS]).T]),
    "YOLOv8 pose": ("yolov8", 51, [np.hstack([V8, KEYPOINTS]).T]),
    "corners and scores apart": ("yolov8", 0, [class_scores().T, cornered()]),
    "YOLOX": ("yolox", 0, yolox()),
    "RT-DETR in one output": ("rtdetr", 0, [np.hstack([shares(), queries(class_scores())])]),
    "RT-DETR with logits": ("rtdetr", 0, [queries(LOGITS), shares()]),
    "RT-DETR with its picks": ("end2end", 0, [picks(shares())]),
    "DETR": ("detr", 0, detr()),
    "YOLOv10": ("end2end", 0, [PICKED]),
    "NMS with padding": ("end2end", 0, [PICKED * (PICKED[:, 4:5] > 0.25)]),
    "end-to-end segmentation": ("end2end", 32, [np.hstack([PICKED, queries(WEIGHTS)]), PROTOTYPES]),
    "classes, boxes and scores": ("end2end", 0, [PICKED[:, 5], PICKED[:, :4], PICKED[:, 4]]),
    "YOLOv8's raw heads": ("yolov8-raw", 0, heads(LOGITS, dfl())),
    "the same, in another order": ("yolov8-raw", 0, heads(dfl())[::-1] + heads(LOGITS)),
    "the same, with 64 classes": ("yolov8-raw", 0, heads(dfl(), logit(class_scores(64)))),
    "the same, with masks": ("yolov8-raw", 32, [*heads(WEIGHTS, LOGITS, dfl()), PROTOTYPES.transpose(1, 2, 0)]),
    "the same, without DFL": ("yolov8-raw", 0, heads(LOGITS, reaches())),
    "NCHW heads after a sigmoid": ("yolov8-raw", 1, nchw(heads(dfl(), class_scores(), noise(len(GRID), 1)))),
    "one NCHW head a stride": ("yolov8-raw", 0, nchw(heads(np.hstack([dfl(), LOGITS])))),
    "YOLOv5's raw heads": ("yolov5-raw", 0, yolov5_heads()),
    "the same, in NCHW": ("yolov5-raw", 0, nchw(yolov5_heads())),
    "FastestDet": ("fastestdet", 0, fastestdet()),
}


def batched(outputs):
    return [output[None].astype("f") for output in outputs]


def fitted(outputs, layout=None):
    return metric_named("detections").fitted(Examples([batched(outputs)], SIZE, layout))


@pytest.mark.parametrize("export", EXPORTS)
def test_each_layout_is_found_named_and_decoded(export):
    layout, extra, outputs = EXPORTS[export]
    metric, (note,) = fitted(outputs)
    assert (metric.detector.name, metric.detector.extra, metric.detector.assumed) == (layout, extra, False)
    assert f"read as {layout}." in note and fitted(outputs, layout)[0] == metric
    boxes = metric.detector.detect(batched(outputs))
    assert boxes.corners == pytest.approx(CORNERS, abs=0.02)
    assert boxes.scores == pytest.approx(SCORES, abs=1e-4) and list(boxes.classes) == list(KINDS)
    assert list(metric.tally(batched(outputs), batched(outputs))) == [4, 4, 0, 2]
    assert metric.tally(batched(outputs), [0 * output for output in batched(outputs)])[0] == 0


@pytest.mark.parametrize("export", EXPORTS)
def test_each_layout_is_a_detector_whose_drop_shows_a_loss_in_any_output(export):
    reference = batched(EXPORTS[export][2])
    metric = Auto(reading=find_reading(Examples([reference], SIZE)))
    parts = tuple(Part(str(at), at, None, ((0, 1),), np.square(each).sum()) for at, each in enumerate(reference))
    scorer = Scorer(metric, parts)

    def drop(outputs):
        return metric.drop(scorer.rows(scorer.row(reference, outputs)[None]))

    assert metric.task == "detector" and drop([each * np.float32(1.0001) for each in reference]) < 0.001
    assert drop([np.roll(each, 1) for each in reference]) > 0.5
    if EXPORTS[export][1]:
        without_extras = [np.where(np.isin(each, EXTRAS), 0, each) for each in reference]
        assert drop(without_extras) > 0.1


def test_an_open_layout_is_said_to_be_assumed_and_the_option_settles_it():
    outputs = [np.hstack([centred(), noise(len(GRID), 4)])]
    metric, (note,) = fitted(outputs)
    assert metric.detector.name == "yolov5" and "assumed" in note
    metric, (note,) = fitted(outputs, "yolov8")
    assert (metric.detector.name, metric.detector.classes) == ("yolov8", 4) and "assumed" not in note


def test_a_layout_that_does_not_fit_is_refused_with_the_one_that_does():
    with pytest.raises(InputError, match=r"--output-layout yolov5 does not fit.*They fit yolox"):
        fitted(yolox(), "yolov5")


@pytest.mark.parametrize(
    "outputs",
    [
        [noise(1000)],
        [noise(32, 384) - 0.5],  # a text encoder
        [np.eye(600)[:40] + 1e-6],  # a text reader
        [noise(21, 12, 20) - 0.5],  # a mask
        heads(WEIGHTS, noise(len(GRID), 64) - 0.5),  # a backbone
    ],
)
def test_other_models_are_no_detectors(outputs):
    with pytest.raises(InputError, match="needs decoded boxes or a detector's raw heads"):
        fitted(outputs)


def test_the_order_of_end_to_end_rows_costs_nothing_and_a_shift_does():
    metric, _ = fitted([PICKED])
    assert list(metric.tally(batched([PICKED]), batched([PICKED[::-1]]))) == [4, 4, 0, 2]
    near, far = (metric.tally(batched([PICKED]), batched([PICKED + np.eye(6)[0] * by]))[2] for by in (1, 2))
    assert far == pytest.approx(4 * near, rel=0.1) and near > 0


def test_false_boxes_are_no_evidence_where_the_float_model_finds_nothing():
    metric, _ = fitted([V5])
    tally, none = metric.tally(batched([V5 * (np.arange(12) != 4)]), batched([V5])), np.zeros((1, 1))
    with pytest.raises(InputError, match="the float model finds nothing"):
        metric.check_rows(Rows((), none, none, none, none, tally[None], none, none, none))


def test_an_end_to_end_model_is_judged_on_the_boxes_that_it_picks(tmp_path):
    """Its last Concat puts pixels and scores on one scale. No tensor before the TopK shows that."""
    net = Net(x=[1, 1, 8, 8])
    scores = net("Sigmoid", net("Reshape", net.conv("x", channels=(1, 1), gain=3.0), [1, 64]))
    net("TopK", scores, [10], name="pick")
    net.nodes[-1].output.append("places")
    corners = np.arange(64.0)[:, None] * 10 + [0, 0, 8, 8]
    columns = net("Gather", corners, "places"), net("Unsqueeze", "pick_out", [2]), np.zeros((1, 10, 1))
    quants = make_twins(tmp_path, net.model(net("Concat", *columns, axis=2, name="join")))
    result = run_inline(**quants.options(metric="DETECTIONS", goal=0.9))
    assert any("read as end2end" in note for note in result["notes"])
    assert (result["verdict"], held_out(result, "int8"), held_out(result, "plan")) == ("fixed", 0, 1)
    found = run_inline(**quants.options())
    assert found["verdict"] == "fixed" and "join" in [override["node"] for override in found["overrides"]]


def test_map_steers_a_whole_run(tmp_path):
    net = Net(x=[1, 1, 8, 8])
    scores = net("Sigmoid", net("Reshape", net.conv("x", channels=(1, 1), gain=3.0), [1, 64, 1]))
    corners = np.arange(64.0)[None, :, None] * 100 + [0, 0, 80, 80]
    quants = make_twins(
        tmp_path, net.model(net("Concat", net("Add", net("Mul", scores, 0.1), corners), scores, axis=2))
    )
    result = run_inline(**quants.options(metric="map"))
    assert result["verdict"] == "fixed" and held_out(result, "int8") < 0.1 < 0.99 < held_out(result, "plan")


def test_held_out_samples_with_nothing_to_find_give_no_good_verdict(tmp_path):
    net = Net(x=[1, 1, 8, 8])
    quants = make_twins(tmp_path, net.model(net("Sigmoid", net("Sub", net("Mul", "x", 8.0), 4.0))))
    np.save(tmp_path / "empty.npy", np.random.default_rng(0).uniform(-1, 0.4, (8, 1, 8, 8)).astype("f"))
    result = run_inline(**quants.options(metric="mask", goal=0.5, holdout=tmp_path / "empty.npy"))
    assert result["verdict"] == "out_of_reach" and "finds nothing in the held-out samples" in result["summary"]


def real(name):
    if not (corpus := os.environ.get("QBISECT_CORPUS")):
        pytest.skip("QBISECT_CORPUS does not name the built corpus")
    model = onnx.load(Path(corpus, name, "qdq/float.onnx"))
    return model, {model.graph.input[0].name: np.load(Path(corpus, name, "cal/002.npy"))}


def test_the_raw_heads_of_a_real_yolov5_give_the_boxes_of_its_own_decoding():
    model, feed = real("yolov5n")
    reshaped = {node.input[0] for node in model.graph.node if node.op_type == "Reshape"}
    ends = [node.output[0] for node in model.graph.node if node.op_type == "Conv" and node.output[0] in reshaped]
    own, *raw = OrtSession(showing(model, [model.graph.output[0].name, *ends])).run(feed).values()
    forms = [[own], [own.transpose(0, 2, 1)], raw, [head.transpose(0, 2, 3, 1) for head in raw]]
    detectors = [find_detector(Examples([outputs], (640, 640))) for outputs in forms]
    assert [(each.name, each.classes) for each in detectors] == [("yolov5", 80)] * 2 + [("yolov5-raw", 80)] * 2
    wanted, *others = (detector.detect(outputs) for detector, outputs in zip(detectors, forms, strict=True))
    assert len(wanted) > 0
    for boxes in others:
        assert boxes.corners == pytest.approx(wanted.corners, abs=0.01) and list(boxes.classes) == list(wanted.classes)


def test_a_real_fastestdet_finds_the_dog():
    model, feed = real("fastestdet")
    outputs = list(OrtSession(model).run(feed).values())
    detector = find_detector(Examples([outputs], (352, 352)))
    assert (detector.name, detector.detect(outputs).classes[0]) == ("fastestdet", 16)
