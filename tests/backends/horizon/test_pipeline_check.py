"""Mistakes between the images and the model's input stop a run. Unusual data that is sound does not."""

import numpy as np
import onnx
import pytest
from PIL import Image

from jobs import run_inline
from places import FIXTURES
from qbisect.backends.horizon.config import CALIBRATION, INPUT, HbConfig, changed
from qbisect.backends.horizon.pipeline_check import check_pipeline
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job
from qbisect.model.dialects.hz_ops import in_standard_ops
from qbisect.samples import InputSpec

MEAN, SCALE = np.array([123.675, 116.28, 103.53]).reshape(3, 1, 1), 0.0171
CONFIG = f"""
model_parameters: {{march: bayes-e}}
input_parameters:
  input_type_rt: nv12
  input_type_train: rgb
  input_layout_train: NCHW
  norm_type: data_mean_and_scale
  mean_value: 123.675 116.28 103.53
  scale_value: {SCALE}
calibration_parameters: {{cal_data_dir: cal, cal_data_type: float32}}
"""
RAW = {"norm_type": "no_preprocess", "mean_value": None, "scale_value": None}


def enlarged(planes, how=Image.Resampling.BICUBIC):
    return np.stack([np.array(Image.fromarray(plane.astype("f")).resize((48, 48), how)) for plane in planes])


def photo(seed):
    """Smooth, with some grain, and with more red than blue."""
    random = np.random.default_rng(seed)
    colours = random.uniform(0, 200, (6, 6)) + random.uniform(0, 30, (3, 6, 6)) + [[[40]], [[20]], [[0]]]
    return (enlarged(colours) + random.normal(size=(3, 48, 48)) * 2).clip(0, 255).round()


@pytest.fixture
def check(tmp_path):
    def checked(written, settings=None, floats=(), samples=None):
        (tmp_path / "cal").mkdir()
        for seed in range(10):
            (image := written(photo(seed))).astype("f").tofile(tmp_path / f"cal/{seed}.bin")
        path = tmp_path / "model.yaml"
        path.write_text(changed(CONFIG, {(INPUT, key): value for key, value in (settings or {}).items()}))
        job, spec = make_job({"hb_config": path, "samples": samples}), InputSpec("x", np.dtype("f"), (1, *image.shape))
        return check_pipeline(job, HbConfig.read(path), [spec], floats)

    return checked


MISTAKES = {
    "normalised twice": (lambda x: (x - MEAN) * SCALE, {}, "normalises it again"),
    "0 to 1": (lambda x: x / 255, {"norm_type": "data_scale", "scale_value": 1 / 255}, "scale_value: 0.003922"),
    "-1 to 1": (lambda x: x / 127.5 - 1, {}, "normalises it again"),
    "less its mean": (lambda x: x - MEAN, {"norm_type": "data_mean"}, "mean_value: 123.7"),
    "normalised and bright": (lambda x: (x / 2 + 127 - MEAN) * SCALE, {}, "normalises it again"),
    "normalised and saved as bytes": (lambda x: np.trunc((x - MEAN) * SCALE) % 256, {}, "normalises it again"),
    "0 to 1 and saved as bytes": (lambda x: np.round(x / 255), {}, "normalises it again"),
    "normalised only in the data": (lambda x: x / 255, RAW, "norm_type is no_preprocess"),
    "times 255 twice": (lambda x: x * 255, {}, "pixels are 0 to 255"),
    "the mean of 0..1 images": (lambda x: x, {"mean_value": "0.485,0.456,0.406"}, "is for pixels of 0 to 1"),
    "std as the scale": (lambda x: x, {"scale_value": "58.4 57.1 57.4"}, "With that scale_value"),
    "channels last": (lambda x: x.transpose(1, 2, 0).reshape(x.shape), {}, "looks like NHWC"),
    "channels first": (lambda x: x.reshape(48, 48, 3), {"input_layout_train": "NHWC"}, "looks like NCHW"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named(check, name):
    written, settings, words = MISTAKES[name]
    assert words in check(written, settings)[0].finding


def black_and_white(x):
    return 255.0 * (np.random.default_rng(int(x.sum())).random((1, 24, 24)) > 0.5).repeat(3, axis=0)


FEATUREMAP = RAW | {"input_type_rt": "featuremap", "input_type_train": "featuremap"}
SOUND = {
    "photos": (lambda x: x, {}),
    "channels last": (lambda x: x.transpose(1, 2, 0), {"input_layout_train": "NHWC"}),
    "bgr": (lambda x: x[::-1], {"input_type_train": "bgr"}),
    "night": (lambda x: x / 12, {}),
    "snow": (lambda x: 255 - x / 30, {}),
    "black": (np.zeros_like, {}),
    "noise": (lambda x: np.random.default_rng(int(x.sum())).integers(256, size=x.shape), {}),
    "a bar code": (black_and_white, {}),
    "a bar code that was resized in float": (lambda x: enlarged(black_and_white(x), Image.Resampling.LANCZOS), {}),
    "a mask": (lambda x: x[:1] > 128, {"input_type_train": "gray", "mean_value": 0.5, "scale_value": 2}),
    "a model for 10 bits": (lambda x: x, {"norm_type": "data_scale", "mean_value": None, "scale_value": 4}),
    "a model that takes pixels": (lambda x: x, RAW),
    "a normalised featuremap": (lambda x: (x - MEAN) * SCALE, FEATUREMAP),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_data_raises_no_alarm(check, name):
    assert check(*SOUND[name]) == (None, [])


@pytest.mark.parametrize(
    ("written", "settings", "words"),
    [
        (lambda x: x[::-1], {}, "red and blue are not swapped"),
        (lambda x: x / 30, {}, "If the data was normalised"),
        (lambda x: x, {"norm_type": "data_scale"}, "ignores mean_value"),
    ],
)
def test_what_the_data_only_suggests_is_a_note(check, written, settings, words):
    objection, (note,) = check(written, settings)
    assert objection is None and words in note


@pytest.mark.parametrize("order", [1, -1])
def test_the_same_images_as_files_show_the_colour_order(check, tmp_path, order):
    (images := tmp_path / "images").mkdir()
    for seed in range(4):
        Image.fromarray(photo(seed).transpose(1, 2, 0).astype(np.uint8)).save(images / f"{seed}.png")
    objection, _ = check(lambda x: x[::order], samples=images)
    assert "red and blue swapped" in objection.finding if order < 0 else objection is None


def test_a_model_that_scales_its_own_pixels_needs_no_scale_value(check):
    model = in_standard_ops(onnx.load(FIXTURES / "warp/model_output/tiny_original_float_model.onnx"))
    assert "scales its pixels itself" in check(lambda x: x, floats=[model])[0].finding


def test_a_run_stops_before_the_search(build, tmp_path, monkeypatch):
    monkeypatch.setattr("qbisect.backends.horizon.staleness._why_stale", lambda _: None)  # as if built from this data
    folder = build("caffe")
    for file in (folder / "cal_x").iterdir():
        ((np.fromfile(file, np.uint8) - np.float32(117)) * 0.017).tofile(file)
    config = folder / "model.yaml"
    config.write_text(changed(config.read_text(), {(CALIBRATION, "cal_data_type"): "float32"}))
    result = run_inline(hb_config=config, output=tmp_path / "out")
    assert (result["verdict"], result["culprits"], result["overrides"]) == ("not_quantization", [], [])
    assert all(key in result["summary"] for key in ("norm_type", "mean_value", "scale_value"))


def test_the_corpus_raises_no_alarm(corpus):
    paths = [config for config in corpus.glob("*/x5_*/model.yaml") if "nv12" in config.read_text()]
    if not paths:
        pytest.skip("needs the corpus's X5 builds")
    for path in paths:
        inputs, config = open_inputs(job := make_job({"hb_config": path})), HbConfig.read(path)
        assert check_pipeline(job, config, inputs.pair.inputs, inputs.floats.values()) == (None, []), path
