"""A float model that was trained again is told from one to which the quantized weights were fitted."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from evaluators import metering
from jobs import run_inline
from models import Net, make_twins
from qbisect.diagnose.checkpoint import other_checkpoint
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import Recipe

WIDTH, RANK = 64, 2


def low_rank(moved=0.0, harmless=0.0):
    """The layers' inputs lie in a plane. `harmless` moves the weights across that, as a fit does."""
    net, shift = Net(x=[16, RANK]), np.random.default_rng(5)
    basis = np.linalg.qr(net.random.normal(size=(WIDTH, WIDTH)))[0].T
    weights = net.random.normal(size=(WIDTH, 32))
    weights += moved * shift.normal(size=weights.shape) + harmless * basis[RANK:].T @ shift.normal(size=(62, 32))
    return net.model(net("MatMul", net("MatMul", "x", basis[:RANK].copy(), name="spread"), weights, name="layer"))


def objection(quants):
    with metering(**quants.options()) as evaluator:
        pair = load_pair(quants.float_model, quants.quantized_model)
        assert pair.quant.alignment.weights_found == 0
        return other_checkpoint(evaluator, pair)


def only_layer(folder, quantized_from):
    return make_twins(folder, low_rank(), quantized_from=quantized_from, nodes_to_quantize=["layer"])


@pytest.mark.parametrize("moved", [0.02, 0.3])
def test_training_that_moved_the_weights_by_a_step_or_more_is_seen(tmp_path, moved):
    assert "1 of its 1 weight tensors" in objection(only_layer(tmp_path, low_rank(moved))).finding


def test_weights_that_another_tool_fitted_pass(tmp_path):
    quants = only_layer(tmp_path, low_rank(harmless=0.05))
    model, exact = onnx.load(quants.quantized_model), onnx.load(quants.float_model).graph.initializer
    held = {tensor.name: tensor for tensor in model.graph.initializer}
    codes, scale = (numpy_helper.to_array(held[f"{exact[1].name}_{role}"]) for role in ("quantized", "scale"))
    codes, (basis, weights) = codes.astype(int), map(numpy_helper.to_array, exact)
    for row in range(WIDTH):  # round each row up or down, whichever leaves less error in the plane
        errors = basis @ (codes * scale - weights)
        best = -(basis[:, row] @ errors) / (basis[:, row] @ basis[:, row] * scale)
        codes[row] = np.clip(codes[row] + best.round().clip(-1, 1), -127, 127)
    name = f"{exact[1].name}_quantized"
    held[name].CopyFrom(numpy_helper.from_array(codes.astype(np.int8), name))
    onnx.save(model, quants.quantized_model)
    assert objection(quants) is None


def test_our_own_model_belongs_to_the_weights_that_it_names_and_to_no_others(tmp_path):
    quants = only_layer(tmp_path, low_rank(0.3))
    onnx.save(
        mixed_model(load_pair(quants.float_model, quants.quantized_model).quant, Recipe()), tmp_path / "mixed.onnx"
    )
    quants.quantized_model = tmp_path / "mixed.onnx"
    assert objection(quants) is None
    onnx.save(low_rank(harmless=1e-3), quants.float_model)
    assert "was not made from" in objection(quants).finding


def test_a_fitted_plan_passes_the_gate_until_the_float_model_is_trained_again(tmp_path):
    quants = make_twins(tmp_path, low_rank())
    quants.coarsen_weights("layer", 8)
    run_inline(**quants.options(metric="sqnr", goal=36, remedies="rounding,refit"))
    gate = quants.options(quantized_model=tmp_path / "out/mixed.onnx", output=tmp_path / "gate", remedies="none")
    result = run_inline(**gate | {"metric": "sqnr", "goal": 25})
    assert result["verdict"] == "healthy"
    onnx.save(low_rank(harmless=0.3), quants.float_model)
    result = run_inline(**gate | {"metric": "sqnr", "goal": 25})  # its scores on these samples are as good as before
    assert result["verdict"] == "not_quantization" and "was not made from" in result["summary"]
