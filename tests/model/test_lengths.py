"""A layer whose values set the length of the output, as a speech model's duration predictor does."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from jobs import run_inline
from models import Net, make_twins
from qbisect.model.lengths import length_nodes
from qbisect_workers.runtimes.sessions import OrtSession


def speaker():
    net = Net(x=[1, 8, 16, 1])
    text = net.conv("x", "encoder")
    durations = net("Ceil", net("Mul", net("Exp", net.conv(text, "durations", (8, 1))), 3.0))
    length = net("Cast", net("ReduceSum", durations, keepdims=0), to=TensorProto.INT64)
    frames = net("Gather", text, net("Mod", net("Range", 0, length, 1), 16), axis=2)
    return net.model(net.conv(net.conv(frames, "decoder"), "wave"))


@pytest.mark.parametrize("given", [True, False])
def test_it_stays_in_float_and_is_named(tmp_path, given):
    quants = make_twins(tmp_path, speaker())
    result = run_inline(**quants.options(**{} if given else {"quantized_model": None}))
    assert result["verdict"] == ("fixed" if given else "healthy")
    assert any("durations, encoder set the length" in note for note in result["notes"])
    shipped = onnx.load(tmp_path / ("out/mixed.onnx" if given else "out/int8.onnx"))
    sessions = OrtSession(speaker()), OrtSession(shipped)
    for x in np.random.default_rng(5).uniform(-1, 1, (64, 1, 8, 16, 1)).astype("f"):
        assert len({session.run({"x": x})["wave_out"].shape for session in sessions}) == 1
    assert "QuantizeLinear" in {node.op_type for node in shipped.graph.node}


def test_a_size_that_comes_from_a_shape_or_a_count_of_boxes_is_no_length():
    net = Net(x=[1, 8, 8, 8])
    scores = net.conv("x", "head")
    count = net("ReduceSum", net("Cast", net("Greater", scores, 0.5), to=TensorProto.INT64), keepdims=0)
    model = net.model(net.conv(net("Reshape", "x", net("Shape", scores))), net("Range", 0, count, 1))
    assert length_nodes(model.graph) == []
