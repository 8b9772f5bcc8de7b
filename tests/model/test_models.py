"""Models as users have them: each form gives the answer that the plain one gives."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.shape_inference import quant_pre_process

from bodies import branch, loop
from jobs import run_inline
from models import Net, chain, make_twins, residual
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import WIDE, Format, Recipe
from scores import outputs_of, run_and_simulate, sqnr_db

QUANTIZERS = {
    "uint8 by channel": {},
    "int8 by tensor": {"activation_type": QuantType.QInt8, "per_channel": False},
    "symmetric": {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}},
    "contrib domain": {"extra_options": {"UseQDQContribOps": True}},
    "float weights behind a Q": {"extra_options": {"AddQDQPairToWeight": True, "QuantizeBias": False}},
    "a pair for each reader": {"extra_options": {"DedicatedQDQPair": True}},
    "4-bit weights": {"weight_type": QuantType.QInt4, "extra_options": {"UseQDQContribOps": True}},
    "some sites 16-bit": {
        "extra_options": {"UseQDQContribOps": True, "TensorQuantOverrides": {"x": [{"quant_type": QuantType.QUInt16}]}}
    },
    "QOperator": {"quant_format": QuantFormat.QOperator, "reduce_range": True},  # or some CPUs saturate
}


def folded(tmp_path, model):
    onnx.save(model, tmp_path / "export.onnx")
    quant_pre_process(tmp_path / "export.onnx", tmp_path / "folded.onnx", skip_symbolic_shape=True)
    return onnx.load(tmp_path / "folded.onnx")


def worst(quants, **options):
    result = run_inline(**quants.options(**options))
    return result["verdict"], result["culprits"][0]["node"]


@pytest.mark.parametrize("style", QUANTIZERS)
def test_a_quantized_model_is_the_float_model_without_its_edits_and_the_quantized_one_with_them(tmp_path, style):
    """The float model is the export, with the BatchNorms that the quantizer folded and the Relus that it deleted."""
    quants = make_twins(tmp_path, residual(), quantized_from=folded(tmp_path, residual()), **QUANTIZERS[style])
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    exact, real, plain, edited = run_and_simulate(quants, quant)
    assert quant.alignment.weights_found == quant.alignment.weights == 5
    assert sqnr_db(exact, plain) > 100
    assert abs(sqnr_db(exact, edited) - sqnr_db(exact, real)) < 0.2


@pytest.mark.parametrize("style", QUANTIZERS)
def test_the_mixed_model_scores_what_the_simulation_promised(tmp_path, style):
    quants = make_twins(tmp_path, residual(), quantized_from=folded(tmp_path, residual()), **QUANTIZERS[style])
    result = run_inline(**quants.options(metric="sqnr", goal=150, remedies="int16,weights"))
    promised = next(s["value"] for s in result["scores"] if (s["model"], s["samples"]) == ("plan", "search"))
    exact, given, mixed = (
        outputs_of(path, quants.feeds)
        for path in (quants.float_model, quants.quantized_model, tmp_path / "out/mixed.onnx")
    )
    onnx.checker.check_model(tmp_path / "out/mixed.onnx")
    assert sqnr_db(exact, given) + 3 < sqnr_db(exact, mixed) == pytest.approx(promised, abs=0.5)


def test_a_float_model_with_other_names_throughout_is_aligned_by_its_values(tmp_path):
    renamed = onnx.compose.add_prefix(residual(), "export/")
    quants = make_twins(tmp_path, residual(), quantized_from=folded(tmp_path, residual()))
    quants.rescale("Add_8_out", 30)
    onnx.save(renamed, quants.float_model)
    result = run_inline(**quants.options())
    assert (result["verdict"], result["culprits"][0]["node"]) == ("fixed", "Add_8")
    assert result["alignment"]["weights_found"] == 5 and result["alignment"]["activations_found"] < 2


def test_samples_of_differing_size(tmp_path):
    random = np.random.default_rng(0)
    feeds = [{"x": random.uniform(-1, 1, (1, 8, 6 + index % 5, 12 - index % 3)).astype("f")} for index in range(16)]
    quants = make_twins(tmp_path, residual(shape=["n", 8, "h", "w"]), feeds)
    quants.rescale("Add_8_out", 30)
    assert worst(quants) == ("fixed", "Add_8")


def test_several_inputs_of_several_types_and_several_outputs(tmp_path):
    net = Net(x=[1, 8, 4, 4])
    net.inputs.append(helper.make_tensor_value_info("ids", TensorProto.INT64, [1, 8, 4]))
    mixed = net("Add", net.conv("x"), net("Gather", net.random.normal(size=(20, 4)), "ids"))
    model = net.model(net.conv(mixed, gain=1000), net.conv(net.conv(mixed, "small")))
    feeds = [
        {"x": net.random.normal(size=(1, 8, 4, 4)).astype("f"), "ids": net.random.integers(20, size=(1, 8, 4))}
        for _ in range(16)
    ]
    quants = make_twins(tmp_path, model, feeds)
    quants.rescale("small_out", 30)
    assert worst(quants) == ("fixed", "small")


@pytest.mark.parametrize("head", ["ArgMax", "NonZero", "NonMaxSuppression"])
def test_integer_outputs_are_probed_at_the_tensors_before_them(tmp_path, head):
    net = Net(x=[1, 8, 8, 8])
    features = net.conv(net.conv(net.conv("x"), "faulty"))
    if head == "ArgMax":
        outputs = [net("ArgMax", features, axis=1)]
    elif head == "NonZero":
        flat = net("Reshape", features, [-1])
        kept = net("NonZero", net("Greater", flat, 0.5))
        outputs = [kept, net("Gather", flat, kept)]
    else:
        boxes, scores = net("Reshape", features, [1, 128, 4]), net("Reshape", net("Sigmoid", features), [1, 4, 128])
        kept = net("NonMaxSuppression", boxes, scores, [5], [0.5], [0.6])
        outputs = [kept, net("Gather", boxes, net("Gather", kept, 2, axis=1), axis=1)]
    quants = make_twins(tmp_path, net.model(*outputs))
    quants.rescale("faulty_out", 30)
    assert worst(quants) == ("fixed", "faulty")
    assert onnx.load(tmp_path / "out/mixed.onnx").graph.output[0].type.tensor_type.elem_type == TensorProto.INT64


def test_if_and_loop(tmp_path):
    net = Net(x=[1, 4, 4, 4])
    first, second = net.conv("x", channels=(4, 4)), net.conv("x", "faulty", (4, 4))
    quants = make_twins(
        tmp_path,
        net.model(net.conv(loop(net, branch(net, first, second), net.conv(second, channels=(4, 4))), channels=(4, 4))),
    )
    quants.rescale("faulty_out", 30)
    assert worst(quants) == ("fixed", "faulty")


@pytest.mark.parametrize(("name", "shown"), [("", "Conv(layer_2_out)"), ("same", "same(layer_2_out)")])
def test_nodes_without_names_of_their_own_are_named_by_their_output(tmp_path, name, shown):
    quants = make_twins(tmp_path, chain(5))
    quants.rescale("layer_2_out", 30)
    for path in (quants.float_model, quants.quantized_model):
        model = onnx.load(path)
        for node in model.graph.node:
            node.name = name
        onnx.save(model, path)
    assert worst(quants) == ("fixed", shown)


@pytest.mark.parametrize(("float_opset", "quant_opset"), [(6, 10), (9, 11), (21, 21)])
def test_old_and_new_opsets(tmp_path, float_opset, quant_opset):
    def model(opset):
        net = Net(x=[1, 8, 8, 8])
        return net.model(net.conv(net("Relu", net.conv(net.conv("x", "faulty")))), opset=opset)

    quants = make_twins(tmp_path, model(float_opset), quantized_from=model(quant_opset), per_channel=False)
    quants.rescale("faulty_out", 30)
    assert worst(quants) == ("fixed", "faulty")


def test_external_data(tmp_path):
    quants = make_twins(tmp_path, chain(5))
    quants.rescale("layer_2_out", 30)
    for path in (quants.float_model, quants.quantized_model):
        onnx.save(onnx.load(path), path, save_as_external_data=True, location=f"{path.name}.data", size_threshold=0)
    assert worst(quants) == ("fixed", "layer_2")


def test_encodings_hold_every_activation_with_the_plans_in_16_bits(tmp_path):
    quants = make_twins(tmp_path, chain(5))
    quants.rescale("layer_2_out", 30)
    run_inline(**quants.options(target="aimet", goal=25))
    encodings = json.loads((tmp_path / "out/encodings.json").read_text())["activation_encodings"]
    assert {each["name"]: each["bw"] for each in encodings} == {"x": 8} | {
        f"layer_{i}_out": 16 if i == 2 else 8 for i in range(5)
    }
    lowest = encodings[0]["scale"][0] * encodings[0]["offset"][0]
    assert lowest == pytest.approx(-1, abs=0.01)


def test_every_dq_that_we_write_has_a_zero_point(tmp_path):
    quants = make_twins(tmp_path, residual(), activation_type=QuantType.QUInt8, per_channel=True)
    model = onnx.load(quants.quantized_model)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for node in model.graph.node:
        if "Linear" in node.op_type and not stored[node.input[2]].any():
            del node.input[2]
    onnx.save(model, quants.quantized_model)
    quant = load_pair(quants.float_model, quants.quantized_model).quant
    mixed = mixed_model(quant, Recipe.of([Format(quant.quantizers[0].tensor_id, "int16", WIDE)]))
    assert all(len(node.input) == 3 for node in mixed.graph.node if "Linear" in node.op_type)
    onnx.checker.check_model(mixed, full_check=True)
    onnx.save(mixed, tmp_path / "mixed.onnx")
    assert sqnr_db(*(outputs_of(path, quants.feeds) for path in (quants.float_model, tmp_path / "mixed.onnx"))) > 25
