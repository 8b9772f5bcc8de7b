"""The fit of one layer, against ONNX Runtime's own Conv."""

from dataclasses import replace

import numpy as np
import pytest

from models import Net
from qbisect_workers.fitting.layers import Layer, Window, error_sums, fit_layer
from qbisect_workers.fitting.rows import by_channel, patches
from qbisect_workers.graph.edits import QuantParams
from qbisect_workers.runtimes.sessions import OrtSession

ALL = (-np.inf, np.inf)


class Case:
    """A Conv on inputs whose channels are correlated and have a mean, as activations do."""

    def __init__(self, groups=1, stride=1, dilation=1, pad=1, limit=7):
        self.random = np.random.default_rng(0)
        self.given = {"group": groups, "strides": [stride] * 2, "dilations": [dilation] * 2, "pads": [pad, 0, 0, pad]}
        self.weights = self.random.normal(size=(8, 8 // groups, 3, 2)).astype("f")
        self.bias, self.mixing = self.random.normal(size=8).astype("f"), self.random.normal(size=(8, 2))
        scales = np.abs(self.weights).max(axis=(1, 2, 3)) / limit
        qparams = QuantParams(tuple(scales.tolist()), (0,) * 8, 8, True, 0)
        window = Window((stride,) * 2, (dilation,) * 2, (pad, 0), groups)
        self.layer = Layer("slot", "x", "y", "w", "b", qparams, (-limit, limit), window, True, ALL, True)

    def sample(self):
        smooth = np.einsum("cs,ns->nc", self.mixing, self.random.normal(size=(2, 2)))[:, :, None, None]
        return (1 + smooth + self.random.normal(size=(2, 8, 9, 7)) / 8).astype("f")

    def conv(self, weights, bias, xs):
        net = Net(x=[2, 8, 9, 7])
        session = OrtSession(net.model(net("Conv", "x", weights, bias, name="y", **self.given)))
        return [session.run({"x": x})["y_out"] for x in xs]

    def fit(self, steps, spoil=lambda x: x):
        xs = [self.sample() for _ in range(24)]
        ys = self.conv(self.weights, self.bias, xs)
        shape = (len(ys[0]), *ys[0].shape[2:])
        rows = [patches(spoil(x), self.layer.window, (3, 2), shape, np.arange(np.prod(shape))) for x in xs]
        parts = [
            error_sums(self.layer, self.weights, self.bias, np.hstack(rows[at::4]), by_channel(np.vstack(ys[at::4]), 1))
            for at in range(4)
        ]
        return fit_layer(self.layer, steps, self.weights, self.bias, parts)

    def noise(self, steps, spoil=lambda x: x):
        fitted, xs = self.fit(steps, spoil), [self.sample() for _ in range(16)]
        errors = np.subtract(
            self.conv(fitted.weights, fitted.bias, map(spoil, xs)), self.conv(self.weights, self.bias, xs)
        )
        return np.mean(errors**2)


@pytest.mark.parametrize("geometry", [{}, {"groups": 8}, {"groups": 2, "stride": 2}, {"dilation": 2, "pad": 2}])
def test_each_step_lowers_the_error_on_new_samples(geometry):
    nearest, corrected, spread = (Case(**geometry).noise(steps) for steps in ([], ["bias"], ["bias", "rounding"]))
    assert spread < 0.8 * corrected and corrected < 0.9 * nearest


def test_a_refit_makes_up_for_an_input_that_shrank():
    without, refit = (Case(limit=127).noise(["bias", "rounding", *more], lambda x: 0.8 * x) for more in ([], ["refit"]))
    assert refit < without / 10


def test_a_quantizer_finds_the_same_scales_and_codes_in_fitted_weights():
    fitted = Case(limit=127).fit(["bias", "rounding", "refit"], lambda x: 0.8 * x)
    assert np.allclose(np.abs(fitted.weights).max(axis=(1, 2, 3)) / 127, fitted.qparams.scales, rtol=1e-5)
    assert np.allclose(fitted.qparams.decode(fitted.qparams.encode(fitted.weights)), fitted.weights, rtol=1e-5)


def test_scales_stay_where_they_must():
    case = Case()
    case.layer = replace(case.layer, may_rescale=False)
    assert case.fit(["bias", "rounding", "refit"], lambda x: 0.8 * x).qparams == case.layer.qparams


@pytest.mark.parametrize("value", [0, np.nan])
def test_an_input_that_says_nothing_leaves_the_nearest_codes(value):
    case = Case()
    fitted, qparams = case.fit(["rounding", "refit"], lambda x: np.full_like(x, value)), case.layer.qparams
    assert np.allclose(fitted.weights, qparams.decode(qparams.encode(case.weights)))


def test_asymmetric_weights_reach_both_ends_of_each_outputs_grid():
    case = Case()
    qparams = replace(case.layer.qparams, zero_points=(3,) * 8)
    case.layer = replace(case.layer, qparams=qparams, limits=qparams.codes)
    fitted = case.fit(["bias", "rounding", "refit"], lambda x: 0.8 * x)
    codes = fitted.qparams.encode(fitted.weights).reshape(8, -1)
    assert (codes.min(axis=1) == -128).all() and (codes.max(axis=1) == 127).all()
