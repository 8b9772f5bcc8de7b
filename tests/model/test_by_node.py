"""The output of quantize_dynamic, and float16 models, as quantized models."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from jobs import run_inline
from models import Net, make_twins, residual
from promises import in_default_session, simulated
from qbisect import InputError
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect.report.answer import answer
from qbisect.schema import Result
from scores import outputs_of, sqnr_db


def encoder(outlier=0.0, gain=1.0):
    """A table, two projections of one tensor, a Gemm, and a spelt-out norm."""
    net = Net(x=[8, 16])
    normal = net.random.normal
    rows = net("Gather", normal(size=(20, 16)), net("ArgMax", "x", axis=1, keepdims=0), name="table")
    x = net("Add", "x", rows)
    x = net("Mul", *(net("MatMul", x, normal(size=(16, 16)) / 4, name=name) for name in ("left", "right")))
    large = np.arange(16) == 5
    x = net("Add", net("Tanh", x), outlier * large, name="shift")
    x = net("MatMul", x, normal(size=(16, 16)) * ~large[:, None] / 4, name="faulty")
    x = net("Mul", x, gain)
    power = net("ReduceMean", net("Mul", x, x, name="square"), axes=[1], name="mean")
    x = net("Div", x, net("Sqrt", net("Add", power, 1e-9)))
    return net.model(net("Gemm", x, normal(size=(4, 16)), normal(size=4), transB=1, name="head"), opset=17)


def dynamic(folder, model, fused=False, **settings):
    quants = make_twins(folder, model)
    quantize_dynamic(quants.float_model, quants.quantized_model, **{"reduce_range": True} | settings)
    if fused:
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(folder / "fused.onnx")
        ort.InferenceSession(quants.quantized_model, options)
        quants.quantized_model = folder / "fused.onnx"
    return quants


def half(folder, model, **settings):
    quants = make_twins(folder, model)
    onnx.save(convert_float_to_float16(onnx.load(quants.float_model), **settings), quants.quantized_model)
    return quants


TWINS = {
    "dynamic": lambda folder: dynamic(folder, encoder()),
    "dynamic by channel": lambda folder: dynamic(folder, encoder(), per_channel=True),
    "dynamic and fused": lambda folder: dynamic(folder, encoder(), fused=True),
    "dynamic Convs": lambda folder: dynamic(folder, residual(), weight_type=QuantType.QUInt8),
    "float16 throughout": lambda folder: half(folder, residual()),
    "float16 inside": lambda folder: half(folder, encoder(), keep_io_types=True, op_block_list=["ArgMax", "Tanh"]),
}


@pytest.mark.parametrize("kind", TWINS)
def test_a_quantized_model_promises_what_its_mixed_models_give(tmp_path, kind):
    quants = TWINS[kind](tmp_path)
    pair, feeds, random = load_pair(quants.float_model, quants.quantized_model), quants.feeds, np.random.default_rng(0)
    quant, exact = pair.quant, outputs_of(quants.float_model, feeds)
    assert quant.alignment.weights_found == quant.alignment.weights >= 5
    assert sqnr_db(exact, simulated(quant, (), feeds)) > 100
    for share in (0, 0.3, 0.6, 1):
        tensor_ids = (tensor_id for unit in quant.units if random.random() < share for tensor_id in unit.tensor_ids)
        recipe = Recipe.of(Format(tensor_id, "float", FLOAT) for tensor_id in tensor_ids)
        model = mixed_model(quant, recipe) if share else pair.given
        assert (model.graph.input, model.graph.output) == (pair.given.graph.input, pair.given.graph.output)
        onnx.checker.check_model(model, full_check=True)
        ort.InferenceSession(model.SerializeToString())
        promised = min(sqnr_db(exact, simulated(quant, quant.edits(recipe), feeds)), 100)
        assert min(sqnr_db(exact, in_default_session(pair, model, feeds)), 100) == pytest.approx(promised, abs=0.5)


def test_a_dynamic_layer_with_an_outlier_goes_back_to_float(tmp_path):
    quants = dynamic(tmp_path, encoder(outlier=200.0), per_channel=True)
    result = run_inline(**quants.options(goal=25, metric="sqnr"))
    assert (result["verdict"], result["culprits"][0]["node"]) == ("fixed", "faulty")
    assert {(each["node"], each["bits"]) for each in result["overrides"]} == {("faulty", 32)}
    assert 0.1 < result["plan"]["cost"] < 0.3
    mixed = tmp_path / "out/mixed.onnx"
    assert [node.op_type for node in onnx.load(mixed).graph.node].count("MatMulInteger") == 3
    assert sqnr_db(outputs_of(quants.float_model, quants.feeds), outputs_of(mixed, quants.feeds)) > 25
    assert json.loads((tmp_path / "out/ort_overrides.json").read_text()) == {}
    said = Result.model_validate(result)
    assert "ort_overrides" not in str(answer(said, tmp_path).steps)
    assert load_pair(quants.float_model, mixed).quant.dialect == "dynamic"


def test_unsigned_weights_give_what_exact_arithmetic_does(tmp_path):
    quants = dynamic(tmp_path, encoder(), reduce_range=False, per_channel=True)
    pair = load_pair(quants.float_model, quants.quantized_model)
    model = mixed_model(
        pair.quant, Recipe.of(Format(w.tensor_id, "unsigned", guard="unsigned") for w in pair.quant.weights)
    )
    assert all(tensor.data_type != onnx.TensorProto.INT8 for tensor in model.graph.initializer)
    assert (
        sqnr_db(simulated(pair.quant, pair.quant.edits(), quants.feeds), in_default_session(pair, model, quants.feeds))
        > 50
    )


def test_an_overflow_in_float16_is_named_and_cured(tmp_path):
    quants = half(tmp_path, encoder(gain=300.0), keep_io_types=True, op_block_list=["ArgMax"])
    result = run_inline(**quants.options())
    assert result["verdict"] == "fixed"
    assert (result["culprits"][0]["node"] in ("square", "mean"), result["culprits"][0]["cause"]) == (True, "clipping")
    assert "overflow float16" in result["culprits"][0]["remedy"]
    assert "square" in {each["node"] for each in result["overrides"]} and len(result["overrides"]) <= 6
    pair = load_pair(quants.float_model, quants.quantized_model)
    mixed = in_default_session(pair, onnx.load(tmp_path / "out/mixed.onnx"), quants.feeds)
    assert sqnr_db(outputs_of(quants.float_model, quants.feeds), mixed) > 40


@pytest.mark.parametrize("make", [dynamic, half])
def test_a_plan_for_a_cpu_explains_their_culprits(tmp_path, make):
    result = run_inline(**make(tmp_path, encoder(outlier=200.0)).options(target="cpu", goal=120))
    remedies = [culprit["remedy"] for culprit in result["culprits"] if culprit["cause"] == "rounding"]
    assert remedies and all("too coarse" in text and "starts again from the float model" in text for text in remedies)


def test_a_sound_float16_model_is_healthy(tmp_path):
    assert run_inline(**half(tmp_path, residual()).options())["verdict"] == "healthy"


def test_other_targets_need_fixed_ranges(tmp_path):
    with pytest.raises(InputError, match=r"--target aimet.*no fixed ranges"):
        run_inline(**dynamic(tmp_path, encoder()).options(target="aimet"))
