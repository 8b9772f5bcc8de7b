"""Faults that int16 cannot cure: each gets its cause, and a model that holds in a default session."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnxruntime.quantization import QuantType

from jobs import run_inline
from models import Net, chain, change, make_twins
from scores import as_run, culprits, held_out, outputs_of, shipped_db, sqnr_db


def assert_cured(quants, cause, remedy, least_db=27, **options):
    result = run_inline(**quants.options(**options))
    assert (result["verdict"], result["culprits"][0]["cause"]) == ("fixed", cause)
    assert remedy in {change["remedy"] for change in result["changes"]}
    assert result["culprits"][0]["in_plan"]
    assert shipped_db(quants) > least_db
    assert held_out(result, "plan") < shipped_db(quants) + 1
    return result


def attention(mask, form):
    """Two blocks that share one mask, which an input selects."""
    net = Net(x=[1, 8, 8, 8], kept=[1, 1, 1, 8])
    hidden, x = net("Mul", net("Sub", 1.0, "kept"), abs(mask) if form == "sub" else mask), "x"
    for block in range(2):
        logits = net.conv(x, gain=3)
        if form == "where":
            masked = net("Where", net("Greater", "kept", 0.5), logits, mask, name=f"masking_{block}")
        else:
            masked = net(form.title(), logits, hidden, name=f"masking_{block}")
        weights = net("Softmax", net("Reshape", net("Mul", masked, 0.5), [1, 8, 8, 8]), axis=-1)
        x = net("Add", x, net.conv(weights, gain=4))
    random = np.random.default_rng(0)
    lengths = random.integers(3, 9, 32)
    feeds = [
        {
            "x": random.uniform(-1, 1, (1, 8, 8, 8)).astype("f"),
            "kept": (np.arange(8) < n).reshape(1, 1, 1, 8).astype("f"),
        }
        for n in lengths
    ]
    return net.model(x), feeds


@pytest.mark.parametrize(("mask", "form"), [(-3.4e38, "add"), (-1e4, "sub"), (-1e9, "where")])
def test_a_huge_attention_mask_is_cut_to_a_small_one(tmp_path, mask, form):
    result = assert_cured(make_twins(tmp_path, *attention(mask, form)), "mask", "mask")
    assert not any(override["bits"] > 16 for override in result["overrides"])


def test_int16_alone_cannot_cure_a_mask_and_says_what_can(tmp_path):
    result = run_inline(**make_twins(tmp_path, *attention(-1e9, "add")).options(remedies="int16"))
    assert result["verdict"] == "out_of_reach"
    assert "add mask to --remedies" in result["advice"][0]


def test_energies_before_a_log_stay_in_float(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    waves = net.conv("x")
    energy = net("Add", net("Mul", waves, waves, name="energy"), 1e-9)
    model, random = net.model(net.conv(net("Log", energy))), np.random.default_rng(0)
    loudness = 10 ** random.uniform(-2, 0, (32, 1, 1, 8, 8))
    feeds = [{"x": x} for x in (random.uniform(-1, 1, (32, 1, 8, 8, 8)) * loudness).astype("f")]
    result = assert_cured(make_twins(tmp_path, model, feeds), "dynamic_range", "float", least_db=20)
    assert ("energy", 32) in {(override["node"], override["bits"]) for override in result["overrides"]}


@pytest.mark.parametrize("factor", [0, 1e-7])
def test_a_tensor_without_a_range_gets_one_in_8_bits(tmp_path, factor):
    quants = make_twins(tmp_path, chain(4))
    quants.rescale("layer_1_out", factor)
    result = assert_cured(quants, "bad_range", "range")
    assert [(o["node"], o["bits"]) for o in result["overrides"]] == [("layer_1", 8)]


def zero_in_calibration(tmp_path, recall):
    net = Net(x=[1, 8, 8, 8], memory=[1, 8, 8, 8])
    model, random = net.model(net.conv(net("Add", net.conv("x"), recall(net)))), np.random.default_rng(0)
    feeds = [{"x": x, "memory": 3 * m} for x, m in random.uniform(-1, 1, (32, 2, 1, 8, 8, 8)).astype("f")]
    quants = make_twins(tmp_path, model, [feed | {"memory": 0 * feed["memory"]} for feed in feeds])
    quants.feeds = feeds
    for index, feed in enumerate(feeds):
        np.savez(quants.samples / f"{index}.npz", **feed)
    return quants


def test_an_input_that_was_zero_in_calibration_is_repaired_with_what_it_feeds(tmp_path):
    quants = zero_in_calibration(tmp_path, lambda net: "memory")
    assert culprits(assert_cured(quants, "bad_range", "range")) == {("memory", "bad_range")}


@pytest.mark.parametrize("scale", [1, 2**-23, 0.01 / 255])
def test_a_layer_that_was_zero_with_its_input_is_no_sign_of_wrong_samples(tmp_path, scale):
    quants = zero_in_calibration(tmp_path, lambda net: net("MatMul", "memory", np.eye(8)[::-1], name="recall"))
    quants.rescale("memory", scale)
    quants.rescale("recall_out", scale)
    assert {o["node"] for o in assert_cured(quants, "bad_range", "range")["overrides"]} >= {"memory", "recall"}


def test_a_relu_that_was_deleted_for_a_range_that_does_not_clamp_comes_back(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    dead = net("Relu", net("Conv", "x", np.eye(8).reshape(8, 8, 1, 1), np.full(8, -3.0)))
    model = net.model(net.conv(net("Concat", net.conv("x"), dead, axis=1), channels=(16, 8)))
    assert_cured(make_twins(tmp_path, model, activation_type=QuantType.QInt8, reduce_range=True), "bad_range", "range")


def test_a_fault_is_named_beside_one_that_ruins_the_model(tmp_path):
    quants = make_twins(tmp_path, chain(4))
    quants.rescale("layer_0_out", 0)
    quants.rescale("layer_2_out", 11)
    named = {(c["node"], c["cause"]): c["share"] for c in assert_cured(quants, "bad_range", "range")["culprits"]}
    assert named["layer_2", "rounding"] < 0.01


def test_float_is_not_chosen_where_int16_will_do(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    correction = net.conv(net("Tanh", net.conv("x", gain=2)), gain=0.004)
    result = run_inline(**make_twins(tmp_path, net.model(net("Add", "x", correction))).options())
    assert (result["verdict"], {override["bits"] for override in result["overrides"]}) == ("fixed", {16})


def test_a_mask_before_a_spelt_out_softmax_is_cut_too(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    masked = net("Add", net.conv("x", gain=3), np.triu(np.full((8, 8), -1e9), 1))
    powers = net("Exp", net("Sub", masked, net("ReduceMax", masked, axes=[-1])))
    model = net.model(net.conv(net("Div", powers, net("ReduceSum", powers, [-1]))))
    assert_cured(make_twins(tmp_path, model, op_types_to_quantize=["Add"]), "mask", "mask")


def test_a_bias_that_overflows_gets_a_step_that_holds_it(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    weights = np.eye(8).reshape(8, 8, 1, 1) * np.where(np.arange(8) < 2, 1e-8, 1).reshape(8, 1, 1, 1)
    model = net.model(net.conv(net("Conv", net.conv("x"), weights, np.full(8, 1.0), name="pruned")))
    quants = make_twins(tmp_path, model, extra_options={"QDQDisableWeightAdjustForInt32Bias": True}, reduce_range=True)
    assert culprits(assert_cured(quants, "bias_overflow", "bias")) == {("pruned", "bias_overflow")}


def test_two_pairs_that_a_default_session_merges_are_kept_apart(tmp_path):
    feeds = [{"x": x} for x in np.random.default_rng(0).integers(0, 3, (32, 1, 8, 8, 8)).astype("f")]
    net = Net(x=[1, 8, 8, 8])
    quants = make_twins(tmp_path, net.model(net.conv(net("Tanh", net("Mul", "x", 0.5)))), feeds)
    model = onnx.load(quants.quantized_model)
    first = next(node for node in model.graph.node if node.input[0] == "x")
    change(model, first.input[1], lambda scale: np.float32(1))
    change(model, first.input[2], lambda zero: np.uint8(100))
    qparams = {"one": np.float32(1), "zero": np.uint8(0)}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(value), name) for name, value in qparams.items())
    first.input[0] = "again"
    model.graph.node.insert(0, helper.make_node("DequantizeLinear", ["codes", *qparams], ["again"]))
    model.graph.node.insert(0, helper.make_node("QuantizeLinear", ["x", *qparams], ["codes"]))
    onnx.save(model, quants.quantized_model)
    assert_cured(quants, "fusion", "unfuse")
    assert run_inline(**quants.options(target="qairt", builds=0))["verdict"] == "healthy"


def test_a_matmul_behind_int16_is_not_rounded_to_int8_again(tmp_path):
    net, loud = Net(x=[1, 8, 32]), np.arange(32) == 3
    weights = net.random.normal(size=(32, 16)) * ~loud[:, None] / 6
    quants = make_twins(
        tmp_path, net.model(net("MatMul", net("Add", "x", 300.0 * loud), weights), opset=21), reduce_range=True
    )
    result = run_inline(**quants.options())
    assert result["verdict"] == "fixed"
    assert shipped_db(quants) == pytest.approx(held_out(result, "plan"), abs=0.1)
    assert shipped_db(quants) > 28


def test_saturating_kernels_are_named_and_avoided(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    quants = make_twins(
        tmp_path, net.model(net("Conv", "x", np.sign(net.random.normal(size=(8, 8, 1, 1))))), per_channel=True
    )
    if sqnr_db(outputs_of(quants.quantized_model, quants.feeds), as_run(quants.quantized_model, quants.feeds)) > 30:
        pytest.skip("this CPU's int8 kernels do not saturate")
    assert assert_cured(quants, "saturation", "unsigned")["overrides"] == []


def test_the_default_goal_stops_at_healthy_and_a_given_share_does_not(tmp_path):
    quants = make_twins(tmp_path, chain(6))
    quants.rescale("layer_2_out", 30)
    assert [override["node"] for override in run_inline(**quants.options())["overrides"]] == ["layer_2"]
    assert len(run_inline(**quants.options(recover=0.95))["overrides"]) > 3


def test_auto_changes_weights_only_when_nothing_else_will_do(tmp_path):
    quants = make_twins(tmp_path, chain(6))
    quants.coarsen_weights("layer_3", 50)
    result = run_inline(**quants.options())
    assert (result["verdict"], culprits(result)) == ("fixed", {("layer_3", "weights")})
    assert shipped_db(quants) > 25


def test_no_remedies_is_a_gate(tmp_path):
    quants = make_twins(tmp_path, chain(4))
    assert run_inline(**quants.options(remedies="none", goal=30))["verdict"] == "healthy"
    quants.rescale("layer_2_out", 30)
    result = run_inline(**quants.options(remedies="none", goal=30))
    assert (result["verdict"], result["overrides"], culprits(result)) == ("out_of_reach", [], {("layer_2", "rounding")})


@pytest.mark.parametrize("fault", [1, 30])
def test_too_few_samples_are_never_healthy_or_fixed(tmp_path, fault):
    quants = make_twins(tmp_path, chain(3))
    quants.rescale("layer_1_out", fault)
    np.save(tmp_path / "few.npy", np.stack([feed["x"] for feed in quants.feeds[:3]]))
    result = run_inline(**quants.options(samples=tmp_path / "few.npy"))
    assert result["verdict"] == "out_of_reach"
    assert "cannot show" in result["summary"]


def test_a_goal_that_held_out_samples_cannot_meet_is_not_fixed(tmp_path):
    quants = make_twins(tmp_path, chain(4))
    quants.rescale("layer_2_out", 30)
    np.save(tmp_path / "held.npy", np.stack([feed["x"][:, ::-1] * 1.08 for feed in quants.feeds]))
    result = run_inline(**quants.options(holdout=tmp_path / "held.npy", goal=34, remedies="int16"))
    assert result["verdict"] == "out_of_reach"
    assert "On the held-out samples" in result["summary"]


def test_what_guards_gain_is_no_part_of_the_gap(tmp_path):
    quants = make_twins(tmp_path, chain(4), per_channel=True)
    quants.rescale("layer_2_out", 6)
    as_run, as_written = (
        run_inline(**quants.options(target=t, remedies="int16", recover=0.5)) for t in ("ort", "qairt")
    )
    assert as_run["metric"]["goal"] == pytest.approx(as_written["metric"]["goal"], abs=0.3)
