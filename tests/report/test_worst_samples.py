"""From a model's outputs to the views of a sample."""

import io
from functools import partial

import numpy as np
import pytest
from PIL import Image

from qbisect.backends.horizon.inputs import Conversion
from qbisect.metrics import METRICS
from qbisect.metrics.views import Viewer
from qbisect.report.panels import panels
from qbisect.report.worst_samples import SampleView, image_of

SIZE = (64, 32)
RANDOM = np.random.default_rng(0)


def view(expected, got, metric="auto", size=SIZE):
    return Viewer(METRICS[metric], size).view([[np.float32(expected)], [np.float32(got)]])


@pytest.mark.parametrize("shape", [(1, 1, 32, 64), (1, 32, 64, 1), (1, 32, 64)])
def test_probabilities_of_the_size_of_the_image_are_a_mask(shape):
    expected = np.zeros((32, 64))
    expected[4:8, 10:30] = 0.97
    seen = view(expected.reshape(shape), np.roll(expected, 1).reshape(shape))
    assert seen["kind"] == "mask"
    assert np.array_equal(seen["0"], expected > 0.5) and (seen["0"] != seen["1"]).sum() == 8


def test_logits_are_a_mask_only_for_the_mask_metric():
    logits = RANDOM.normal(size=(1, 5, 32, 64))
    assert np.array_equal(view(logits, logits, "mask")["1"], logits[0].argmax(axis=0))
    assert view(logits, logits)["kind"] == "values"


def test_a_restored_image_is_no_mask():
    assert view(*RANDOM.uniform(size=(2, 1, 3, 32, 64)))["kind"] == "values"


def test_the_best_classes_come_first():
    seen = view([[0, 3, 1, 2]], [[4, 3, 1, 2]])
    assert (seen["kind"], seen["0"][:, 0].tolist(), seen["1"][0].tolist()) == ("classes", [1, 3, 2, 0], [0, 4])


def test_a_vector_of_a_model_without_images_is_not_taken_for_classes():
    assert view([[0, 3, 1, 2]], [[4, 3, 1, 2]], size=None)["kind"] == "values"


def test_one_wrong_value_in_a_sparse_output_is_shown():
    expected = np.zeros(100_000)
    expected[777] = 5
    assert view(expected, expected * 0.5, size=None)["1"].max() == 2.5


@pytest.mark.parametrize("ruined", [[[np.nan, 1, 2]], [[1, 2]]])
def test_a_ruined_output_is_shown_as_zeros(ruined):
    assert not view([[3, 1, 2]], ruined, size=None)["1"].any()


@pytest.mark.parametrize("metric", ["auto", "top1", "mask", "detections"])
def test_outputs_of_any_shape_can_be_drawn(metric):
    random, image = np.random.default_rng(1), Image.new("RGB", SIZE)
    for _ in range(60):
        shapes = [
            (1, *random.choice([0, 1, 1, 2, 4, 6, 8, 16], 4))[: random.integers(6)]
            for _ in range(random.integers(1, 4))
        ]
        draw = random.choice([random.uniform, random.normal, partial(random.integers, 2)])
        outputs = [[np.asarray(draw(size=shape)) for shape in shapes] for _ in range(2)]
        if seen := Viewer(METRICS[metric], SIZE).view(outputs):
            views = SampleView("cat.jpg", image, seen["kind"].item(), {"float": seen["0"], "int8": seen["1"]})
            assert "nan" not in panels(views)["int8"].text, shapes
        else:
            assert not any(output.size for output in outputs[0])


def test_a_box_lies_on_its_place_in_the_image_and_a_wrong_one_is_red():
    boxes = {"float": np.array([[0.25, 0.5, 0.75, 0.9, 0.9, 7]]), "int8": np.array([[0.25, 0.5, 0.75, 0.9, 0.9, 8]])}
    drawn = panels(SampleView("cat.jpg", Image.new("L", (40, 40)), "boxes", boxes))
    for model, colour in (("float", (255, 234, 0)), ("int8", (255, 40, 40))):
        image = Image.open(io.BytesIO(drawn[model].jpeg))
        assert image.getpixel((101, 300)) == pytest.approx(colour, abs=30) and max(image.getpixel((200, 300))) < 9


@pytest.mark.parametrize("runtime", ["rgb", "bgr", "nv12"])
def test_an_input_for_the_board_is_shown_in_its_true_colours(runtime):
    rgb = np.zeros((1, 3, 16, 32), np.float32)
    rgb[0, 0, :, :16] = 255
    image = image_of({"ids": np.ones((1, 4)), "x": Conversion("rgb", runtime, 1, False)(rgb)}, runtime)
    assert image.size == (32, 16) and image.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=4)


def test_a_feature_map_is_no_image():
    assert image_of({"x": np.ones((1, 8, 32, 32))}, "rgb") is None
