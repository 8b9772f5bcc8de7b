"""From a float model to its layers in int8."""

from itertools import product

import numpy as np
import onnx
import pytest

from models import Net
from qbisect.backends.cpu.choices import Choice, choices_for, fit_of, ranked_plans
from qbisect.backends.cpu.one_token import keep_one_token
from qbisect.backends.cpu.schemes import Moments, Scheme
from qbisect.metrics.scoring import decibels
from qbisect.model.graphs import copy_of
from qbisect.model.pair import showing
from qbisect_workers.graph.cpu_layers import Layer, find_layers, linear_maps
from qbisect_workers.graph.cpu_nodes import in_int8
from qbisect_workers.graph.cpu_weights import PAIR, safe_codes, safe_steps, with_weights
from qbisect_workers.runtimes.sessions import OrtSession, default_options


def run(model, x):
    return list(OrtSession(model, default_options()).run({"x": x}).values())


def sqnr_db(model, other, x):
    return min(decibels(np.sum(a**2), np.sum((a - b) ** 2)) for a, b in zip(run(model, x), run(other, x), strict=True))


def moments(values, axis):
    rows = np.moveaxis(values, axis, -1).reshape(8, -1, values.shape[axis]).astype(float)
    return Moments(rows.min(1), rows.max(1), rows.sum(1), np.square(rows).sum(1), np.ones_like(rows).sum(1))


def facts(model, layer, x):
    names = [layer.input, *layer.outputs[: layer.conv]]
    seen = [moments(x if name == "x" else run(showing(model, [name]), x)[0], layer.axis) for name in names]
    return np.hstack([matrix for matrix, _ in linear_maps(model.graph, layer)]), seen


def quantized(model, x, scheme):
    fits = {}
    for layer in find_layers(model.graph):
        fit = fit_of(Choice(layer, scheme), *facts(model, layer, x), unbiased=True)
        fits[layer] = with_weights(fit, linear_maps(model.graph, layer))
    return in_int8(model, fits)


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def ops(model):
    return [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(
    "scheme", [Scheme(*each) for each in product((False, True), (0.0, 0.5), (False, True))], ids=repr
)
def test_every_scheme_computes_the_float_layers(scheme):
    net = Net(x=["rows", 33])
    gemm = net("Gemm", "x", normal(20, 33), normal(1, 20), transB=1, alpha=0.5, beta=3.0)
    model = net.model(gemm, net("MatMul", "x", normal(33, 7, seed=2)), opset=11)
    x = normal(64, 33) + 1
    mixed = quantized(model, x, scheme)
    assert ops(mixed).count("MatMulIntegerToFloat") == 2
    assert sum("Quantize" in op for op in ops(mixed)) == 1
    assert sqnr_db(model, mixed, x) > 33
    onnx.checker.check_model(mixed)


@pytest.mark.parametrize(("spelled_out", "shared"), list(product((False, True), repeat=2)))
def test_smoothing_goes_into_a_layer_norm_that_nothing_else_reads(spelled_out, shared):
    net, gain, offset = Net(x=["rows", 32]), np.r_[60.0, np.ones(31)], np.r_[0, 40.0, np.zeros(30)]
    norm = net("Add", net("Mul", "x", gain), offset) if spelled_out else net("LayerNormalization", "x", gain, offset)
    outputs = [net("MatMul", norm, normal(32, 32) / np.r_[60, 40, np.ones(30)][:, None]), *[net("Neg", norm)] * shared]
    model, x = showing(net.model(*outputs, opset=17), outputs), normal(64, 32)
    plain, smooth = (quantized(model, x, scheme) for scheme in (Scheme(), Scheme(strength=0.75, centred=True)))
    assert sqnr_db(model, smooth, x) > sqnr_db(model, plain, x) + 15
    assert len(ops(smooth)) - len(ops(plain)) == 2 * shared


@pytest.mark.parametrize(("kernel", "pads"), [([3, 2], [1, 0, 1, 1]), ([3], [1, 0])])
def test_convs_in_a_row_stay_in_int8_and_keep_their_relu(kernel, pads):
    rank = len(kernel)
    net = Net(x=["n", 5, *[9] * rank])
    first = net("Relu", net("Conv", "x", normal(6, 5, *kernel), normal(6), pads=pads, strides=[2, 1][:rank]))
    model, x = net.model(net("Conv", first, normal(4, 6, *[1] * rank))), normal(8, 5, *[9] * rank)
    mixed = quantized(model, x, Scheme())
    assert ops(mixed) == ["QuantizeLinear", "QLinearConv", "QLinearConv", "DequantizeLinear"]
    assert sqnr_db(model, mixed, x) > 28


def test_only_products_with_constant_weights_are_layers():
    net = Net(x=[8, 8], image=[1, 4, 4, 4])
    outputs = [
        net("MatMul", "x", "x"),
        net("MatMul", normal(8, 8), "x"),
        net("Gemm", "x", normal(8, 8), transA=1),
        net("Gemm", "x", normal(8, 8), normal(8, 8)),
        net("Conv", "image", normal(4, 1, 1, 1), group=4),
        net("MatMul", "x", normal(8, 8), name="layer"),
    ]
    assert [layer.nodes for layer in find_layers(net.model(*outputs).graph)] == [("layer",)]


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_no_kernel_saturates_on_the_largest_inputs_and_weights(op):
    weights = np.abs(normal(64, 16)) + 3
    net = Net(x=["n", 64, 2, 2] if op == "Conv" else ["n", 64])
    model = net.model(net(op, "x", weights.T[:, :, None, None] if op == "Conv" else weights))
    x = np.ones((8, 64, 2, 2) if op == "Conv" else (8, 64), np.float32)
    assert sqnr_db(model, quantized(model, x, Scheme()), x) > 45


def test_safe_weights_have_more_than_seven_bits():
    weights = normal(255, 64)
    steps = safe_steps(weights)
    assert np.mean(np.abs(weights).max(0) / steps) > 1.3 * 63
    codes = safe_codes(np.round(weights / steps + 3 * normal(255, 64, seed=2))).astype(int)
    assert np.abs(codes[:-1:2] + codes[1::2]).max() == PAIR


def test_a_layer_that_saves_nothing_or_is_not_finite_has_only_float():
    layer, x = Layer("x", ("node",), ("y",), conv=False), normal(64, 512)
    assert [c.scheme for c in choices_for(layer, normal(512, 8), [moments(x, -1)], True)] == [None]
    assert choices_for(layer, normal(512, 512), [moments(x, -1)], True)[0].scheme
    x[0, 0] = np.inf
    assert [c.scheme for c in choices_for(layer, normal(512, 512), [moments(x, -1)], True)] == [None]


def test_the_ladder_gives_up_the_worst_layers_first_and_never_all():
    layers = [Layer(f"x{index}", (f"node{index}",), (f"y{index}",), conv=False) for index in range(16)]
    choices = [[Choice(layer, Scheme(), 1.0, 1.0), Choice(layer, None)] for layer in layers]
    plans = ranked_plans(choices, {layer: index for index, layer in enumerate(layers)})
    floats = [[choice.layer for choice in plan if not choice.scheme] for plan in plans]
    assert floats == [layers[-count:] for count in (2, 4, 8, 12)]


def classifier(token=0, mixing=None, flattened=False):
    net = Net(x=[2, 6, 16] if flattened else ["batch", "tokens", 16])
    x = net("Softmax", net("MatMul", "x", normal(16, 16), name="early"), axis=1)
    y = net("LayerNormalization", x, normal(16), normal(16))
    if flattened:
        y = net(
            "Reshape", net("Gemm", net("Reshape", y, [12, 16]), normal(16, 16), normal(16), name="late"), [2, 6, 16]
        )
    else:
        y = net("MatMul", y, normal(16, 16), name="late")
    y = net("Add", x, net("Tanh", y))
    y = net("Sub", y, net("ReduceMean", y, axes=[-1]))
    y = mixing(net, y) if mixing else y
    return net.model(net("Gather", y, np.array(token), axis=1), opset=17)


@pytest.mark.parametrize(("token", "flattened"), list(product((0, -1), (False, True))))
def test_the_last_layers_compute_only_the_token_that_is_read(token, flattened):
    model, x = classifier(token, flattened=flattened), normal(2, 6, 16)
    narrow = copy_of(model)
    changed = keep_one_token(narrow)
    assert "late" in changed and "early" not in changed
    assert run(showing(narrow, ["late_out"]), x)[0].size == 2 * 16
    assert sqnr_db(model, narrow, x) > 100


@pytest.mark.parametrize(
    "model",
    [
        classifier(token=2),
        classifier(mixing=lambda net, y: net("Sub", y, net("ReduceMean", y, axes=[1]))),
        classifier(mixing=lambda net, y: net("Add", y, normal(6, 16))),
        classifier(mixing=lambda net, y: net("LayerNormalization", y, normal(6, 16), axis=1)),
    ],
)
def test_layers_stay_whole_where_the_other_tokens_count(model):
    assert keep_one_token(copy_of(model)) == []


def test_layers_stay_whole_where_all_tokens_are_an_output_too():
    model = classifier()
    model.graph.output.append(onnx.ValueInfoProto(name="late_out"))
    assert keep_one_token(model) == []
