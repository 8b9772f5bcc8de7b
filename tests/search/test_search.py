"""Plant a fault, and demand the answer."""

from itertools import product

import numpy as np
import onnx
import pytest

from jobs import run_inline
from models import Net, chain, change, make_twins, residual
from qbisect.diagnose.bisection import Bisection
from qbisect.evaluate.executor import TASK_INFERENCES, share_out
from qbisect.evaluate.shares import mean_share, typical_share
from qbisect.metrics import metric_named
from qbisect.metrics.parts import Part
from qbisect.metrics.scoring import Scorer
from qbisect.search import frontier
from qbisect.search.trials import is_clearly_worse
from scores import culprits, held_out

LAYERS = 100


@pytest.mark.parametrize(("seed", "pattern"), list(enumerate(["one", "several", "adjacent", "several"])))
def test_planted_scales_are_the_top_culprits_and_the_whole_plan(tmp_path, seed, pattern):
    quants, random = make_twins(tmp_path, chain(LAYERS, seed)), np.random.default_rng(seed)
    first = int(random.integers(LAYERS - 4))
    faults = {
        "one": [first],
        "several": random.choice(LAYERS - 1, 3, replace=False),
        "adjacent": range(first, first + 3),
    }
    # Unequal, or a neighbour with the same coarse step would pass the values on as they are.
    for layer, factor in zip(faults[pattern], (40, 46, 52), strict=False):
        quants.rescale(f"layer_{layer}_out", factor)
    result = run_inline(**quants.options(metric="sqnr", goal=17))
    planted = {f"layer_{layer}" for layer in faults[pattern]}
    assert culprits(result, len(planted)) == {(node, "rounding") for node in planted}
    assert {override["node"] for override in result["overrides"]} == planted
    assert result["verdict"] == "fixed"
    assert result["work"]["probes"] <= 80
    assert result["budget"]["spread"] == "concentrated"


@pytest.mark.parametrize("seed", range(3))
def test_a_model_without_a_fault_is_healthy(tmp_path, seed):
    result = run_inline(**make_twins(tmp_path, chain(6, seed)).options())
    assert (result["verdict"], result["overrides"], result["culprits"]) == ("healthy", [], [])
    assert "outside these files" in result["advice"][0]


def test_error_that_is_spread_is_called_so(tmp_path):
    result = run_inline(**make_twins(tmp_path, chain(40)).options(recover=0.8))
    assert result["budget"]["spread"] == "spread"
    assert max(result["budget"]["shares"], key=result["budget"]["shares"].get) == "rounding"
    assert result["gap_closed"]["value"] > 0.7


def test_a_bad_scale_at_the_input_is_a_culprit_and_no_misfit(tmp_path):
    quants = make_twins(tmp_path, chain(8))
    quants.rescale("x", 60)
    assert culprits(run_inline(**quants.options())) == {("x", "rounding")}


def test_clipping_is_named_and_only_a_wider_range_cures_it(tmp_path):
    quants = make_twins(tmp_path, chain(12))
    quants.rescale("layer_5_out", 0.25)
    plain = run_inline(**quants.options(remedies="int16"))
    assert (plain["verdict"], culprits(plain)) == ("out_of_reach", {("layer_5", "clipping")})
    assert plain["budget"]["shares"]["clipping"] > 0.9
    widened = run_inline(**quants.options(remedies="int16,range"))
    assert widened["verdict"] == "fixed"
    assert ("layer_5", "range") in {(override["node"], override["remedy"]) for override in widened["overrides"]}
    assert held_out(widened, "plan") > held_out(plain, "all_int16") + 10


def test_coarse_weights_are_named_and_only_finer_ones_cure_them(tmp_path):
    quants = make_twins(tmp_path, chain(12))
    quants.coarsen_weights("layer_7", 50)
    plain = run_inline(**quants.options(remedies="int16"))
    assert (plain["verdict"], culprits(plain)) == ("out_of_reach", {("layer_7", "weights")})
    raised = run_inline(**quants.options(remedies="int16,weights"))
    assert raised["verdict"] == "fixed"
    assert held_out(raised, "plan") > held_out(raised, "all_int16") + 10


def boxes_and_scores():
    net = Net(x=[1, 8, 8, 8])
    features = net.conv("x")
    boxes, scores = net.conv(features, "boxes", gain=500), net("Sigmoid", net.conv(features, gain=3), name="scores")
    return net.model(net("Concat", boxes, scores, axis=1, name="join"))


def test_a_shared_scale_is_named_with_its_tensors_though_pooled_sqnr_is_high(tmp_path):
    quants = make_twins(tmp_path, boxes_and_scores())
    result = run_inline(**quants.options())
    assert (result["verdict"], culprits(result)) == ("fixed", {("join", "shared_scale")})
    ranges = {operand["tensor"]: operand["range"][1] for operand in result["culprits"][0]["operands"]}
    assert ranges["boxes_out"] > 100 and ranges["scores_out"] <= 1
    pooled = run_inline(**quants.options(metric="sqnr", goal=30))
    assert pooled["verdict"] == "out_of_reach" and "hides a ruined part" in pooled["summary"]


def test_heads_that_share_a_scale_through_nested_concats_are_one_culprit(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    heads = []
    for gain, rows in ((500, 1), (499.9, 8)):  # the head with the widest range has the fewest scores
        features = net("Slice", net.conv("x"), [0], [rows], [2])
        parts = net("Mul", net("Sign", features), float(gain)), net("Sigmoid", features)
        heads.append(net("Concat", *parts, axis=1))
    result = run_inline(**make_twins(tmp_path, net.model(net("Concat", *heads, axis=2, name="all"))).options())
    assert culprits(result) == {("all", "shared_scale")}


def test_a_bad_scale_on_a_concat_is_rounding_and_no_shared_scale(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    joined = net("Concat", net.conv("x", gain=5), net.conv("x"), axis=1, name="join")
    quants = make_twins(tmp_path, net.model(net.conv(joined, channels=(16, 8))))
    quants.rescale("join_out", 30)
    assert culprits(run_inline(**quants.options())) == {("join", "rounding")}


def test_a_goal_beyond_all_int16_still_gets_culprits_and_a_plan(tmp_path):
    quants = make_twins(tmp_path, chain(12))
    quants.rescale("layer_3_out", 40)
    result = run_inline(**quants.options(goal=120))
    assert (result["verdict"], culprits(result)) == ("out_of_reach", {("layer_3", "rounding")})
    assert "layer_3" in {override["node"] for override in result["overrides"]}


@pytest.mark.parametrize("wrong", [lambda x: x * 255, lambda x: x / 255, lambda x: (x - 0.45) / 0.225])
def test_samples_in_another_scale_are_not_quantization(tmp_path, wrong):
    quants = make_twins(tmp_path, residual())
    np.save(tmp_path / "wrong.npy", np.stack([wrong(feed["x"]) for feed in quants.feeds]))
    result = run_inline(**quants.options(samples=tmp_path / "wrong.npy"))
    assert (result["verdict"], result["overrides"]) == ("not_quantization", [])
    assert "do not fit" in result["summary"]


# Rescaled weights are found, as equalisation rescales them too, and the outputs then give the difference away.
@pytest.mark.parametrize(("retrain", "found"), [(lambda w: w[::-1], 5), (lambda w: w * np.float32(1.3), 6)])
def test_another_checkpoint_is_not_quantization(tmp_path, retrain, found):
    quants = make_twins(tmp_path, chain(6))
    model = onnx.load(quants.float_model)
    change(model, "constant_4", retrain)
    onnx.save(model, quants.float_model)
    result = run_inline(**quants.options())
    assert result["verdict"] == "not_quantization"
    assert result["alignment"]["weights_found"] == found


def test_the_plan_does_not_depend_on_how_work_is_shared_out(tmp_path):
    quants = make_twins(tmp_path, chain(24))
    one, many = (
        run_inline(**quants.options(workers=count, recover=0.6, output=tmp_path / f"{count}")) for count in (1, 7)
    )
    assert one["overrides"] and one["overrides"] == many["overrides"]


def test_a_second_run_repeats_nothing_and_a_changed_input_reuses_nothing_stale(tmp_path):
    quants = make_twins(tmp_path, chain(12))
    quants.rescale("layer_3_out", 40)
    first, again = run_inline(**quants.options()), run_inline(**quants.options())
    assert (again["work"]["inferences"], again["overrides"]) == (0, first["overrides"])
    quants.rescale("layer_3_out", 1 / 40)
    quants.rescale("layer_8_out", 40)
    np.savez(quants.samples / "0.npz", x=quants.feeds[0]["x"][:, ::-1])
    resumed, fresh = run_inline(**quants.options()), run_inline(**quants.options(output=tmp_path / "fresh"))
    assert culprits(resumed) == {("layer_8", "rounding")}
    assert resumed["scores"] == fresh["scores"]


def test_bisection_needs_few_more_probes_for_ten_times_the_items():
    def probes_for(count):
        faults, asked = {count // 7, count // 2, count - 3}, []

        def probe(windows, effort):
            asked.extend(windows)
            return [sum(1 if item in faults else 0.1 / count for item in window) for window in windows]

        bisection = Bisection(count, probe)
        bisection.resolve(0.1)
        assert {item for item, error in bisection.singles.items() if error == 1} == faults
        return len(asked)

    assert probes_for(2000) <= 2 * probes_for(200) <= 100


def test_spread_error_takes_a_bounded_number_of_probes_and_hides_no_fault():
    def probes_for(count):
        asked = []

        def probe(windows, effort):
            asked.extend(windows)
            return [len(window) / count + 0.05 * (count // 3 in window) for window in windows]

        bisection = Bisection(count, probe)
        bisection.resolve(0.1)
        assert bisection.singles[count // 3] > 0.05
        return len(asked)

    assert probes_for(20_000) < 1.1 * probes_for(2000) < 500


@pytest.mark.parametrize("guess", [1, 7, 30, 100])
def test_the_frontier_finds_the_shortest_passing_prefix_from_any_guess(guess):
    assert 30 <= frontier.shortest(lambda length: length >= 30, guess, 100) <= 33


@pytest.mark.parametrize("guess", [20, 48, 60, 100])
def test_a_long_plan_is_found_from_few_scores_that_scatter(guess):
    luck, asked = np.random.default_rng(guess).normal(0, 0.03, 101), []

    def score(length):
        asked.append(length)
        return np.log(length) + luck[length]

    assert 46 <= frontier.smoothed(score, np.log(50), guess, 100) <= 54
    assert len(asked) <= (3 if 40 < guess < 65 else 6)


@pytest.mark.parametrize(("goal", "length"), [(-1, 1), (99, 100)])
def test_a_long_plan_stays_within_the_order(goal, length):
    assert frontier.smoothed(np.log, goal, 30, 100) == length


def test_one_tipped_output_hardly_moves_a_share_and_a_fault_in_one_sample_does():
    whole, small = np.ones(4), np.full(4, 0.001)
    assert typical_share(small, whole, 1) == pytest.approx(0.001)
    tipped = small + np.eye(4)[0] / 10
    assert typical_share(tipped, whole, 1) < mean_share(tipped, whole, 1) / 5
    assert typical_share(np.array([99.0, 0, 0, 0]), np.array([100.0, 1, 1, 1]), 26) > 0.4


@pytest.mark.parametrize(("tipped", "others", "worse"), [(12, 1, False), (40, 1, True), (1.3, 1.3, True)])
def test_a_build_is_faulty_only_beyond_the_luck_of_one_sample(tipped, others, worse):
    def rows(noise):
        table = np.array([[0, np.nan, each, 1, 0] for each in noise])
        return Scorer(metric_named("sqnr"), (Part("y", 0, None, ((0, 1),), 1.0),)).rows(table)

    assert is_clearly_worse(metric_named("sqnr"), rows([tipped] + [others] * 23), rows(np.ones(24)), 1.2) == worse


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 64])
@pytest.mark.parametrize(("probes", "samples"), [(1, 1), (1, 200), (3, 24), (5, 4), (41, 4)])
def test_tasks_hold_each_inference_once_and_occupy_the_workers(workers, probes, samples):
    tasks = list(share_out(range(probes), range(samples), workers))
    inferences = [(probe, sample) for some, these in tasks for probe in some for sample in these]
    assert sorted(inferences) == list(product(range(probes), range(samples)))
    assert len(tasks) >= min(workers, probes * samples)
    assert max(len(some) * len(these) for some, these in tasks) < 2 * TASK_INFERENCES


def test_the_frontier_does_not_trust_a_lucky_prefix():
    assert frontier.shortest(lambda length: length == 8 or length >= 40, 8, 100) >= 40


def test_an_outlier_among_the_calibration_samples_is_quantizations_own_fault(tmp_path):
    feeds = [{"x": sample} for sample in np.random.default_rng(0).normal(size=(16, 1, 8, 8, 8)).astype("f")]
    feeds[1]["x"][0, 0, 0, 0] = 300
    assert run_inline(**make_twins(tmp_path, chain(3), feeds).options())["verdict"] == "fixed"


@pytest.mark.parametrize(("factor", "verdict"), [(255, "not_quantization"), (0.15, "out_of_reach"), (0.9, "healthy")])
def test_held_out_samples_can_overturn_healthy(tmp_path, factor, verdict):
    quants = make_twins(tmp_path, chain(4))
    np.save(tmp_path / "held.npy", np.stack([feed["x"][:, ::-1] * factor for feed in quants.feeds]))
    result = run_inline(**quants.options(holdout=tmp_path / "held.npy"))
    assert result["verdict"] == verdict


def test_a_share_of_the_gap_does_not_stop_while_a_curable_model_is_broken(tmp_path):
    quants = make_twins(tmp_path, chain(12))
    for layer, factor in enumerate((100, 80, 60, 45), 3):
        quants.rescale(f"layer_{layer}_out", factor)
    result = run_inline(**quants.options(metric="cosine", recover=0.3))
    assert result["verdict"] == "fixed" and held_out(result, "plan") > 0.94
