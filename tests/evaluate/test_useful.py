import numpy as np
import pytest

from evaluators import metering
from models import Net, make_twins, residual
from scores import outputs_of

SHAPE = [1, 8, 8, 8]


def scores(quants):
    """The int8 model's auto and sqnr scores."""
    found = []
    for metric in ("auto", "sqnr"):
        with metering(**quants.options(metric=metric)) as evaluator:
            found.append(evaluator.metric.score(evaluator.int8))
    return found


def detail(net, x):
    return net.conv(net("Tanh", net.conv(x, gain=4)), gain=0.01)


def on_an_offset(net):
    return net("Add", detail(net, "x"), net.random.uniform(1, 3, SHAPE))


def on_the_input(net):
    return net("Add", detail(net, "x"), "x")


def on_the_input_scaled_by_channel(net):
    scaled = net("Mul", "x", net.random.uniform(1, 3, (8, 1, 1)))
    return net("Add", net("Sub", scaled, detail(net, scaled)), 2.0)


def on_the_enlarged_input(net):
    large = net("Resize", "x", "", np.array([1, 1, 2, 2], float))
    return net("Add", detail(net, large), large)


@pytest.mark.parametrize("build", [on_an_offset, on_the_input, on_the_input_scaled_by_channel, on_the_enlarged_input])
def test_auto_measures_a_small_signal_without_what_carries_it(tmp_path, build):
    net = Net(x=SHAPE)
    quants = make_twins(tmp_path, net.model(build(net)))
    exact, rounded = (outputs_of(path, quants.feeds) for path in (quants.float_model, quants.quantized_model))
    noise, detail_power = np.mean((exact - rounded) ** 2), 0.01**2 * 0.7  # of the saturated Tanh
    auto, sqnr = scores(quants)
    assert sqnr == pytest.approx(10 * np.log10(np.mean(exact**2) / noise), abs=0.3) and sqnr > 35
    assert auto == pytest.approx(10 * np.log10(detail_power / noise), abs=1.5) and auto < 12


@pytest.mark.parametrize(("count", "gain"), [(1, 0.01), (7, 0.01), (2, 0.0005)])
def test_channels_on_an_offset_are_not_hidden_by_varying_ones(tmp_path, count, gain):
    net, carried = Net(x=SHAPE), (np.arange(8) < count).reshape(8, 1, 1)
    signal = net("Mul", net("Tanh", net.conv("x", gain=4)), np.where(carried, gain, 3))
    quants = make_twins(tmp_path, net.model(net("Add", signal, carried * 2.0)))
    exact, rounded = (outputs_of(path, quants.feeds) for path in (quants.float_model, quants.quantized_model))
    exact, rounded = (values.reshape(-1, 8, 64)[:, :count] for values in (exact, rounded))
    auto, sqnr = scores(quants)
    assert auto == pytest.approx(10 * np.log10(exact.var() / np.mean((exact - rounded) ** 2)), abs=1.5)
    assert auto < 12 and sqnr > 30


def test_channels_whose_spreads_differ_by_degrees_stay_one_part(tmp_path):
    net, spreads = Net(x=SHAPE), 0.4 ** np.arange(8).reshape(8, 1, 1)
    with metering(**make_twins(tmp_path, net.model(net("Add", net("Mul", "x", spreads), 2.0))).options()) as evaluator:
        assert len(evaluator.scorer.parts) == 1


def test_an_ordinary_model_keeps_its_plain_sqnr(tmp_path):
    auto, sqnr = scores(make_twins(tmp_path, residual()))
    assert auto == pytest.approx(sqnr)


def test_a_copy_of_the_input_and_a_constant_channel_are_left_alone(tmp_path):
    net = Net(x=SHAPE)
    copy, constant = net("Conv", "x", 2 * np.eye(8)[..., None, None]), net("Add", net("Mul", "x", 0.0), 3.0)
    quants = make_twins(tmp_path, net.model(copy, constant, net("Mul", "x", net.random.uniform(1, 1.2, (8, 1, 1)))))
    with metering(**quants.options()) as evaluator:
        assert [part.useful for part in evaluator.scorer.parts] == [1, 1, 1] and not evaluator.notes


def test_a_copy_of_the_input_on_an_offset_is_the_signal(tmp_path):
    net = Net(x=SHAPE)
    auto, sqnr = scores(make_twins(tmp_path, net.model(net("Add", net("Mul", "x", 0.1), 50.0))))
    assert sqnr - auto == pytest.approx(10 * np.log10(50**2 / (0.1**2 / 3)), abs=0.5)


def test_an_offset_is_found_in_samples_of_different_sizes(tmp_path):
    net, random = Net(x=[1, 8, "height", 8]), np.random.default_rng(0)
    feeds = [{"x": random.uniform(-1, 1, (1, 8, 4 + index, 8)).astype("f")} for index in range(16)]
    quants = make_twins(tmp_path, net.model(net("Add", net.conv("x", gain=0.1), 10.0)), feeds)
    with metering(**quants.options()) as evaluator:
        assert evaluator.scorer.parts[0].useful == pytest.approx(0.1**2 / 3 / 10**2, rel=0.1)
        assert "mostly a constant offset" in evaluator.notes[0]
