import numpy as np
import pytest

from jobs import run_inline
from models import Net, make_twins
from qbisect import InputError
from scores import outputs_of


@pytest.fixture
def classifier(tmp_path):
    """A classifier whose int8 model has a planted fault, and the float model's answer for each sample's name."""
    net = Net(x=[1, 8, 1, 1])
    logits = net("Flatten", net.conv(net.conv("x", "first"), "last", gain=8.0))
    feeds = [{"x": net.random.uniform(-1, 1, (1, 8, 1, 1)).astype("f")} for _ in range(160)]
    quants = make_twins(tmp_path, net.model(logits), feeds)
    quants.rescale("first_out", 100)
    return quants, {f"{at}.npz": each for at, each in enumerate(outputs_of(quants.float_model, feeds).argmax(axis=2))}


def by_model(result):
    return {score["model"]: score["value"] for score in result["labels"]["scores"]}


@pytest.mark.parametrize("lower_is_better", [False, True])
def test_evaluate_decides_in_either_direction_in_few_calls(classifier, lower_is_better):
    (quants, answers), calls = classifier, []

    def score(names, outputs):
        assert len(set(names)) == len(names)
        calls.append(len(names))
        right = np.mean([each[0].argmax() == answers[name] for name, each in zip(names, outputs, strict=True)])
        return 1 - right if lower_is_better else right

    result = run_inline(**quants.options(evaluate=score))
    scores = {model: abs(lower_is_better - value) for model, value in by_model(result).items()}
    assert result["verdict"] == "fixed" and scores["float"] == scores["plan"] == 1 and scores["int8"] < 0.8
    assert len(calls) < 200


def test_an_exception_in_evaluate_shows_the_users_line(classifier):
    def broken(names, outputs):
        return {}["no such key"]

    with pytest.raises(InputError, match=r"(?s)test_accuracy.py.*no such key"):
        run_inline(**classifier[0].options(evaluate=broken))


@pytest.mark.parametrize(("returned", "words"), [(0.5, "the same for wrong"), ({"map": 1}, "Return one number")])
def test_an_evaluate_that_tells_nothing_is_refused(classifier, returned, words):
    with pytest.raises(InputError, match=words):
        run_inline(**classifier[0].options(evaluate=lambda names, outputs: returned))


def test_labels_at_chance_are_refused_before_the_search(classifier, tmp_path):
    quants, answers = classifier
    labels = np.random.default_rng(0).integers(8, size=len(answers))
    (tmp_path / "labels.txt").write_text(
        "".join(f"{name} {label}\n" for name, label in zip(answers, labels, strict=True))
    )
    with pytest.raises(InputError, match="no better than chance"):
        run_inline(**quants.options(labels=tmp_path / "labels.txt"))


def test_a_metric_where_lower_is_better_does_not_call_a_ruined_model_healthy(classifier):
    def error(reference, outputs):
        return np.abs(reference[0] - outputs[0]).mean()

    result = run_inline(**classifier[0].options(metric=error, goal=0.1))
    assert result["verdict"] == "fixed" and any("lower is better" in note for note in result["notes"])


def test_evaluate_gets_the_models_own_outputs_behind_an_argmax(tmp_path):
    net = Net(x=[1, 8, 1, 1])
    quants = make_twins(tmp_path, net.model(net("ArgMax", net("Flatten", net.conv("x", gain=8.0)), axis=1)))
    answers = outputs_of(quants.float_model, quants.feeds)

    def score(names, outputs):
        return np.mean([label == answers[int(name[:-4])] for name, (label,) in zip(names, outputs, strict=True)])

    assert by_model(run_inline(**quants.options(evaluate=score)))["float"] == 1
