"""Scales that are 0 or not finite, and codes that overflowed: the float model must still tell what was lost."""

import numpy as np
import onnx
import pytest

from jobs import run_inline
from models import Net, chain, change, make_twins
from scores import culprits, shipped_db


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("form", ["Add", "Where"])
def test_a_mask_of_minus_infinity_is_cut_to_a_small_one(tmp_path, form):
    net, hidden = Net(x=[1, 8, 8, 8]), np.triu(np.ones((8, 8), bool), 1)
    logits = net.conv("x", gain=3)
    operands = (logits, np.where(hidden, -np.inf, 0)) if form == "Add" else (hidden, -np.inf, logits)
    quants = make_twins(tmp_path, net.model(net.conv(net("Softmax", net(form, *operands), axis=-1))))
    result = run_inline(**quants.options())
    assert (result["verdict"], result["culprits"][0]["cause"]) == ("fixed", "mask")
    assert shipped_db(quants) > 27


@pytest.mark.parametrize("factor", [0, np.nan])
def test_a_bias_that_was_lost_with_its_input_scale_comes_back(tmp_path, factor):
    net = Net(x=[1, 8, 8, 8])
    biased = net("Conv", net.conv("x", "first"), np.eye(8).reshape(8, 8, 1, 1), np.linspace(0.2, 1, 8), name="biased")
    quants = make_twins(tmp_path, net.model(net.conv(biased)))
    quants.rescale("first_out", factor)
    model = onnx.load(quants.quantized_model)
    bias = next(node for node in model.graph.node if node.name == "biased").input[2]
    codes, scale, *_ = next(node for node in model.graph.node if node.output[0] == bias).input
    change(model, codes, np.zeros_like)
    change(model, scale, np.zeros_like)
    onnx.save(model, quants.quantized_model)
    result = run_inline(**quants.options())
    assert {change["remedy"] for change in result["changes"]} == {"range", "bias"}
    assert shipped_db(quants) > 30


def test_an_overflowed_bias_is_not_taken_for_another_of_its_size(tmp_path):
    quants = make_twins(tmp_path, chain(3))
    model = onnx.load(quants.quantized_model)
    bias = next(node for node in model.graph.node if node.name == "layer_1").input[2]
    node = next(node for node in model.graph.node if node.output[0] == bias)
    change(model, node.input[0], lambda codes: np.full_like(codes, 2**31 - 1))
    change(model, node.input[1], lambda scale: scale * np.float32(1e-12))
    next(tensor for tensor in model.graph.initializer if tensor.name == node.input[0]).name = "codes"
    node.input[0] = "codes"
    onnx.save(model, quants.quantized_model)
    floats = onnx.load(quants.float_model)
    change(floats, floats.graph.node[1].input[2], lambda values: np.ones_like(values))
    onnx.save(floats, quants.float_model)
    assert culprits(run_inline(**quants.options())) == {("layer_1", "bias_overflow")}
    assert shipped_db(quants) > 30
