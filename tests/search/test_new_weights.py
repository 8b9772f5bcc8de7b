"""Plans that change weights, on QDQ models. Each is confirmed by a run of mixed.onnx on new samples."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

from jobs import run_inline
from models import Feeds, Net, chain, make_twins, residual
from qbisect.backends.emit import emit
from qbisect.model.pair import load_pair

FITS = "bias_correction,rounding,refit"


def uneven(seed=0):
    """A depthwise block whose channels range from 0.02 to 1, as after a BatchNorm is folded."""
    net, sizes = Net(seed, x=[1, 8, 8, 8]), np.geomspace(0.02, 1, 8)
    weights = np.linalg.qr(net.random.normal(size=(8, 8)))[0] * sizes[:, None]
    x = net("Relu", net("Conv", "x", weights[:, :, None, None], sizes / 4, name="expand"))
    weights = net.random.normal(size=(8, 1, 3, 3)) / 3 / sizes[:, None, None, None]
    x = net("Conv", x, weights, np.zeros(8), name="depthwise", group=8, pads=[1] * 4)
    return net.model(net.conv(x, "project"))


def wide_layers(seed=0):
    """The input has few degrees of freedom and a mean, so the errors of rounded weights can cancel."""
    net = Net(seed, x=[1, 4, 8, 8])
    x = net("Conv", "x", net.random.normal(size=(32, 4, 1, 1)), np.full(32, 2.0), name="spread")
    x = net("Flatten", net("Conv", x, net.random.normal(size=(4, 32, 1, 1)), np.zeros(4), name="coarse"))
    return net.model(net("Gemm", x, net.random.normal(size=(256, 6)), np.zeros(6), name="head"))


def sqnr_db(quants, path):
    feeds = [{"x": x} for x in np.random.default_rng(9).uniform(-1, 1, (32, *quants.feeds[0]["x"].shape)).astype("f")]
    sessions = (ort.InferenceSession(each) for each in (quants.float_model, path))
    exact, noisy = (np.array([session.run(None, feed)[0] for feed in feeds]) for session in sessions)
    return 10 * np.log10(np.sum(exact**2) / np.sum((exact - noisy) ** 2))


def changed(result):
    return {change["remedy"]: change["nodes"] for change in result["changes"]}


@pytest.mark.parametrize(
    "settings", [{}, {"activation_type": QuantType.QInt8, "extra_options": {"ActivationSymmetric": True}}]
)
def test_equalising_fixes_uneven_channels_with_no_int16(tmp_path, settings):
    quants = make_twins(tmp_path, uneven(), **settings)
    before = sqnr_db(quants, quants.quantized_model)
    result = run_inline(**quants.options(remedies="all", metric="sqnr", goal=before + 8))
    assert result["verdict"] == "fixed" and result["plan"]["quantizers"] == 0
    assert "expand" in changed(result)["equalise"]
    assert sqnr_db(quants, tmp_path / "out/mixed.onnx") > before + 8


def test_equalised_channels_have_room_behind_a_global_pool(tmp_path):
    net, sizes = Net(x=[1, 8, 8, 8]), np.geomspace(0.01, 1, 8)
    x = net("Relu", net("Conv", "x", np.diag(sizes)[:, :, None, None], np.zeros(8)), name="image")
    x = net("Conv", net("GlobalAveragePool", x, name="pool"), np.diag(1 / sizes)[:, :, None, None], np.zeros(8))
    quants = make_twins(tmp_path, net.model(x))
    result = run_inline(**quants.options(remedies="equalise,least_error", metric="sqnr", goal=99))
    tops = {each["node"]: each["range"][1] for each in result["ranges"]}
    pooled = np.maximum(np.concatenate([feed["x"] for feed in quants.feeds]), 0).mean(axis=(2, 3))
    assert "pool" in changed(result)["equalise"] and tops["pool"] > 2 * pooled[:, -1].max()


def test_a_fit_cures_coarse_weights_and_keeps_their_codes_as_few(tmp_path):
    quants = make_twins(tmp_path, wide_layers(), per_channel=True, reduce_range=True)
    quants.coarsen_weights("coarse", 8)
    before = sqnr_db(quants, quants.quantized_model)
    result = run_inline(**quants.options(remedies=FITS, metric="sqnr"))
    assert "coarse" in changed(result)["rounding"] and not result["overrides"]
    assert sqnr_db(quants, tmp_path / "out/mixed.onnx") > before + 8
    codes = [
        t for t in onnx.load(tmp_path / "out/mixed.onnx").graph.initializer if t.data_type == t.INT8 and t.dims[1:]
    ]
    assert sorted(np.abs(onnx.numpy_helper.to_array(tensor)).max() for tensor in codes) == [8, 64, 64]


def test_int16_is_added_only_for_what_the_free_remedies_leave(tmp_path):
    quants = make_twins(tmp_path, chain(8))
    free = run_inline(**quants.options(remedies=f"equalise,least_error,{FITS}", metric="sqnr"))
    goal = sqnr_db(quants, tmp_path / "out/mixed.onnx") + 2.5
    result = run_inline(**quants.options(remedies="all", metric="sqnr", goal=goal))
    assert free["plan"]["quantizers"] == 0 < result["plan"]["quantizers"] < result["plan"]["of"]
    assert result["verdict"] == "fixed" and sqnr_db(quants, tmp_path / "out/mixed.onnx") > goal - 1.5


@pytest.mark.parametrize(("goal", "needs_weights"), [(25, False), (45, True)])
def test_beside_a_fit_weights_get_16_bits_only_where_a_cheap_plan_falls_short(tmp_path, goal, needs_weights):
    quants = make_twins(tmp_path, chain(4))
    quants.rescale("layer_1_out", 30)
    quants.coarsen_weights("layer_2", 4)
    result = run_inline(**quants.options(remedies="int16,weights,rounding", metric="sqnr", goal=goal))
    assert result["plan"]["quantizers"] > 0 and bool(result["plan"]["weights"]) == needs_weights


def test_the_held_out_samples_are_used_once_and_never_change_the_plan(tmp_path):
    quants, files, verdicts = make_twins(tmp_path, chain(22)), [], []
    quants.rescale("layer_4_out", 30)
    for level in (1, 0.2):
        np.save(tmp_path / "held.npy", np.stack([level * feed["x"][:, ::-1] for feed in quants.feeds[:8]]))
        result = run_inline(**quants.options(metric="sqnr", goal=22, holdout=tmp_path / "held.npy"))
        files.append((tmp_path / "out/mixed.onnx").read_bytes())
        verdicts.append(result["verdict"])
    assert verdicts == ["fixed", "out_of_reach"] and files[0] == files[1]


def test_no_fit_sees_a_held_out_sample(tmp_path):
    quants, files = make_twins(tmp_path, wide_layers()), []
    for seed in range(2):
        np.save(tmp_path / "held.npy", np.random.default_rng(seed).uniform(-1, 1, (8, 4, 8, 8)).astype("f"))
        result = run_inline(**quants.options(remedies=FITS, metric="sqnr", goal=99, holdout=tmp_path / "held.npy"))
        files.append((tmp_path / "out/mixed.onnx").read_bytes())
    assert changed(result) and files[0] == files[1]


def test_the_overrides_give_the_same_score_from_the_fitted_float_model(tmp_path):
    quants = make_twins(tmp_path, uneven(), per_channel=True, reduce_range=True)
    before = sqnr_db(quants, quants.quantized_model)
    result = run_inline(**quants.options(remedies=f"equalise,least_error,{FITS}", metric="sqnr", goal=99))
    assert any("is for float_fitted.onnx" in note for note in result["notes"])
    overrides = json.loads((tmp_path / "out/ort_overrides.json").read_text())
    for (entry,) in overrides.values():
        entry |= {end: np.array(entry[end], "f") for end in ("rmin", "rmax")}
        entry["quant_type"] = QuantType[entry["quant_type"]]
    settings = {"per_channel": True, "reduce_range": True, "extra_options": {"TensorQuantOverrides": overrides}}
    quantize_static(tmp_path / "out/float_fitted.onnx", tmp_path / "again.onnx", Feeds(quants.feeds), **settings)
    planned = sqnr_db(quants, tmp_path / "out/mixed.onnx")
    assert planned > before + 2 and sqnr_db(quants, tmp_path / "again.onnx") == pytest.approx(planned, abs=0.5)


def test_encodings_have_the_ranges_of_the_fitted_model(tmp_path):
    result = run_inline(**make_twins(tmp_path, uneven()).options(remedies="equalise", metric="sqnr", goal=99))
    path, notes = emit(tmp_path / "out", "aimet")
    scales = {each["name"]: each["scale"] for each in json.loads(path.read_text())["activation_encodings"]}
    shipped = load_pair(tmp_path / "out/float_fitted.onnx", tmp_path / "out/mixed.onnx").quant
    assert scales == {q.tensor: pytest.approx(list(q.qparams.scales)) for q in shipped.quantizers}
    assert scales != {layer["tensor"]: layer["scales"] for layer in result["layers"]}
    assert any("is for float_fitted.onnx" in note for note in notes)


def test_weights_that_were_folded_before_quantizing_are_only_in_the_mixed_model(tmp_path):
    onnx.save(residual(), tmp_path / "unfolded.onnx")
    quant_pre_process(tmp_path / "unfolded.onnx", tmp_path / "folded.onnx", skip_symbolic_shape=True)
    quants = make_twins(tmp_path, residual(), quantized_from=onnx.load(tmp_path / "folded.onnx"), reduce_range=True)
    result = run_inline(**quants.options(remedies=FITS, goal=60))
    assert "float_fitted.onnx" not in result["files"]
    assert any("only mixed.onnx holds" in note for note in result["notes"])
    assert any("Only mixed.onnx holds" in note and "rounding" in note for note in emit(tmp_path / "out", "aimet")[1])
