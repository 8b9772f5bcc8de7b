"""Jobs for a CPU. Where a test needs a certain time, each model's time is set by how many of its layers are in int8."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from jobs import run_inline
from models import Net, chain, make_twins
from qbisect import InputError
from qbisect.backends.cpu.toolchain import Timed
from qbisect.backends.emit import emit
from qbisect.evaluate.timing import FASTER, Timing
from qbisect.metrics.scoring import decibels
from qbisect.report.answer import answer
from qbisect.schema import Result
from qbisect_workers.graph.subgraphs import all_nodes
from qbisect_workers.runtimes.sessions import OrtSession, default_options
from qbisect_workers.tasks.timing import BATCH, enough

LAYERS, WIDTH = 8, 128


@pytest.fixture(scope="module")
def quants(tmp_path_factory):
    """One token has huge values before `layer_5`, which no scale for a channel can help."""
    net, x = Net(x=[1, 16, WIDTH]), "x"
    loud = np.r_[300.0, np.ones(15)][:, None]
    for index in range(LAYERS):
        weights = np.linalg.qr(net.random.normal(size=(WIDTH, WIDTH)))[0]
        x = net("MatMul", net("Mul", x, loud) if index == 5 else x, weights, name=f"layer_{index}")
        x = net("Div", x, loud) if index == 5 else x
    return make_twins(tmp_path_factory.mktemp("cpu"), net.model(x))


@pytest.fixture
def clock(monkeypatch):
    def set_to(all_int8, given=1.2):
        def time(self, probe, lines):
            model = onnx.load_from_string(self._evaluator.catalog.read(probe.model))
            count = sum(node.op_type == "MatMulIntegerToFloat" for node in all_nodes(model.graph))
            return Timing(1000.0, (1 - (1 - all_int8) * count / LAYERS if count else given,))

        monkeypatch.setattr(Timed, "time", time)

    return set_to


def run(quants, folder, **options):
    return run_inline(**quants.options(output=folder, target="cpu", metric="sqnr") | options)


def times(result):
    latencies = {speed["model"]: speed["latency_us"] for speed in result["speed"]}
    return {name: latency / latencies["float"] for name, latency in latencies.items()}


def held_out(result, model):
    return next(s["value"] for s in result["scores"] if (s["model"], s["samples"]) == (model, "holdout"))


def shipped_db(quants, folder):
    sessions = [OrtSession(onnx.load(path), default_options()) for path in (quants.float_model, folder / "mixed.onnx")]
    exact, shipped = (np.array([*map(list, (s.run(feed).values() for feed in quants.feeds[3::4]))]) for s in sessions)
    return float(decibels(np.sum(exact**2), np.sum((exact - shipped) ** 2)))


def in_float(result):
    return [override["node"] for override in result["overrides"] if override["remedy"] == "float"]


def test_a_limit_gives_the_most_accurate_plan_within_it(quants, tmp_path, clock):
    clock(0.6)
    results = [run(quants, tmp_path, max_latency=limit, goal=90) for limit in ("0.69x", "0.86x")]
    assert in_float(results[0]) == ["layer_5"]
    assert [times(result)["plan"] for result in results] == pytest.approx([0.65, 0.8], abs=0.051)
    assert held_out(results[1], "plan") > held_out(results[0], "plan") > 28
    assert shipped_db(quants, tmp_path) == pytest.approx(held_out(results[1], "plan"), abs=0.01)
    assert json.loads((tmp_path / "cpu_plan.json").read_text())["layer_5"] == ["float"]
    with pytest.raises(InputError, match="Run again for that target"):
        emit(tmp_path, "ort")


@pytest.mark.parametrize(("limit", "verdict"), [("0.66x", "out_of_reach"), ("0.69x", "fixed")])
def test_a_plan_within_the_clocks_noise_of_the_limit_is_no_fix(quants, tmp_path, clock, limit, verdict):
    clock(0.6)
    assert run(quants, tmp_path, max_latency=limit, goal=25)["verdict"] == verdict


def test_a_goal_gives_the_fastest_plan_that_meets_it(quants, tmp_path, clock):
    clock(0.6)
    results = [run(quants, tmp_path, goal=goal) for goal in (25, 33)]
    assert [result["verdict"] for result in results] == ["fixed", "fixed"]
    assert in_float(results[0]) == ["layer_5"]
    assert times(results[0])["plan"] < times(results[1])["plan"] <= FASTER
    assert shipped_db(quants, tmp_path) >= 33


@pytest.mark.parametrize("options", [{"max_latency": "0.5x"}, {"max_latency": "0.7x", "goal": 60}])
def test_a_missed_limit_or_goal_is_no_fix_but_ships_a_fast_model(quants, tmp_path, clock, options):
    clock(0.6)
    result = run(quants, tmp_path, **options)
    assert result["verdict"] == "out_of_reach"
    assert times(result)["plan"] <= 0.7


@pytest.mark.parametrize(
    ("all_int8", "options"),
    [(1.1, {}), (1.1, {"max_latency": "2x"}), (0.99, {"max_latency": "0.8x"}), (0.6, {"goal": 90})],
)
def test_float_is_the_answer_where_int8_is_no_faster_or_misses_the_goal(quants, tmp_path, clock, all_int8, options):
    clock(all_int8)
    result = run(quants, tmp_path, **options)
    assert result["verdict"] == "out_of_reach" and "Float is the answer" in result["summary"]
    assert len(in_float(result)) == LAYERS and times(result)["plan"] == 1
    assert onnx.load(tmp_path / "mixed.onnx").graph == onnx.load(quants.float_model).graph


def test_a_model_with_no_layer_for_a_plan_is_told_so_and_ships_float(tmp_path, clock):
    clock(0.6, 0.5)
    net = Net(x=[1, 8, 8, 8])
    quants = make_twins(tmp_path, net.model(net("Conv", "x", net.random.normal(size=(8, 1, 3, 3)), group=8)))
    result = run(quants, tmp_path / "out", goal=90)
    assert "This model has no layer that a plan could make faster" in result["summary"]
    assert answer(Result.model_validate(result), Path("out")).about_files == "The float model."


@pytest.mark.parametrize(("given", "verdict"), [(0.8, "healthy"), (1.0, "out_of_reach")])
def test_an_accurate_model_is_healthy_only_if_it_is_faster_than_float(tmp_path, clock, given, verdict):
    clock(0.6, given)
    assert run(make_twins(tmp_path, chain(2)), tmp_path / "out")["verdict"] == verdict


def test_a_float_model_alone_on_the_real_clock_never_ships_a_slower_one(quants, tmp_path):
    result = run(quants, tmp_path, quantized_model=None, max_latency="1s")
    assert times(result)["plan"] <= 1
    assert shipped_db(quants, tmp_path) > 28
    first = onnx.load(tmp_path / "int8.onnx").graph
    assert sum(node.op_type == "QuantizeLinear" for node in first.node) == LAYERS
    again = run(quants, tmp_path, quantized_model=None, max_latency="1s")
    assert again["speed"] == result["speed"]


def test_the_ort_target_shows_times_and_points_to_cpu_when_its_plan_is_slower(quants, tmp_path):
    result = run_inline(**quants.options(output=tmp_path))
    assert list(times(result)) == ["float", "int8", "plan"]
    assert any("--target cpu" in note for note in result["notes"]) == (times(result)["plan"] > 1 / FASTER)


def test_a_race_goes_on_only_while_it_is_close():
    random = np.random.default_rng(0)

    def rounds(ratio):
        seconds = np.array([0.02, 0.02 * ratio]) * random.lognormal(0, 0.05, (1024, 2))
        return next(count for count in range(0, 1024, BATCH) if enough(seconds[:count], [0.85]))

    counts = [rounds(ratio) for ratio in (0.5, 0.82, 0.85)]
    assert counts[0] == BATCH and all(a < b for a, b in pairwise(counts))


def test_a_classifier_that_may_agree_by_luck_gets_a_plan_that_needs_none(tmp_path, clock):
    """One large channel leaves about 0.25 of error in the first class's lead, which is not much larger."""
    clock(0.2, given=0.9)
    width = 1024  # so that smoothing pays
    net = Net(x=[1, width])
    frames = np.zeros((32, 1, width), "f")
    frames[:, 0, :3] = net.random.uniform(2, 4, (32, 1)) * [1, 1, 0] + np.linspace([0.55, 0, 128], [1.05, 0, 128], 32)
    model = net.model(net("MatMul", "x", np.diag(np.arange(width) < 2) * 1.0))
    quants = make_twins(tmp_path, model, [{"x": frame} for frame in frames])
    alone, planned = (run(quants, tmp_path / name, metric="top1", remedies=name) for name in ("none", "all"))
    assert (alone["verdict"], planned["verdict"]) == ("out_of_reach", "fixed")
    assert shipped_db(quants, tmp_path / "all") > 30


def test_both_branches_of_a_merged_model_share_their_int8_weights(tmp_path, clock):
    clock(0.6)
    net = Net(x=[1, 16, WIDTH])
    weights = [net.constant(np.linalg.qr(net.random.normal(size=(WIDTH, WIDTH)))[0]) for _ in range(3)]
    names = ["x", "a", "b", "y"]
    nodes = [
        helper.make_node("MatMul", [names[at], name], [names[at + 1]], f"layer_{at}") for at, name in enumerate(weights)
    ]
    branch = helper.make_graph(nodes, "branch", [], [helper.make_tensor_value_info("y", 1, [1, 16, WIDTH])])
    model = net.model(
        net("If", net("Greater", net("ReduceSum", "x", keepdims=0), 0.0), then_branch=branch, else_branch=branch)
    )
    quants = make_twins(tmp_path, model)
    result = run(quants, tmp_path / "out", quantized_model=None, goal=30)
    graph = onnx.load(tmp_path / "out/mixed.onnx").graph
    assert result["verdict"] == "fixed" and shipped_db(quants, tmp_path / "out") > 30
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in all_nodes(graph)) == 6
    assert sum(tensor.dims == [WIDTH, WIDTH] for tensor in graph.initializer) == 3
