"""Models that are ruined in a way that a pooled score hides, each beside a sound one of its kind."""

import numpy as np
import pytest

from evaluators import metering
from models import Net, make_twins
from qbisect.backends import backend_named
from qbisect.model.recipe import Recipe

CELLS, VALUES = 36, np.linspace(-1, 1, 20)


def features(net):
    return net("Tanh", net.conv("x", channels=(8, 8)))


def scaled(net, x, scales):
    return net("Mul", x, np.reshape(scales, (1, -1, 1, 1)).astype(float))


def small_channels(net, hard):
    return net.conv(features(net), channels=(8, 6), gain=np.geomspace(1, 200 if hard else 2, 6)[:, None, None, None])


def small_values(net, hard):
    logs = net("Mul", net("Tanh", net.conv("x", channels=(8, 1), gain=2.0)), 3.5 if hard else 0.7)
    return scaled(net, net("Exp", logs), [2])


def small_values_of_both_signs(net, hard):
    level = net("Mul", net("Tanh", net.conv("x", channels=(8, 2), gain=1.5)), 6.0 if hard else 1.0)
    return scaled(net, net("Sub", net("Exp", level), net("Exp", net("Neg", level))), [2])


def quiet_samples(net, hard):
    return net("Conv", "x", net.random.normal(size=(4, 8, 1, 1)))


def rare_scores(net, hard):
    """Sound only: scores that hardly ever fire are no small channels, and no small values."""
    return net("Sigmoid", net("Add", net.conv("x", gain=2.0), np.linspace(-9, 1, 8).reshape(1, 8, 1, 1)))


def boxes(net, largest):
    grid = (np.indices((6, 6))[None] + 0.5) / 6
    centres = net("Add", scaled(net, net.conv("x", channels=(8, 2)), [0.01]), grid)
    sizes = scaled(net, net("Sigmoid", net.conv("x", channels=(8, 2), gain=0.5)), [largest])
    return [centres, sizes, net("Sigmoid", net.conv("x", channels=(8, 2), gain=2.0))]


def table(net, columns):
    return net("Reshape", net("Concat", *columns, axis=1), [1, -1, CELLS])


def small_boxes(net, hard):
    return table(net, boxes(net, 0.02 if hard else 0.6))


def channels_beside_boxes(net, hard):
    """The boxes fit the table's step. One of two further channels is far under it."""
    return table(net, [*boxes(net, 0.9), scaled(net, net.conv("x", channels=(8, 2)), [0.6, 0.004 if hard else 0.6])])


def tokens_among_blanks(net, hard):
    """Nineteen frames in twenty are blank, with a logit so large that it sets the step."""
    voiced = net("Conv", net("Sign", net("Sub", "x", 0.95)), np.eye(1, 8)[..., None, None] * (-300.0 if hard else -4.0))
    frames = table(net, [voiced, net.conv("x", gain=2.0)])
    return net("Transpose", frames, perm=[0, 2, 1])


KINDS = {
    small_channels: ({}, "channel 0"),
    small_values: ({}, "small values"),
    small_values_of_both_signs: ({}, ""),
    quiet_samples: ({}, "tenth of the samples"),
    small_boxes: ({}, "the boxes and"),
    channels_beside_boxes: ({"metric": "detections"}, "beside the boxes"),
    tokens_among_blanks: ({"metric": "top1"}, "tokens"),
}


def drops(folder, kind, hard, options):
    """Of int8 and of int16, as upper bounds, and what limits int8."""
    net = Net(x=[1, 8, 6, 6])
    levels = np.geomspace(1, 0.004 if kind is quiet_samples and hard else 1, 8)
    feeds = [{"x": (net.random.choice(VALUES, (1, 8, 6, 6)) * levels[at % 8]).astype("f")} for at in range(48)]
    with metering(**make_twins(folder, net.model(kind(net, hard)), feeds).options(**options)) as evaluator:
        recipes, metric = (Recipe(), backend_named("ort").all_int16(evaluator.quant)), evaluator.metric
        int8, int16 = evaluator.rows([evaluator.simulated(recipe) for recipe in recipes])
        assert not hard or metric.loss(int8).mean() > 10 * metric.loss(int16).mean()
        return metric.drop(int8), metric.drop(int16), metric.limiting(int8)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hidden_loss_shows_in_the_drop_and_goes_with_int16(tmp_path, kind):
    options, words = KINDS[kind]
    int8, int16, limiting = drops(tmp_path, kind, True, options)
    assert int8 > 0.01 > int16 and words in limiting


@pytest.mark.parametrize("kind", [*KINDS, rare_scores])
def test_a_sound_model_of_each_kind_raises_no_alarm(tmp_path, kind):
    assert drops(tmp_path, kind, False, KINDS.get(kind, [{}])[0])[0] < 0.01


@pytest.mark.parametrize("metric", ["sqnr", "cosine", "top1"])
def test_no_metric_hides_an_output_that_it_leaves_out(tmp_path, metric):
    net = Net(x=[1, 8, 1, 1])
    classes = net("Softmax", net("Flatten", net.conv("x", gain=8.0)))
    quants = make_twins(tmp_path, net.model(classes, net("Flatten", small_channels(net, True))))
    with metering(**quants.options(metric=metric)) as evaluator:
        assert evaluator.metric.task == "classifier" and evaluator.metric.drop(evaluator.int8) > 0.05
