"""What a run leaves for the board, and the command that builds it again."""

import json
import shlex
import subprocess

import numpy as np
import onnx
import pytest
import yaml

import camera_nets
from evaluators import metering
from jobs import qbisect, run_inline
from qbisect import schema
from qbisect.backends import backend_named
from qbisect.backends.horizon.build import cause_of_failure
from qbisect.backends.horizon.config import COMPILER, changed
from qbisect.backends.horizon.integer import output_scales
from qbisect_workers.graph.edits import Nv12Params, Quantize, apply_edits
from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.horizon.vendor import halve_colour
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.tasks.blobs import unpack


def run_printed_command(done, toolchain, cwd):
    (command,) = (line for line in done.stdout.splitlines() if line.strip().startswith("hb_mapper makertbin"))
    subprocess.run(shlex.split(command), cwd=cwd, env=Toolchain(str(toolchain)).environment, check=True)


def constants(path):
    return {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}


def test_a_plan_comes_with_its_bin_at_the_users_level_and_its_new_scales(toolchain, tmp_path):
    config = camera_nets.write_project(tmp_path / "project", camera_nets.mobile(), remove_node_type="Dequantize")
    config.write_text(changed(config.read_text(), {(COMPILER, "optimize_level"): "O2"}))
    out, options = (
        tmp_path / "the plan",
        ["--remedies", "all", "--builds", 2, "--recover", 0.5],
    )
    done = qbisect("run", "--hb-config", config, "--toolchain", toolchain, *options, "--workers", 1, "-o", out)
    result, integer = json.loads((out / "result.json").read_text()), out / "model_output/model_quantized_model.onnx"
    assert result["ship_files"] == ["model_output/model.bin"] and not any(
        each.get("error") for each in result["builds"]
    )
    assert b"--O2" in (out / "model_output/model.bin").read_bytes()
    assert json.loads((out / "output_scales.json").read_text()) == output_scales(onnx.load(integer))
    assert "output_scales.json" in result["actions"][0]
    measured = constants(integer)
    integer.unlink()
    run_printed_command(done, toolchain, tmp_path)
    assert constants(integer) == measured


def test_the_command_for_a_caffe_config_builds_it(build, toolchain, tmp_path):
    options = ["--remedies", "int16", "--recover", 0.8, "--builds", 0, "--workers", 1, "-o", tmp_path / "out"]
    run_printed_command(qbisect("run", "--hb-config", build("caffe") / "model.yaml", *options), toolchain, tmp_path)
    assert (tmp_path / "out/model_output/tiny.bin").is_file()


@pytest.mark.parametrize(("key", "kind"), [("caffe_model", "caffe"), ("onnx_model", "onnx")])
def test_the_command_names_the_type_of_the_model(key, kind):
    plan = schema.Prescription(hb_config=f"model_parameters: {{{key}: a}}", overrides=[])
    assert backend_named("hb_mapper").command("a.yaml", plan).endswith(f"--config a.yaml --model-type {kind}")


def test_a_plan_in_the_configs_own_folder_does_not_build_over_the_users_build(build):
    folder = build("uneven")
    run_inline(hb_config=folder / "model.yaml", output=folder, remedies="int16", recover=0.8)
    assert yaml.safe_load((folder / "hb_mapper.yaml").read_text())["model_parameters"]["working_dir"] == "plan_output"


def test_the_cause_of_a_failed_build_is_one_clean_line():
    log = (
        "12:00 \x1b[92mINFO\x1b[0m Start\n"
        "12:01 \x1b[91mERROR\x1b[0m *** ERROR-OCCUR-DURING {horizon_nn.build_onnx} ***, error message: No such name.\n"
    )
    assert cause_of_failure(log) == "No such name"
    assert cause_of_failure("Start\n\x1b[1mKilled\x1b[0m\n") == "Killed"
    assert len(cause_of_failure("ERROR " + "long " * 200)) <= 300


def test_the_float_model_gets_the_image_itself_and_the_quantized_one_gets_nv12(build):
    with metering(hb_config=build("two_pictures") / "model.yaml") as evaluator:
        sample = unpack(evaluator.catalog.read(evaluator.samples.search[0]))
    (image,) = (q for q in evaluator.quant.quantizers if isinstance(q.qparams, Nv12Params))
    model = onnx.ModelProto.FromString(evaluator.quant.graph.SerializeToString())
    model.graph.output.add(name=image.tensor_id)
    exact = OrtSession(model).run(sample)[image.tensor_id]
    apply_edits(model, [Quantize(image.tensor_id, image.qparams)], {})
    on_board = np.moveaxis(exact, image.qparams.axis, -1).round().clip(-128, 127)
    halve_colour(on_board)
    np.testing.assert_array_equal(
        np.moveaxis(OrtSession(model).run(sample)[image.tensor_id], image.qparams.axis, -1), on_board
    )
    assert np.abs(np.moveaxis(exact, image.qparams.axis, -1) - on_board).max() > 50
