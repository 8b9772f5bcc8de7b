"""From a float model to a checked release, through the real command."""

import json
import shlex

import numpy as np
import onnx
import pytest

from jobs import qbisect, run_inline
from models import chain, make_twins, residual
from places import ROOT
from qbisect import InputError
from qbisect.backends import backend_named
from qbisect.model.pair import load_pair
from qbisect.remedies.user_overrides import UserOverrides
from scores import as_run, held_out, shipped_db, sqnr_db


def result_in(folder):
    return json.loads((folder / "result.json").read_text())


def test_the_first_command_of_the_readme_runs_as_written(tmp_path):
    line = next(line for line in (ROOT / "README.md").read_text().splitlines() if " qbisect run " in line)
    done = qbisect(*shlex.split(line.partition(" qbisect ")[2]), "-o", tmp_path, "--workers", 1, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert result_in(tmp_path)["ship"] == "yes"
    assert {"int8.onnx", "mixed.onnx"} <= set(result_in(tmp_path)["files"])


def test_try_then_compare_then_the_gate(tmp_path):
    quants, run, own = make_twins(tmp_path, chain(6)), tmp_path / "out", tmp_path / "own"
    quants.rescale("layer_1_out", 40)
    quants.rescale("layer_4_out", 30)
    names = ("float.onnx", "int8.onnx", "--samples", "samples", "--workers", 1)
    assert qbisect("run", *names, "-o", "out", cwd=tmp_path).returncode == 0

    tried = qbisect("try", run, "--int16", "layer_1", "--float", "layer_4_out", "-o", own)
    result = result_in(own)
    assert (tried.returncode, result["verdict"], result["files"]) == (0, "fixed", result_in(run)["files"])
    assert {(o["node"], o["remedy"]) for o in result["overrides"]} == {("layer_1", "int16"), ("layer_4", "float")}
    assert result["work"]["reused"] > result["work"]["inferences"]
    held = quants.feeds[3::4]
    measured = sqnr_db(as_run(quants.float_model, held), as_run(own / "mixed.onnx", held))
    assert held_out(result, "plan") == pytest.approx(measured, abs=0.1)

    compared = qbisect("compare", run, own).stdout
    assert f"{held_out(result, 'plan'):.1f} dB" in compared
    assert "- layer_4 (int16, 16 bits)" in compared and "+ layer_4 (float, 32 bits)" in compared

    assert qbisect("try", run, "--int16", "layer_1", "-o", own).returncode == 1
    wrong = qbisect("try", run, "--int16", "Layer4", "-o", own)
    assert wrong.returncode == 2 and "The nearest are layer_4," in wrong.stderr

    executor = (
        "--samples",
        quants.samples,
        "--workers",
        1,
        "--remedies",
        "none",
        "--goal",
        30,
        "-o",
        tmp_path / "gate",
    )
    assert qbisect("run", quants.float_model, quants.quantized_model, *executor).returncode == 1
    assert qbisect("run", quants.float_model, run / "mixed.onnx", *executor).returncode == 0


def test_a_node_is_found_behind_its_deleted_relu_and_a_target_may_refuse_float(tmp_path):
    quants = make_twins(tmp_path, residual())
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    (move,) = UserOverrides(["BatchNormalization_1"]).moves(quant, backend_named("ort"))
    assert [quant.by_id[tensor_id].tensor for tensor_id in move.recipe.tensor_ids] == ["Relu_2_out"]
    with pytest.raises(InputError, match="cannot leave it in float"):
        UserOverrides(floats=["head"]).moves(quant, backend_named("hb_compile"))


def test_a_float_model_alone_is_quantized_on_the_samples_that_are_not_held_out(tmp_path):
    feeds = [{"x": x} for x in np.random.default_rng(0).uniform(-1, 1, (32, 1, 8, 8, 8)).astype("f")]
    feeds[3]["x"][0, 0, 0, 0] = 2
    quants = make_twins(tmp_path, residual(), feeds)
    result = run_inline(**quants.options(quantized_model=None, metric="sqnr", goal=25))
    assert result["verdict"] in ("healthy", "fixed") and shipped_db(quants) >= 25
    assert (result["models"]["float"], result["models"]["quantized"]) == ("float.onnx", "int8.onnx")
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(tmp_path / "out/int8.onnx").graph.node}
    assert next(layer["range"][1] for layer in result["layers"] if layer["tensor"] == "x") < 1.1
    assert run_inline(**quants.options(quantized_model=None, metric="sqnr", goal=25))["work"]["inferences"] == 0
