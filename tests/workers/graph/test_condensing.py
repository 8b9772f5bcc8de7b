"""A condensed model computes what the model does."""

from collections import Counter

import numpy as np
import pytest

from models import Net
from qbisect_workers.graph.condensing import condensed
from qbisect_workers.graph.subgraphs import Extractor
from qbisect_workers.runtimes.sessions import OrtSession


def checked(model):
    """The ops of the condensed model."""
    short = condensed(model, Extractor(model).values)
    sample = {"x": np.random.default_rng(1).normal(0, 3, (2, 8, 4, 4)).astype("f")}
    before, after = (OrtSession(each).run(sample) for each in (model, short))
    for name, values in before.items():
        np.testing.assert_allclose(after[name], values, rtol=1e-4, atol=1e-5 * np.abs(values).max())
    return Counter(node.op_type for node in short.graph.node)


def test_a_spelt_out_hardswish_between_scales_takes_four_nodes():
    net = Net(x=[2, 8, 4, 4])
    x = net("Add", net("Mul", [0.7], net.conv("x")), [-0.2])
    x = net("Div", net("Mul", x, net("Clip", net("Add", x, 3.0), 0.0, 6.0)), 6.0)
    model = net.model(net.conv(net("Add", net("Mul", x, -1.5), 0.1)))
    assert checked(model) == {"Conv": 2, "BatchNormalization": 2, "HardSigmoid": 1, "Mul": 1}


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_keep_their_values(seed):
    net, random, tensors = Net(seed, x=[2, 8, 4, 4]), np.random.default_rng(seed), ["x"]

    def operand():
        kinds = [random.normal(), tensors[-1], str(random.choice(tensors)), random.normal(size=(8, 1, 1))]
        return kinds[random.choice(4, p=[0.6, 0.15, 0.15, 0.1])]

    for op in random.choice(["Add", "Mul", "Div", "Clip", "Sub", "Identity"], 12):
        operands = {
            "Clip": [tensors[-1], float(random.choice([0, -1])), 6.0],
            "Div": [tensors[-1], random.uniform(0.5, 2)],
            "Identity": [tensors[-1]],
        }.get(op, [tensors[-1], operand()][:: random.choice([1, -1])])
        tensors.append(net(op, *operands))
    checked(net.model(tensors[-1], tensors[4]))
