"""The lines in docs/targets.md, run on the emitted files, give what mixed.onnx gives."""

import json
import re

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType

from jobs import run_inline
from models import Feeds, Net, chain, make_twins
from places import DOCS
from qbisect import schema
from qbisect.backends import backend_named
from qbisect.backends.overrides import describe_overrides
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import FLOAT, WIDE, Format, Recipe
from scores import outputs_of, sqnr_db

UP, DOWN = (np.logspace(0, end, 8).reshape(8, 1, 1) for end in (2, -2))


def uneven(between=lambda net, x: x, opset=13):
    net = Net(x=[1, 8, 8, 8])
    x = between(net, net("Mul", net("Relu", net.conv("x")), UP))
    return net.model(net.conv(net.conv(net("Mul", x, DOWN))), opset=opset)


def softmax(opset):
    net = Net(x=[1, 8, 2, 128])
    return net.model(net.conv(net("Softmax", net.conv("x"), axis=2 if opset < 13 else 3, name="softmax")), opset=opset)


def follow_the_docs(quants, monkeypatch):
    """The score of the model that those lines make."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "targets.md").read_text(), re.DOTALL)
    (lines,) = (block for block in blocks if "quantize_static" in block)
    monkeypatch.chdir(quants.float_model.parent)
    exec(lines, {"reader": Feeds(quants.feeds)})
    return float(score(quants, "requantized.onnx"))


def score(quants, name):
    return sqnr_db(
        outputs_of(quants.float_model, quants.feeds), outputs_of(quants.float_model.parent / name, quants.feeds)
    )


def emit(quants, choose):
    """Write the files of a plan that is chosen by hand, and give what ort_overrides.json cannot express."""
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    recipe, folder = Recipe.of(choose(quant)), quants.float_model.parent / "qbisect-out"
    plan, target = schema.Prescription(overrides=describe_overrides(quant, recipe)), backend_named("ort")
    folder.mkdir()
    onnx.save(mixed_model(quant, recipe), folder / "mixed.onnx")
    (folder / target.file).write_text(target.config(plan))
    return {override.tensor for override in target.omits(plan)}


def tensor_id_of(quant, node):
    return next(quantizer.tensor_id for quantizer in quant.quantizers if quantizer.node == node)


RUNS = {
    "MaxPool": (uneven(lambda net, x: net("MaxPool", x, kernel_shape=[2, 2])), {}),
    "AveragePool": (uneven(lambda net, x: net("AveragePool", x, kernel_shape=[2, 2])), {}),
    "QOperator": (uneven(), {"quant_format": QuantFormat.QOperator, "reduce_range": True}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_runs_overrides_meet_its_goal(tmp_path, monkeypatch, name):
    quants = make_twins(tmp_path, RUNS[name][0], **RUNS[name][1])
    result = run_inline(**quants.options(metric="sqnr", goal=30, output=tmp_path / "qbisect-out"))
    assert result["verdict"] == "fixed" and score(quants, "int8.onnx") < 25
    assert follow_the_docs(quants, monkeypatch) > score(quants, "qbisect-out/mixed.onnx") - 1


@pytest.mark.parametrize("opset", [11, 13])
def test_a_softmax_gets_its_override(tmp_path, monkeypatch, opset):
    quants = make_twins(tmp_path, softmax(opset), quantized_from=softmax(opset), per_channel=opset > 11)
    assert not emit(quants, lambda quant: [Format(tensor_id_of(quant, "softmax"), "int16", WIDE)])
    mixed = score(quants, "qbisect-out/mixed.onnx")
    assert follow_the_docs(quants, monkeypatch) > mixed - 1 > score(quants, "int8.onnx") + 5


def test_an_average_gets_its_override_through_its_input(tmp_path, monkeypatch):
    net = Net(x=[1, 8, 16, 16])
    quants = make_twins(
        tmp_path, net.model(net.conv(net("AveragePool", net.conv("x"), kernel_shape=[12, 12], name="pool")))
    )
    assert not emit(quants, lambda quant: [Format(tensor_id_of(quant, "pool"), "int16", WIDE)])
    mixed = score(quants, "qbisect-out/mixed.onnx")
    assert follow_the_docs(quants, monkeypatch) > mixed - 1 > score(quants, "int8.onnx") + 5


@pytest.mark.parametrize("bits", [None, WIDE])
@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_a_range_is_kept(tmp_path, monkeypatch, bits, form):
    """One that clips, which calibration would never choose, on a tensor whose Relu the quantizer deletes."""
    net = Net(x=[1, 8, 8, 8])
    model = net.model(net.conv(net("Relu", net.conv("x"), name="relu")))
    quants = make_twins(tmp_path, model, quant_format=form, reduce_range=True)
    assert not emit(quants, lambda quant: [Format(quant.quantizers[1].tensor_id, "range", bits, (0.0, 0.7))])
    mixed = score(quants, "qbisect-out/mixed.onnx")
    assert mixed < 20 and follow_the_docs(quants, monkeypatch) == pytest.approx(float(mixed), abs=0.2)


def test_a_range_on_a_constant_is_kept(tmp_path, monkeypatch):
    """As for an attention mask."""
    net = Net(x=[1, 8, 8, 8])
    masked = net("Add", net.conv("x"), np.array([0.3, 0.1, 0, 0.2, 0.7, 0, 0, -1e4]))
    quants = make_twins(tmp_path, net.model(net("Softmax", masked, axis=3)))
    assert not emit(
        quants, lambda quant: [Format(q.tensor_id, "mask", span=(-12.0, 3.0)) for q in quant.quantizers[2:-1]]
    )
    mixed = score(quants, "qbisect-out/mixed.onnx")
    assert follow_the_docs(quants, monkeypatch) > mixed - 1 > score(quants, "int8.onnx") + 15


@pytest.mark.parametrize("target", ["aimet", "qairt"])
def test_the_encodings_hold_the_scales_of_all_weights(tmp_path, target):
    quants = make_twins(tmp_path, chain(3), per_channel=True, activation_type=QuantType.QUInt8)
    quants.rescale("layer_1_out", 30)
    run_inline(**quants.options(target=target, metric="sqnr", goal=25))
    stored = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load(quants.float_model).graph.initializer
    }
    written = json.loads((tmp_path / "out/encodings.json").read_text())["param_encodings"]
    assert [each["name"] for each in written] == [name for name, values in stored.items() if values.ndim == 4]
    for each in written:
        assert (each["bw"], each["enc_type"], each["is_sym"], set(each["offset"])) == (8, "PER_CHANNEL", True, {-128})
        assert each["scale"] == pytest.approx(np.abs(stored[each["name"]]).max(axis=(1, 2, 3)) / 127, rel=0.01)
    assert ("qairt-quantizer" in backend_named(target).how_to_apply("encodings.json")) == (target == "qairt")


def test_what_the_files_cannot_express_is_named(tmp_path):
    quants = make_twins(tmp_path, chain(4))
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    x, first, second, third, _ = quant.quantizers
    weight = quant.weights[0]
    formats = [
        Format(x.tensor_id, "range", span=(-2.0, 2.0)),
        Format(first.tensor_id, "float", FLOAT),
        Format(weight.tensor_id, "float", FLOAT),
        Format(second.tensor_id, "unfuse", guard="unfused"),
        Format(third.tensor_id, "int16", WIDE),
    ]
    assert emit(quants, lambda _: formats) == {first.tensor, second.tensor, weight.tensor}
    written = json.loads((tmp_path / "qbisect-out/ort_overrides.json").read_text())
    kinds = {tensor: entry["quant_type"] for tensor, (entry,) in written.items()}
    assert kinds == {"x": "QUInt8", first.tensor: "QUInt16", third.tensor: "QUInt16"}

    overrides = describe_overrides(quant, Recipe.of(formats))
    extra = {"op": "Conv", "constant": False, "local_db": 0, "accumulated_db": 0, "share": None, "raised": False}
    layers = [schema.Layer(**override.model_dump(), **extra) for override in overrides if override.readers]
    plan, aimet = schema.Prescription(overrides=overrides, layers=layers), backend_named("aimet")
    encodings = json.loads(aimet.config(plan))
    by_name = {each["name"]: each for each in encodings["activation_encodings"]}
    assert by_name["x"]["scale"][0] * by_name["x"]["offset"][0] == pytest.approx(-2, abs=0.02)
    assert (by_name[first.tensor]["dtype"], by_name[third.tensor]["bw"]) == ("FLOAT", 16)
    assert [(each["name"], each["dtype"]) for each in encodings["param_encodings"]] == [(weight.tensor, "FLOAT")]
    assert {override.tensor for override in aimet.omits(plan)} == {first.tensor, weight.tensor}
