"""A "Yes" needs evidence, and a "No" leads somewhere."""

import shlex
import shutil

import numpy as np
import onnx
import pytest

from jobs import qbisect, run_inline
from models import Net, chain, change, make_twins
from qbisect import InputError
from qbisect.search.drops import Drop, deciding
from qbisect.search.search import Search
from scores import as_run, held_out, shipped_db


def deciding_drop(result):
    return [drop for drop in result["drops"] if drop["decides"]][-1]


@pytest.fixture
def faulty(tmp_path):
    quants = make_twins(tmp_path, chain(6))
    for layer, factor in ((1, 40), (3, 12), (4, 5)):
        quants.rescale(f"layer_{layer}_out", factor)
    return quants


def test_a_larger_drop_buys_a_cheaper_plan_and_each_bound_is_within_its_limit(faulty):
    sizes = []
    for most in (0.01, 0.1, 0.6):
        result = run_inline(**faulty.options(max_drop=most))
        assert (result["verdict"], result["ship"], result["metric"]["max_drop"]) == ("fixed", "yes", most)
        assert deciding_drop(result)["interval"][1] <= most
        sizes.append(len(result["overrides"]))
    assert sizes == [3, 2, 1]


def test_each_option_that_a_no_names_gets_a_yes(faulty):
    faulty.coarsen_weights("layer_2", 12)
    result = run_inline(**faulty.options(remedies="int16"))
    assert (result["verdict"], result["ship"]) == ("out_of_reach", "no")
    drops = [each["drop"] for each in result["alternatives"]]
    assert result["alternatives"][0]["model"] == "int8" and drops == sorted(drops, reverse=True)
    options = [shlex.split(each["option"]) for each in result["alternatives"] if each["option"]]
    assert len(options) > 1
    for _, most in options:
        assert run_inline(**faulty.options(remedies="int16", max_drop=most))["ship"] == "yes"


def test_samples_that_cannot_settle_it_say_how_many_would(tmp_path):
    quants = make_twins(tmp_path, chain(3))
    drop = deciding_drop(run_inline(**quants.options()))
    result = run_inline(**quants.options(remedies="none", max_drop=(drop["value"] + drop["interval"][1]) / 2))
    assert (result["verdict"], result["ship"]) == ("out_of_reach", "not_yet")
    assert "cannot settle" in result["summary"] and "test samples would settle it" in result["advice"][0]


@pytest.mark.parametrize("metric", ["sqnr", "auto"])
@pytest.mark.parametrize(("missed_db", "ship"), [(0.01, "not_yet"), (3, "no")])
def test_a_missed_goal_is_a_no_only_beyond_chance(tmp_path, metric, missed_db, ship):
    quants = make_twins(tmp_path, chain(3))
    scores = run_inline(**quants.options(metric=metric))["scores"]
    goal = min(score["value"] for score in scores) + missed_db
    result = run_inline(**quants.options(metric=metric, remedies="none", goal=goal))
    assert (result["verdict"], result["ship"]) == ("out_of_reach", ship)
    assert ("may be chance" in result["summary"]) == ("--holdout" in result["advice"][0]) == (ship == "not_yet")


@pytest.mark.parametrize(("count", "ship"), [(0, "yes"), (1, "not_yet"), (8, "no")])
def test_a_missed_share_of_the_gap_is_a_no_only_beyond_chance(tmp_path, count, ship):
    """The plan leaves a coarse quantizer on the second channel in int8. `count` held-out samples use that channel."""
    net = Net(x=[1, 2, 16, 16])
    halves = (net("Conv", "x", np.eye(2, dtype="f")[[at], :, None, None], name=f"half_{at}") for at in (0, 1))
    frames = np.random.default_rng(0).uniform(-1, 1, (24, 1, 2, 16, 16)).astype("f")
    quants = make_twins(tmp_path, net.model(net("Add", *halves)), [{"x": x} for x in frames])
    quants.rescale("half_0_out", 60)
    quants.rescale("half_1_out", 40)
    frames[: 24 - count, :, 1] = 0
    np.save(tmp_path / "searched.npy", frames[:16])
    np.save(tmp_path / "held.npy", frames[16:])
    samples = {"samples": tmp_path / "searched.npy", "holdout": tmp_path / "held.npy"}
    result = run_inline(**quants.options(**samples, metric="sqnr", remedies="int16", recover=0.5))
    assert (result["ship"], result["plan"]["quantizers"]) == (ship, 1), result["summary"]
    assert ("misses the goal" in result["summary"]) == bool(count)


def test_a_lucky_test_gets_no_yes_where_the_samples_of_the_search_speak_against_it(tmp_path):
    """Two of the search's samples clip, and no held-out one does."""
    frames = np.random.default_rng(0).uniform(-1, 1, (24, 1, 8, 8, 8)).astype("f")
    quants = make_twins(tmp_path, chain(2), [{"x": x} for x in frames])
    quants.rescale("layer_0_out", 40)
    frames[[2, 9], ..., :2, :] *= 1.5
    np.save(tmp_path / "searched.npy", frames[:16])
    np.save(tmp_path / "held.npy", frames[16:])
    options = quants.options(samples=tmp_path / "searched.npy", holdout=tmp_path / "held.npy", remedies="int16")
    close, easy = (run_inline(**options, max_drop=most) for most in (0.04, 0.2))
    assert (easy["ship"], deciding_drop(easy)["samples"]) == ("yes", "holdout")
    assert close["overrides"] == easy["overrides"] and deciding_drop(easy)["interval"][1] < 0.001
    assert (close["ship"], deciding_drop(close)["samples"]) == ("not_yet", "search_and_holdout")


@pytest.mark.parametrize(("clipped", "ship"), [(1, "not_yet"), (16, "no")])
def test_a_drop_that_only_the_search_shows_is_a_no_only_beyond_chance(tmp_path, clipped, ship):
    frames = np.random.default_rng(0).uniform(-1, 1, (24, 1, 8, 8, 8)).astype("f")
    quants = make_twins(tmp_path, chain(2), [{"x": x} for x in frames])
    frames[:clipped, ..., :2, :] *= 1.5
    np.save(tmp_path / "searched.npy", frames[:16])
    np.save(tmp_path / "held.npy", frames[16:])
    samples = {"samples": tmp_path / "searched.npy", "holdout": tmp_path / "held.npy"}
    result = run_inline(**quants.options(**samples, remedies="none", max_drop=0.005))
    assert result["ship"] == ship and "On the search's samples the drop is" in result["summary"]


def test_a_rare_sample_that_the_search_leaves_out_is_seen_and_cured(tmp_path):
    feeds = [{"x": x} for x in np.random.default_rng(0).uniform(-1, 1, (300, 1, 8, 8, 8)).astype("f")]
    quants = make_twins(tmp_path, chain(2), feeds)
    assert run_inline(**quants.options())["verdict"] == "healthy"
    rare = {"x": feeds[0]["x"][:, ::-1].copy()}
    rare["x"][..., 3, :] *= 4
    np.savez(quants.samples / "101.npz", **rare)
    assert run_inline(**quants.options(remedies="none"))["verdict"] == "out_of_reach"
    run_inline(**quants.options())
    assert shipped_db(quants, [rare]) > 25


def test_ranges_that_the_held_out_samples_set_are_charged_for_the_clipping_of_new_ones(tmp_path):
    """Each sample has a louder peak than the last, so the last one, which is held out, sets the ranges."""
    feeds = [{"x": x} for x in np.random.default_rng(0).uniform(-1, 1, (16, 1, 8, 8, 8)).astype("f")]
    feeds[-1]["x"][..., :2, :] *= 2
    quants = make_twins(tmp_path, chain(1), feeds)
    result = run_inline(**quants.options(remedies="none"))
    assert held_out(result, "int8") > 32 and result["verdict"] == "out_of_reach"


@pytest.mark.parametrize(
    ("estimate", "labels", "source"),
    [
        ((0.002, 0.001, 0.003), (0.35, 0.2, 0.5), "labels"),
        ((0.002, 0.001, 0.003), (0.04, -0.02, 0.1), "labels"),
        ((0.002, 0.001, 0.003), (0.0, 0.0, 0.06), "estimate"),
        ((0.05, 0.04, 0.06), (0.0, 0.0, 0.06), "estimate"),
        ((0.05, 0.04, 0.06), (0.001, -0.002, 0.006), "labels"),
    ],
)
def test_labels_decide_unless_they_are_too_few_to_prove_a_yes(estimate, labels, source):
    assert deciding(Drop(*estimate, 50), Drop(*labels, 50, "labels"), 0.01).source == source


@pytest.mark.parametrize("goal", [{}, {"metric": "sqnr", "goal": 20}])
def test_a_drop_on_the_labels_is_never_overruled(tmp_path, goal):
    """The two first classes are a near tie that float always gets right, and that int8 cannot tell apart."""
    random, net = np.random.default_rng(0), Net(x=[1, 6])
    frames = random.uniform(-8, 0, (96, 1, 6)).astype("f")
    frames[:, 0, :2] = random.uniform(6, 8, (96, 1)) + random.choice([-0.004, 0.004], (96, 1)) * [0, 1]
    quants = make_twins(tmp_path, net.model(net("MatMul", "x", np.eye(6))), [{"x": frame} for frame in frames])
    labels = as_run(quants.float_model, quants.feeds).argmax(axis=-1).ravel()
    (tmp_path / "labels.csv").write_text("".join(f"{at}.npz,{label}\n" for at, label in enumerate(labels)))
    result = run_inline(**quants.options(labels=tmp_path / "labels.csv", remedies="none", **goal))
    assert result["ship"] == "no" and "On your labels" in result["summary"]
    assert deciding_drop(result)["interval"][0] > 0.1


@pytest.mark.parametrize("target", ["qairt", "aimet", "hb_compile", "qdq"])
def test_a_plan_that_no_compiler_built_exits_0_only_as_a_simulation_that_was_asked_for(faulty, target):
    result, asked = (run_inline(**faulty.options(target=target, **more)) for more in ({}, {"builds": 0}))
    assert (result["verdict"], result["ship"], result["verified"]) == ("out_of_reach", "not_yet", False)
    assert (asked["verdict"], asked["ship"], asked["verified"]) == ("fixed", "not_yet", False)
    assert result["overrides"] == asked["overrides"] != []


def test_kept_nodes_are_float_in_the_file(tmp_path):
    quants = make_twins(tmp_path, chain(4, names={2: "head/a", 3: "head/b"}))
    assert run_inline(**quants.options(keep_float=["head/*"]))["verdict"] == "fixed"
    graph = onnx.load(tmp_path / "out/mixed.onnx").graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    reads = {node.name: dequantized.intersection(node.input[:2]) for node in graph.node if node.op_type == "Conv"}
    assert [name for name, inputs in reads.items() if not inputs] == ["head/a", "head/b"]
    with pytest.raises(InputError, match=r"no node has such a name.*head/a"):
        run_inline(**quants.options(keep_float=["head_a"]))


def retrained(folder, factors):
    model = chain(6)
    change(model, "constant_4", lambda weights: weights[::-1])
    quants = make_twins(folder, model)
    for layer, factor in factors:
        quants.rescale(f"layer_{layer}_out", factor)
    return quants


def test_an_earlier_plan_that_still_works_is_confirmed_with_no_search(faulty, tmp_path):
    first = run_inline(**faulty.options())
    quants = retrained(tmp_path / "new", ((1, 40), (3, 12), (4, 5)))
    again = run_inline(**quants.options(start_from=tmp_path / "out"))
    assert again["verdict"] == "fixed" and shipped_db(quants) > 30
    assert [each["node"] for each in again["overrides"]] == [each["node"] for each in first["overrides"]]
    assert again["work"]["probes"] < first["work"]["probes"] / 3


def test_an_earlier_plan_that_no_longer_works_leads_to_a_search(faulty, tmp_path):
    run_inline(**faulty.options())
    result = run_inline(**retrained(tmp_path / "new", [(2, 40)]).options(start_from=tmp_path / "out"))
    assert (result["verdict"], [each["node"] for each in result["overrides"]]) == ("fixed", ["layer_2"])


def test_try_adds_to_a_plan_with_new_weights(tmp_path):
    quants = make_twins(tmp_path, chain(5))
    quants.coarsen_weights("layer_2", 6)
    first = run_inline(**quants.options(remedies="least_error,rounding,refit", metric="sqnr", goal=99, workers=1))
    done = qbisect("try", tmp_path / "out", "-o", tmp_path / "tried", "--int16", "layer_1", "--goal", 10)
    assert done.returncode == 0, done.stderr
    shutil.copy(tmp_path / "tried/mixed.onnx", tmp_path / "out/mixed.onnx")
    assert shipped_db(quants) > held_out(first, "plan") > held_out(first, "int8") + 0.2


def test_when_the_time_is_up_the_best_build_so_far_is_judged_and_a_longer_run_goes_on(faulty, monkeypatch):
    def diagnose(search):
        search.trials.evaluator.executor.deadline = 0
        real(search)

    real, options = Search._diagnose, faulty.options(time_limit="1h", remedies="all", metric="sqnr", goal=40)
    with monkeypatch.context() as patch:
        patch.setattr(Search, "_diagnose", diagnose)
        short = run_inline(**options)
    assert short["verdict"] == "out_of_reach" and "The time ran out" in short["summary"]
    assert shipped_db(faulty) == pytest.approx(held_out(short, "plan"), abs=0.1)
    assert held_out(short, "plan") > held_out(short, "int8") + 10
    longer = run_inline(**options)
    assert longer["verdict"] == "fixed" and longer["work"]["reused"] > 0
