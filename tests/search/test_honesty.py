"""Whatever the graph and its faults, `healthy` and `fixed` are true of the file, run as a user runs it."""

from contextlib import suppress

import numpy as np
import pytest
from onnxruntime.quantization import QuantType

from jobs import run_inline
from models import Net, make_twins
from scores import held_out, shipped_db

LEAST_DB = 29  # where no task is known, a drop of 1% stands for 30 dB. Other samples may give a little less.


def random_graph(random):
    net = Net(random.integers(1000), x=[1, 8, 4, 8])
    outlier = np.where(np.arange(8) == random.integers(8), 80.0, 0.0)
    blocks = [
        lambda x: net.conv(x),
        lambda x: net("Relu", net.conv(x, gain=1.5)),
        lambda x: net("Add", x, net("Tanh", net.conv(x))),
        lambda x: net("Sub", net("Add", x, outlier), outlier),
        lambda x: net("MatMul", net("Add", x, outlier), random.normal(size=(8, 8)) * (outlier == 0)[:, None] / 3),
        lambda x: net("Softmax", net("Add", net.conv(x, gain=3), -1e7 * outlier), axis=-1),
        lambda x: net("Log", net("Add", net("Mul", x, x), 1e-4)),
        lambda x: net("Transpose", net("Sigmoid", x), perm=[0, 3, 2, 1]),
    ]
    tensors = ["x"]
    for index in random.integers(len(blocks), size=4):
        tensors.append(blocks[index](tensors[-1]))
    return net.model(net.conv(tensors[-1], "head"), opset=int(random.choice([13, 21]))), tensors


def run_case(folder, seed):
    random = np.random.default_rng(seed)
    model, tensors = random_graph(random)
    kind = (QuantType.QUInt8, QuantType.QInt8)[random.integers(2)]
    quants = make_twins(folder, model, activation_type=kind, per_channel=bool(random.integers(2)))
    with suppress(StopIteration):  # the quantizer may have fused that tensor away
        quants.rescale(random.choice(tensors[1:]), random.choice([0, 0.3, 1, 25]))
    if random.random() < 0.3:
        quants.coarsen_weights("head", 30)
    return quants, run_inline(**quants.options(metric="sqnr"))


@pytest.mark.parametrize("seeds", [range(0, 6), range(6, 12)])
def test_an_independent_run_confirms_each_good_verdict(tmp_path, seeds):
    good = 0
    for seed in seeds:
        quants, result = run_case(tmp_path / str(seed), seed)
        if result["verdict"] in ("healthy", "fixed"):
            good += 1
            claim = held_out(result, "plan" if result["verdict"] == "fixed" else "int8")
            assert shipped_db(quants) == pytest.approx(claim, abs=1), seed
            fresh = np.random.default_rng(seed).uniform(-1, 1, (16, 1, 8, 4, 8)).astype("f")
            assert shipped_db(quants) >= LEAST_DB, seed
            assert shipped_db(quants, [{"x": x} for x in fresh]) >= LEAST_DB - 3, seed
    assert good > len(seeds) / 2
