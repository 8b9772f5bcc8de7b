"""The user's model, measured as they run it."""

import numpy as np
import pytest
from onnxruntime.quantization import QuantFormat

from models import Net, make_twins
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import load_pair
from qbisect.model.recipe import Recipe
from qbisect_workers.runtimes.sessions import OrtSession
from scores import sqnr_db


@pytest.mark.parametrize("form", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_the_given_and_the_mixed_model_show_the_tensor_before_a_decision(tmp_path, form):
    net = Net(x=[1, 8, 8, 8])
    model = net.model(net("ArgMax", net.conv(net.conv("x")), axis=1))
    quants = make_twins(tmp_path, model, quant_format=form, reduce_range=True)
    pair = load_pair(quants.float_model, quants.quantized_model)
    (exact,) = OrtSession(pair.float_model).run(quants.feeds[0]).values()
    assert any(node.op_type == "QLinearConv" for node in pair.given.graph.node) == (form == QuantFormat.QOperator)
    for quantized in (pair.given, mixed_model(pair.quant, Recipe())):
        shown, (name,) = pair.measurable(quantized)
        outputs = OrtSession(shown).run(quants.feeds[0])
        assert sqnr_db(exact, outputs[name]) > 30
        assert np.array_equal(outputs[model.graph.output[0].name][:, 0], outputs[name].argmax(axis=1))
