"""Models that went through ONNX Runtime's optimizer, as its guide to quantization advises."""

import numpy as np
import onnx
from onnxruntime.quantization import quant_pre_process

from models import Net, make_twins
from promises import in_default_session, simulated
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import FLOAT, Format, Recipe
from scores import outputs_of, sqnr_db


def test_the_optimizer_can_make_another_gemm_once_quantizers_are_gone(tmp_path):
    net, plain, optimized = Net(x=[1, 4, 16]), tmp_path / "plain.onnx", tmp_path / "optimized.onnx"
    hidden = net("Tanh", net("Add", net("MatMul", "x", net.random.normal(size=(16, 16)) / 4), np.ones(16)))
    product = net("MatMul", hidden, net.random.normal(size=(16, 16)) / 4)
    onnx.save(net.model(net("Sub", product, net.random.normal(size=16))), plain)
    quant_pre_process(plain, optimized, skip_symbolic_shape=True)
    # The second layer stands for one that the optimizer passed over, as it does in an attention block.
    for path in (plain, optimized):
        model = onnx.load(path)
        next(node for node in model.graph.node if node.op_type == "Sub").op_type = "Add"
        onnx.save(model, path)
    assert "gemm_input_shape" in {tensor.name for tensor in model.graph.initializer}

    quants = make_twins(tmp_path, model, reduce_range=True)
    pair, exact = load_pair(quants.float_model, quants.quantized_model), outputs_of(plain, quants.feeds)
    assert sqnr_db(exact, simulated(pair.quant, (), quants.feeds)) > 55
    in_float = Recipe.of(
        Format(each.tensor_id, "test", FLOAT) for each in (*pair.quant.quantizers, *pair.quant.weights)
    )
    assert sqnr_db(exact, in_default_session(pair, mixed_model(pair.quant, in_float), quants.feeds)) > 55
