"""Each form of quantized model is read and mixed alike, whether its weights are in the model or in files."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantFormat, QuantType, quant_pre_process, quantize_dynamic
from onnxruntime.transformers.float16 import convert_float_to_float16

from models import Net, make_twins, residual
from promises import simulated
from qbisect.model.mixed import mixed_model
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect_workers.graph import weights


def with_batch_norm_folded(folder):
    quants = make_twins(folder, residual())
    quant_pre_process(quants.float_model, folder / "folded.onnx", skip_symbolic_shape=True)
    return make_twins(folder / "folded", residual(), quantized_from=onnx.load(folder / "folded.onnx"))


def dynamic(folder):
    quants = make_twins(folder, residual())
    quantize_dynamic(quants.float_model, quants.quantized_model, weight_type=QuantType.QUInt8)
    return quants


def half(folder):
    quants = make_twins(folder, residual())
    onnx.save(convert_float_to_float16(residual()), quants.quantized_model)
    return quants


def qoperator(folder):
    return make_twins(folder, residual(), quant_format=QuantFormat.QOperator)


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(weights, "LEAST_BYTES", 64)


@pytest.mark.parametrize("make", [with_batch_norm_folded, dynamic, half, qoperator])
def test_a_quantized_model_is_the_same_with_its_weights_in_files(tmp_path, make):
    quants, found = make(tmp_path), []
    for folder in (None, tmp_path):
        with weights.kept_in(folder):
            quant = load_pair(quants.float_model, quants.quantized_model).quant
            assert bool(weights.bytes_outside(quant.graph)) == bool(folder)
            recipe = Recipe.of(
                Format(each.tensor_id, "float", FLOAT) for each in (*quant.quantizers[:3], quant.weights[0])
            )
            outputs = simulated(quant, quant.edits(), quants.feeds[:2])
            found.append((quant.alignment, weights.embedded(mixed_model(quant, recipe)), np.array(outputs).tolist()))
    assert found[0] == found[1]


def test_weights_in_files_pass_through_a_change_of_opset(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    onnx.save(net.model(net.conv("x"), opset=6), tmp_path / "old.onnx")
    whole = load_model(tmp_path / "old.onnx")
    with weights.kept_in(tmp_path):
        model = load_model(tmp_path / "old.onnx")
        assert weights.bytes_outside(model) and weights.embedded(model) == whole.SerializeToString()
