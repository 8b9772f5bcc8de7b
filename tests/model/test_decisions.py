"""Quantizers behind an ArgMax, a TopK or NMS."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from jobs import run_inline
from models import Net, make_twins
from qbisect.model.pair import load_pair, output_names
from scores import as_run

CELLS = 64


def best_cells(net):
    """The four best of many scores that lie close together, so that any rounding changes their order."""
    scores = net("Reshape", net.conv("x", "head", (8, 1)), np.array([1, CELLS]), name="scores")
    net.nodes.append(helper.make_node("TopK", [scores, net.constant([4])], ["best", "places"], "pick"))
    return net("Cast", "places", to=TensorProto.FLOAT, name="place"), "best"


def peak(net):
    scores = net("Reshape", net.conv("x", "head", (8, 1)), np.array([1, CELLS]), name="scores")
    return net("Cast", net("ArgMax", scores, axis=1), to=TensorProto.FLOAT, name="place"), None


def survivors(net):
    """As many as NMS leaves."""
    scores = net("Reshape", net.conv("x", "head", (8, 1)), np.array([1, 1, CELLS]), name="scores")
    corners = np.arange(CELLS, dtype=float)[None, :, None] + [0, 0, 1, 1]
    kept = net("NonMaxSuppression", corners, scores, np.array([20]), np.array([0.5]), np.array([0.8]))
    return net("Cast", net("Gather", kept, np.array([2]), axis=1), to=TensorProto.FLOAT, name="place"), None


def decoder(folder, pick, step):
    """The place is turned into pixels, behind the pick, and is quantized with this step."""
    net = Net(x=[1, 8, 8, 8])
    place, more = pick(net)
    model = net.model(net("Mul", net("Sqrt", net("Add", place, 0.5)), 9.7, name="pixels"), *filter(None, [more]))
    quants = make_twins(folder, model, nodes_to_quantize=["head"], reduce_range=True)
    model = onnx.load(quants.quantized_model)
    nodes = list(model.graph.node)
    at = next(at for at, node in enumerate(nodes) if node.name == "place")
    nodes[at].output[0], grid = "unrounded", ["step", "zero"]
    model.graph.initializer.extend(map(numpy_helper.from_array, (np.float32(step), np.uint8(0)), grid))
    model.graph.node.insert(at + 1, helper.make_node("QuantizeLinear", ["unrounded", *grid], ["codes"]))
    model.graph.node.insert(at + 2, helper.make_node("DequantizeLinear", ["codes", *grid], [place]))
    onnx.save(model, quants.quantized_model)
    return quants


@pytest.mark.parametrize("pick", [peak, best_cells, survivors])
def test_a_coarse_quantizer_behind_a_pick_is_blamed_and_cured(tmp_path, pick):
    quants = decoder(tmp_path, pick, step=30)
    result = run_inline(**quants.options(metric="auto", goal=25))
    assert (result["verdict"], result["culprits"][0]["node"]) == ("fixed", "place")
    exact, mixed = (
        as_run(path, quants.feeds[:1]).ravel() for path in (quants.float_model, tmp_path / "out/mixed.onnx")
    )
    assert mixed[0] == pytest.approx(exact[0], abs=1e-4)
    assert not any("float copy" in node.name for node in onnx.load(tmp_path / "out/mixed.onnx").graph.node)


@pytest.mark.parametrize("pick", [peak, best_cells, survivors])
def test_picks_that_change_do_not_count_against_a_sound_decoding(tmp_path, pick):
    assert run_inline(**decoder(tmp_path, pick, step=1).options(goal=25))["verdict"] == "healthy"


def test_a_users_own_score_can_have_the_models_own_outputs(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    quants = make_twins(tmp_path, net.model(net("ArgMax", net.conv("x"), axis=1, name="classes")))
    assert load_pair(quants.float_model, quants.quantized_model).own_outputs is None
    pair = load_pair(quants.float_model, quants.quantized_model, keep_outputs=True)
    (place,) = pair.own_outputs
    assert output_names(pair.float_model)[place] == pair.measurable(pair.given)[1][place] == "classes_out"
    assert len(output_names(pair.float_model)) == 2
