import shutil

import numpy as np
import onnx
import pytest

from evaluators import metering
from jobs import run_inline
from models import Net, make_twins
from qbisect import InputError
from qbisect.diagnose.evidence import lack_of_evidence
from qbisect.model.recipe import Recipe
from qbisect.samples import streams
from qbisect_workers.runtimes.sessions import OrtSession, default_options
from scores import held_out, sqnr_db

SHAPE, STEPS = [1, 8, 2, 2], 48


def integrator(folder, holds_state=False):
    """Its state moves by less than an int8 step, so one step is nearly exact and the stream is lost."""
    net = Net(x=SHAPE, state_in=SHAPE)
    state = net("Add", "state_in", net.conv("x", gain=0.05), name="state")
    quants = make_twins(
        folder,
        net.model(net.conv(state, "y"), state),
        [
            {
                "x": net.random.uniform(-1, 1, SHAPE).astype("f"),
                "state_in": net.random.uniform(-20, 20, SHAPE).astype("f"),
            }
            for _ in range(STEPS)
        ],
        reduce_range=True,
    )
    if not holds_state:
        shutil.rmtree(quants.samples)
        quants.samples = folder / "frames.npy"
        np.save(quants.samples, np.stack([feed["x"] for feed in quants.feeds]))
    return quants


def streamed(path, feeds, state, options=None):
    session, steps = OrtSession(onnx.load(path), options), []
    for feed in feeds:
        outputs = session.run(feed | {"state_in": state})
        state = outputs["state_out"]
        steps.append([outputs["y_out"], state])
    return np.array(steps)


def last_quarter_db(quants, path, state, options=None):
    both = (streamed(file, quants.feeds, state, options) for file in (quants.float_model, path))
    return float(sqnr_db(*(steps[-STEPS // 4 :] for steps in both)))


@pytest.mark.parametrize("holds_state", [False, True])
def test_every_kind_of_probe_gets_its_own_state_back(tmp_path, holds_state):
    quants = integrator(tmp_path, holds_state)
    first = quants.feeds[0]["state_in"] * holds_state
    with metering(**quants.options(metric="sqnr", workers=3)) as evaluator:
        model = onnx.load(quants.quantized_model)
        probes = [evaluator.simulated(Recipe()), evaluator.whole(model), evaluator.whole(model, as_written=False)]
        scores = [evaluator.metric.score(rows) for rows in evaluator.rows(probes, evaluator.samples.holdout[::-1])]
        assert "state_out=state_in" in evaluator.samples.notes[-1] and lack_of_evidence(evaluator) is None
    expected = [last_quarter_db(quants, quants.quantized_model, first, how) for how in (None, None, default_options())]
    assert scores == pytest.approx(expected, abs=0.1)


def test_a_drift_that_no_single_step_shows_is_cured(tmp_path):
    quants = integrator(tmp_path, holds_state=True)
    assert run_inline(**quants.options(state="none", metric="sqnr", goal=38))["verdict"] == "healthy"
    result = run_inline(**quants.options(state="state_out=state_in", metric="sqnr", goal=38))
    measured = last_quarter_db(quants, tmp_path / "out" / "mixed.onnx", quants.feeds[0]["state_in"])
    assert result["verdict"] == "fixed" and held_out(result, "plan") == pytest.approx(measured, abs=0.5)


def test_held_out_samples_are_a_stream_of_their_own(tmp_path):
    quants = integrator(tmp_path)
    feeds, zeros = quants.feeds[::-1][:20], np.zeros(SHAPE, "f")
    np.save(tmp_path / "other.npy", np.stack([feed["x"] for feed in feeds]))
    with metering(**quants.options(holdout=tmp_path / "other.npy")) as evaluator:
        (rows,) = evaluator.rows([evaluator.simulated(Recipe())], evaluator.samples.holdout)
    exact, rounded = (streamed(path, feeds, zeros) for path in (quants.float_model, quants.quantized_model))
    assert rows.noise.sum() == pytest.approx(np.square(exact - rounded).sum(), rel=0.01)


def test_a_long_stream_is_cut_and_one_repeated_frame_is_no_evidence(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "MOST_STEPS", 512)
    quants = integrator(tmp_path)
    np.save(quants.samples, np.stack([quants.feeds[0]["x"]] * (streams.MOST_STEPS + 1)))
    with metering(**quants.options()) as evaluator:
        assert "Only the first 512 of 513 steps were used." in evaluator.samples.notes
        assert evaluator.samples.unrun == 1
        assert "identical" in lack_of_evidence(evaluator).finding


@pytest.mark.parametrize(
    ("state", "words"),
    [
        (["state_out"], "give OUTPUT=INPUT. The float outputs are y_out, state_out"),
        (["y_out=state_in", "state_out=state_in"], "two outputs go into one input"),
        (["y_out=x", "state_out=state_in"], "no input is left"),
    ],
)
def test_a_wrong_state_is_refused(tmp_path, state, words):
    with pytest.raises(InputError, match=words):
        run_inline(**integrator(tmp_path).options(state=state))


def test_a_state_that_changes_its_shape_is_refused(tmp_path):
    net = Net(x=SHAPE, before=SHAPE)
    quants = make_twins(tmp_path, net.model(net.conv(net("Add", "x", "before"), "after", (8, 4))))
    with pytest.raises(InputError, match="must keep its shape"):
        run_inline(**quants.options(state=["after_out=before"]))
