"""Only a quantizer that changes no value is left out."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from models import Net
from qbisect_workers.graph.edits import Clamp, Quantize, QuantParams, apply_edits
from qbisect_workers.graph.repeats import Repeats
from qbisect_workers.runtimes.sessions import OrtSession

FIRST = QuantParams((0.05,), (100,), 8, False)


def output_of(model, edits):
    model = copy.deepcopy(model)
    apply_edits(model, edits, {})
    (output,) = OrtSession(model).run({"x": np.random.default_rng(0).normal(0, 4, (1, 8, 4, 4)).astype("f")}).values()
    return output


@pytest.mark.parametrize(
    ("op", "number", "changes", "repeats"),
    [
        ("Mul", 3.0, {"scales": (0.15,)}, True),
        ("Div", 4.0, {"scales": (0.0125,)}, True),
        ("Transpose", None, {}, True),
        ("Mul", -3.0, {"scales": (0.15,)}, False),
        ("Mul", 3.0, {"scales": (0.1502,)}, False),
        ("Mul", 3.0, {"scales": (0.15,), "zero_points": (20,)}, False),
        ("Mul", 3.0, {"scales": (0.15,), "limits": (50, 200)}, False),
        ("Add", 0.02, {}, False),
    ],
)
def test_a_quantizer_is_left_out_just_where_it_changes_nothing(op, number, changes, repeats):
    net = Net(x=[1, 8, 4, 4])
    first = net("Identity", "x")
    second = net(op, first, *[number] * (number is not None))
    model, edits = net.model(second), [Quantize(first, FIRST), Quantize(second, replace(FIRST, **changes))]
    assert Repeats(model.graph).without(edits) == edits[: 2 - repeats]
    assert np.allclose(output_of(model, edits), output_of(model, edits[:1]), rtol=1e-5) == repeats


def test_an_edit_between_the_two_or_of_the_number_counts():
    net = Net(x=[1, 8, 4, 4])
    first, number = net("Identity", "x"), net("Identity", 3.0)
    between = net("Identity", first)
    second = net("Mul", number, between)
    repeats = Repeats(net.model(second).graph)
    both = [Quantize(first, FIRST), Quantize(second, replace(FIRST, scales=(0.15,)))]
    assert len(repeats.without([*both, Quantize(number, QuantParams((3 / 255,), (0,), 8, False))])) == 2
    assert len(repeats.without([*both, Quantize(number, QuantParams((0.7,), (0,), 8, False))])) == 3
    assert len(repeats.without([*both, Clamp(between, -0.33, 0.33)])) == 3
