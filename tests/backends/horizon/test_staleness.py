"""A build is used only while it belongs to its config."""

import os
import shutil

import numpy as np
import onnx
import pytest

import camera_nets
from jobs import run_inline
from qbisect import InputError
from qbisect.backends.horizon.config import CALIBRATION, COMPILER, INPUT, MODEL, changed
from qbisect.backends.horizon.staleness import find_build
from qbisect.inputs import open_inputs
from qbisect.job.options import make_job


def why_stale(folder):
    return find_build(make_job({"hb_config": folder / "model.yaml"})).stale


def rewrite(path, content):
    """As `cp -p` does it, so that no time tells."""
    before = path.stat()
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def retrain(path):
    model = onnx.load(path)
    weights = next(tensor for tensor in model.graph.initializer if len(tensor.dims) == 4)
    weights.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weights)[::-1], weights.name))
    rewrite(path, model.SerializeToString())


@pytest.mark.parametrize("name", ["caffe", "every_op", "two_pictures", "uneven_all16", "uneven_per_channel", "warp"])
def test_a_build_stays_current_when_only_the_times_change(build, name):
    folder = build(name)
    for path in (path for path in folder.rglob("*") if "model_output" not in path.parts):
        os.utime(path, (2**31 - 1, 2**31 - 1))
    assert why_stale(folder) is None


@pytest.mark.parametrize("name", ["uneven", "two_pictures"])
def test_a_retrained_model_is_refused_without_a_toolchain(build, name):
    folder = build(name)
    retrain(folder / "tiny.onnx")
    with pytest.raises(InputError, match=r"out of date: tiny.onnx is not the model that was built.*Give --toolchain"):
        open_inputs(make_job({"hb_config": folder / "model.yaml"}))


def test_a_retrained_caffe_model_is_seen(build):
    folder = build("caffe")
    imported = onnx.load(folder / "model_output/tiny_original_float_model.onnx")
    weights = onnx.numpy_helper.to_array(next(tensor for tensor in imported.graph.initializer if len(tensor.dims) == 4))
    path = folder / "tiny.caffemodel"
    rewrite(path, path.read_bytes().replace(weights.tobytes(), (-weights).tobytes()))
    assert "tiny.caffemodel" in why_stale(folder)


def test_other_calibration_data_is_seen(build):
    folder = build("uneven")
    for path in (folder / "cal_x").iterdir():
        rewrite(path, (np.fromfile(path, "f") * 1.05).tobytes())
    assert "calibration data" in why_stale(folder)


def test_a_config_beside_given_models_is_not_used_once_it_has_changed(build):
    folder = build("uneven")
    retrain(folder / "tiny.onnx")
    stages = (folder / f"model_output/tiny_{stage}_model.onnx" for stage in ("optimized_float", "calibrated"))
    job = make_job(dict(zip(("float_model", "quantized_model"), stages, strict=True)))
    found = find_build(job)
    assert found.config is None and "is not used" in next(found.notes)


def test_each_setting_is_held_against_the_bin_and_a_stale_config_is_built_again(toolchain, tmp_path):
    config = camera_nets.write_project(tmp_path / "project", camera_nets.mobile())
    spelled = {
        (MODEL, "node_info"): {"Conv_5": {"InputType0": "int16"}},
        (MODEL, "remove_node_type"): "Dequantize;Transpose",
        (INPUT, "input_space_and_range"): "bt601_video",
        (INPUT, "norm_type"): "data_mean_and_scale",
        (INPUT, "mean_value"): "1, 2,3.50",
        (CALIBRATION, "max_percentile"): 0.9999,
    }
    config.write_text(text := changed(config.read_text(), spelled))
    folder, first = config.parent, tmp_path / "first"
    run_inline(hb_config=config, toolchain=toolchain, output=first, remedies="none")
    shutil.copytree(first / ".qbisect/first_build", folder / "model_output")
    assert why_stale(folder) is None
    others = {
        (MODEL, "node_info"): None,
        (MODEL, "remove_node_type"): None,
        (INPUT, "input_type_train"): "bgr",
        (INPUT, "mean_value"): "1 2 4",
        (CALIBRATION, "max_percentile"): None,
        (CALIBRATION, "per_channel"): True,
        (CALIBRATION, "optimization"): "set_all_nodes_int16",
        (COMPILER, "optimize_level"): "O1",
    }
    for setting, value in others.items():
        config.write_text(changed(text, {setting: value}))
        assert setting[1] in why_stale(folder)
    result = run_inline(hb_config=config, toolchain=toolchain, output=tmp_path / "out", remedies="none")
    assert any("out of date: optimize_level" in note for note in result["notes"])
    assert b"--O1" in (tmp_path / "out/model_output/model.bin").read_bytes()
