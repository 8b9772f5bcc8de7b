"""QDQ as AIMET, NNCF and AMD Quark export it, each paired with the float model as its framework wrote it.

scripts/make_exports.py made the files with the real tools.
"""

import json
import os
import re
import subprocess

import numpy as np
import onnx
import pytest

from jobs import run_inline
from models import Twins, chain, change, make_twins
from places import DOCS, FIXTURES
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.quant_model import Alignment
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect_workers.runtimes.sessions import OrtSession
from scores import outputs_of, run_and_simulate, sqnr_db

EXPORTS = FIXTURES / "exports"
ALIGNMENTS = {
    "aimet": Alignment(13, 13, 6, 6),
    "aimet_integers": Alignment(13, 13, 6, 6),
    "aimet_equalised": Alignment(13, 13, 6, 6),
    "nncf": Alignment(8, 8, 6, 6),
    "quark_a8w8": Alignment(12, 12, 6, 6),
    "quark_xint8": Alignment(12, 12, 12, 11),  # its int8 biases count, and an equalised one cannot be recovered
}
EQUALISED = ("aimet_equalised", "quark_a8w8", "quark_xint8")
LAYERS = {"stem", "inner", "outer", "side", "fuse", "head"}
AIMET_SCRIPT = """
import numpy as np
feeds = [{{"x": sample}} for sample in np.load("samples.npy")]
{lines}
np.save("outputs.npy", [sim.session.run(None, feed)[0] for feed in feeds])
np.save("raised.npy", [name for name, q in sim.qc_quantize_op_dict.items() if q.enabled and q.bitwidth == 16])
"""


def export(tmp_path, name):
    quants = Twins(tmp_path / "float.onnx", tmp_path / f"{name}.onnx", tmp_path / "samples.npy", [])
    for path in (quants.float_model, quants.quantized_model, quants.samples):
        path.write_bytes((EXPORTS / path.name).read_bytes())
    quants.feeds = [{"x": sample} for sample in np.load(quants.samples)]
    return quants


def promise(result):
    return next(s["value"] for s in result["scores"] if (s["model"], s["samples"]) == ("plan", "search"))


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_a_quantized_model_is_the_float_model_without_its_edits_and_the_export_with_them(tmp_path, name):
    quants = export(tmp_path, name)
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    exact, real, plain, edited = run_and_simulate(quants, quant)
    assert quant.alignment == ALIGNMENTS[name]
    assert {weight.node for weight in quant.weights} == LAYERS
    assert sqnr_db(exact, plain) > (48 if name in EQUALISED else 100)  # equalised weights are only estimated
    assert sqnr_db(exact, edited) == pytest.approx(sqnr_db(exact, real), abs=0.05)


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_a_planted_scale_is_the_top_culprit_under_the_users_names(tmp_path, name):
    quants = export(tmp_path, name)
    quants.rescale("stem_relu_out", 300)
    result = run_inline(**quants.options(recover=0.8))  # 8 test samples cannot settle a drop in each channel
    assert (result["culprits"][0]["node"], result["culprits"][0]["tensor"]) == ("stem_relu", "stem_relu_out")
    assert result["verdict"] == "fixed"


@pytest.mark.parametrize("name", ALIGNMENTS)
def test_the_mixed_model_scores_what_the_simulation_promised(tmp_path, name):
    quants = export(tmp_path, name)
    result = run_inline(
        **quants.options(metric="sqnr", goal=150, remedies="int16,range,weights", holdout=quants.samples)
    )
    exact, given, mixed = (
        outputs_of(path, quants.feeds)
        for path in (quants.float_model, quants.quantized_model, tmp_path / "out/mixed.onnx")
    )
    onnx.checker.check_model(tmp_path / "out/mixed.onnx")
    assert result["verdict"] == "out_of_reach"
    assert (
        sqnr_db(exact, given) + 6
        < sqnr_db(exact, mixed)
        == pytest.approx(promise(result), abs=2 if name in EQUALISED else 0.5)
    )


def test_a_corrected_bias_goes_with_the_rounding_that_it_made_up_for(tmp_path):
    quants = export(tmp_path, "nncf")
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    (weight,) = (weight for weight in quant.weights if weight.node == "outer")
    models = (
        onnx.load(quants.float_model),
        quant.source,
        mixed_model(quant, Recipe.of([Format(weight.tensor_id, "weights", WIDE)])),
    )
    exact, corrected, raised = (
        next(onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer if tensor.name == "outer.bias")
        for model in models
    )
    assert not np.array_equal(corrected, exact) and np.array_equal(raised, exact)


def test_other_weights_are_not_mistaken_for_equalised_ones(tmp_path):
    quants = export(tmp_path, "quark_a8w8")
    model = onnx.load(quants.float_model)
    change(model, "outer.weight", lambda weights: np.roll(weights, 1, axis=0))
    onnx.save(model, quants.float_model)
    result = run_inline(**quants.options())
    assert (result["verdict"], result["alignment"]["weights_found"]) == ("not_quantization", 5)


def test_scales_by_channel_at_an_opset_that_has_none(tmp_path):
    model = chain(3)
    model.opset_import[0].version = 11
    quants = make_twins(tmp_path, model)
    quants.rescale("layer_1_out", 30)
    assert run_inline(**quants.options())["verdict"] == "fixed"
    (mixed,) = OrtSession(onnx.load(tmp_path / "out/mixed.onnx")).run(quants.feeds[0]).values()
    assert sqnr_db(outputs_of(quants.float_model, quants.feeds[:1])[0], mixed) > 30


@pytest.mark.parametrize(("remedies", "goal"), [("int16", 33), ("int16,weights", 45), ("float,range", 36)])
def test_the_lines_in_the_docs_give_aimet_the_plan(tmp_path, remedies, goal):
    python = os.environ.get("QBISECT_AIMET_PYTHON")
    if not python:
        pytest.skip("needs AIMET: set QBISECT_AIMET_PYTHON to a Python that has aimet-onnx")
    quants = export(tmp_path, "aimet")
    quants.rescale("inner_relu_out", 30)
    output = tmp_path / "qbisect-out"
    options = {"metric": "sqnr", "goal": goal, "remedies": remedies, "holdout": quants.samples}
    result = run_inline(**quants.options(target="aimet", output=output, **options))
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "targets.md").read_text(), re.DOTALL)
    (lines,) = (block for block in blocks if "load_encodings_to_sim" in block)
    subprocess.run([python, "-c", AIMET_SCRIPT.format(lines=lines)], cwd=tmp_path, check=True, timeout=900)
    exact, given = (outputs_of(path, quants.feeds) for path in (quants.float_model, quants.quantized_model))
    simulated = sqnr_db(exact, np.load(tmp_path / "outputs.npy"))
    assert set(np.load(tmp_path / "raised.npy")) == {override["tensor"] for override in result["overrides"]}
    assert len(json.loads((output / "encodings.json").read_text())["param_encodings"]) == len(LAYERS)
    assert sqnr_db(exact, given) + 5 < simulated == pytest.approx(promise(result), abs=0.5)
