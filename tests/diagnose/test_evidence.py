import numpy as np
import pytest

from evaluators import metering
from jobs import run_inline
from models import Net, chain, make_twins
from qbisect import InputError
from qbisect.diagnose.evidence import lack_of_evidence

FRAMES = np.random.default_rng(0).uniform(0.1, 1, (24, 1, 8, 8, 8)).astype("f")


def finding(folder, model, samples, holdout=None):
    quants = make_twins(folder, model, [{"x": frame} for frame in FRAMES[:4]])
    paths = {}
    for name, frames in (("samples", samples), ("holdout", holdout)):
        if frames is not None:
            np.save(paths.setdefault(name, folder / f"{name}.npy"), frames)
    with metering(**quants.options(**paths)) as evaluator:
        objection = lack_of_evidence(evaluator)
        assert objection or not set(evaluator.samples.search) & set(evaluator.samples.holdout)
    return objection and objection.finding


@pytest.mark.parametrize(
    ("samples", "holdout", "words"),
    [
        (FRAMES[:1], None, "Too few different samples to judge the model: 1"),
        (FRAMES[:7], None, "Too few different samples to judge the model: 7"),
        (FRAMES[[0] * 16], None, "All 16 samples are identical"),
        (FRAMES[[0, 1, 2] * 8], None, "Too few different samples to judge the model: 3"),
        (FRAMES[:12], FRAMES[:12], "repeat the search's samples"),
        (FRAMES[:12], FRAMES[:13], "Too few different held-out samples to check the result: 1"),
        (FRAMES[:12], FRAMES[[20] * 8], "Too few different held-out samples to check the result: 1"),
        (FRAMES[:2], FRAMES[2:], "Too few different samples for the search: 2"),
    ],
)
def test_samples_that_show_too_little_are_named(tmp_path, samples, holdout, words):
    assert words in finding(tmp_path, chain(1), samples, holdout)


@pytest.mark.parametrize(("samples", "holdout"), [(FRAMES[:8], None), (FRAMES[:12], FRAMES[10:])])
def test_enough_different_samples_are_evidence(tmp_path, samples, holdout):
    assert finding(tmp_path, chain(1), samples, holdout) is None


@pytest.mark.parametrize(("sign", "words"), [(-1, "every sample of the search"), (1, "every held-out sample")])
def test_a_constant_output_is_no_evidence(tmp_path, sign, words):
    net = Net(x=[1, 8, 8, 8])
    model = net.model(net.conv(net("Relu", "x")))
    assert words in finding(tmp_path, model, sign * FRAMES[:12], -FRAMES[12:])


def test_the_sample_for_which_the_float_model_is_not_finite_is_named(tmp_path):
    net, holdout = Net(x=[1, 8, 8, 8]), FRAMES[12:].copy()
    holdout[5, 0, 0, 0, 0] = -1
    model = net.model(net.conv(net("Sqrt", "x")))
    quants = make_twins(tmp_path, model, [{"x": frame} for frame in FRAMES[:12]])
    np.save(tmp_path / "holdout.npy", holdout)
    with pytest.raises(InputError, match=r"NaN or infinity for holdout.npy\[5\]\."):
        run_inline(**quants.options(holdout=tmp_path / "holdout.npy"))


def classifier_twins(folder, leads):
    """Its two classes get about 0.25 of error in their difference. Each sample's first class leads by so much."""
    net = Net(x=[1, 3])
    model = net.model(net("MatMul", "x", np.array([[1.0, 0], [0, 1], [0, 0]])))
    bases = net.random.uniform(-1, 1, len(leads))
    feeds = [{"x": np.float32([[base + lead, base, 128]])} for base, lead in zip(bases, leads, strict=True)]
    return make_twins(folder, model, feeds)


@pytest.mark.parametrize(("least", "verdict"), [(0.55, "out_of_reach"), (2.5, "healthy")])
def test_few_agreeing_classes_are_no_evidence_if_many_were_close(tmp_path, least, verdict):
    result = run_inline(
        **classifier_twins(tmp_path, np.linspace(least, least + 0.5, 32)).options(
            metric="top1", goal=0.98, remedies="none"
        )
    )
    assert [score["value"] for score in result["scores"]] == [1, 1]
    assert (result["verdict"], "may be luck" in result["summary"]) == (verdict, verdict != "healthy")
    assert result["scores"][0]["interval"] == pytest.approx([0.676, 1], abs=0.001)  # of 8 samples


def test_batches_of_any_size_are_samples_but_a_stack_in_a_folder_is_refused(tmp_path):
    net = Net(x=["batch", 8, 8, 8])
    quants = make_twins(tmp_path, net.model(net.conv("x")), [{"x": FRAMES[n : 2 * n, 0]} for n in range(1, 13)])
    assert run_inline(**quants.options())["verdict"] == "healthy"
    with pytest.raises(InputError, match="one item in each sample"):
        run_inline(**quants.options(labels=quants.samples))
    for index in range(11):
        (quants.samples / f"{index}.npz").unlink()
    with pytest.raises(InputError, match="by its own path"):
        run_inline(**quants.options())
