"""Every extracted subgraph reproduces the whole model's tensors."""

from pathlib import Path

import numpy as np
import onnx
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from bodies import SHAPE, branch, loop
from models import Net
from qbisect.model.onnx_files import tidy
from qbisect.model.pair import showing
from qbisect_workers.graph.edits import Quantize, QuantParams, Swap, apply_edits
from qbisect_workers.graph.subgraphs import Extractor, declare_inputs
from qbisect_workers.runtimes.cache import Budgeted
from qbisect_workers.runtimes.sessions import OrtSession
from qbisect_workers.runtimes.simulator import Simulator

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def halves_swapped(net, a, b):
    net.nodes.append(helper.make_node("Split", [a], names := [f"half{len(net.nodes)}_{i}" for i in (0, 1)], axis=1))
    return net("Concat", *reversed(names), axis=1)


STEPS = [
    lambda net, a, b: net.conv(a, channels=(4, 4)),
    lambda net, a, b: net("Relu", a),
    lambda net, a, b: net("Tanh", net("Add", a, b)),
    lambda net, a, b: net("Mul", net("Tanh", a), net("Abs", net.constant(-0.5))),
    lambda net, a, b: net("Reshape", net("Flatten", a), net("Shape", b)),
    lambda net, a, b: net("SequenceAt", net("SequenceConstruct", a, b), 1),
    halves_swapped,
    branch,
    loop,
]


@st.composite
def graphs(draw):
    net, tensors = Net(x=SHAPE, y=SHAPE), ["x", "y"]
    for _ in range(draw(st.integers(3, 30))):
        tensors.append(draw(st.sampled_from(STEPS))(net, tensors[-1], draw(st.sampled_from(tensors))))
    model = net.model(*dict.fromkeys([tensors[-1], draw(st.sampled_from(tensors[2:]))]))
    sample = {name: net.random.normal(size=SHAPE).astype("f") for name in "xy"}
    return tidy(model, Path()), tensors[2:], sample


@seeded
@given(graphs(), st.data())
def test_a_subgraph_between_any_cut_and_any_outputs_gives_the_whole_models_tensors(graph, data):
    model, tensors, sample = graph
    whole = sample | OrtSession(showing(model, tensors)).run(sample)
    cut, outputs = (data.draw(st.lists(st.sampled_from(tensors), min_size=least, unique=True)) for least in (0, 1))
    subgraph = Extractor(model).extract(outputs, set(cut) - set(outputs))
    declare_inputs(subgraph, whole)
    for name, values in OrtSession(subgraph).run(whole).items():
        np.testing.assert_allclose(values, whole[name], atol=1e-5)


@seeded
@given(graphs(), st.data())
def test_segments_with_edits_give_what_the_whole_edited_model_gives(graph, data):
    model, tensors, sample = graph
    edits = [
        Quantize(name, QuantParams((0.37,), (128,), 8, False))
        for name in data.draw(st.sets(st.sampled_from(tensors)).map(sorted))
    ]
    simulator, edited = Simulator(model, {}), onnx.ModelProto()
    edited.CopyFrom(model)
    apply_edits(edited, edits, {})
    outputs = simulator.run(simulator.place(edits), simulator.float_pass(sample))
    assert all(map(np.array_equal, outputs, simulator.run(simulator.place(edits), sample)))  # with no float pass
    for got, expected in zip(outputs, OrtSession(edited).run(sample).values(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_probe_runs_no_segment_before_its_first_edit():
    net, x = Net(x=[1, 8, 4, 4]), "x"
    for _ in range(64):
        x = net.conv(x)
    simulator = Simulator(net.model(x), {})
    floats = simulator.float_pass({"x": np.ones([1, 8, 4, 4], "f")})
    last_cut = {
        name: values * (1 if name in simulator.segments[-1].inputs else np.nan) for name, values in floats.items()
    }
    (output,) = simulator.run(simulator.place([Quantize(x, QuantParams((0.01,), (0,), 16, True))]), last_cut)
    assert len(simulator.segments) > 4
    np.testing.assert_allclose(output, floats[x], atol=0.005)


def test_the_cache_stays_within_its_budget_and_keeps_what_was_used_last():
    cache, made = Budgeted(10), []
    for key in "abacab":
        cache.get(key, lambda key=key: made.append(key), lambda _: 4)
        assert cache.used <= 10
    assert made == ["a", "b", "c", "b"]


def test_simulators_of_one_graph_each_use_their_own_swaps():
    net = Net(x=[1, 4])
    gain = net("Identity", np.ones(4, "f"))
    shared = Simulator(net.model(net("Mul", "x", gain)), {})
    for value in (2, 3, 2):
        own = shared.with_swaps(str(value), {gain: np.full(4, value, "f")})
        floats = own.float_pass({"x": np.ones((1, 4), "f")})
        assert (own.run(own.place([Swap(gain)]), floats)[0] == value).all() and (own.run({}, floats)[0] == 1).all()
