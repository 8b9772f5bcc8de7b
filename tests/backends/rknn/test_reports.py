"""Reading a build of the toolkit, and finding its tensors in the user's graph. No toolkit runs here."""

import json

import numpy as np
import pytest

from jobs import run_inline
from models import Net, chain, make_twins
from qbisect.backends.rknn.backend import speed_of
from qbisect.backends.rknn.builds import Report, normalization
from qbisect.backends.rknn.matching import cycles_by_op, find_ops, find_owners, on_cpu
from qbisect.errors import InputError
from qbisect.job.options import make_job
from qbisect_workers.rknn.simulator import RknnToolchain

NODES = [
    ("exDataConvert", "x__cvt", ["x"], ["x_int8"]),
    ("Conv", "conv", ["x_int8", "w"], ["conv_out"]),
    ("Relu", "relu", ["conv_out"], ["relu_out"]),
    ("Reshape", "shuffle_rs", ["relu_out"], ["shuffle_rs"]),
    ("Conv", "conv_1_part", ["shuffle_rs", "v"], ["part"]),
    ("Add", "conv_1", ["part", "x_int8"], ["y_int8"]),
]
SEEN = {
    "x_int8": (0, 1),
    "conv_out": (-3, 2),
    "relu_out": (0, 2),
    "shuffle_rs": (0, 2),
    "part": (-7, 7),
    "y_int8": (-5, 6),
}
USERS = {"x": (0, 1), "gate": (0, 1), "conv_out": (-3, 2), "relu_out": (0, 2), "y": (-5.0001, 6)}


def report(*rows):
    found = {
        name: {
            "dtype": "int8",
            "ori_min": [low],
            "ori_max": [high],
            "min": [0 if name == "conv_out" else low],
            "max": [high],
        }
        for name, (low, high) in SEEN.items()
    }
    rows = [("InputOperator", "CPU", 0, 0, "x"), *rows]
    log = "".join(
        f"D RKNN: [0] {at} {kind} INT8 {place} (1,8) (1,8) {kib * 10 * bool(cycles)}/{cycles}/{cycles}"
        f"  {kib}  {kind}:{name}  \n"
        for at, (kind, place, cycles, kib, name) in enumerate(rows)
    )
    texts = {"found": json.dumps(found), "nodes": json.dumps(NODES), "log": log}
    return Report({name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()})


def test_tensors_are_found_by_their_values_whatever_their_names():
    owners = find_owners(report(), USERS)
    assert owners == {
        "x_int8": "x",
        "conv_out": "relu_out",
        "relu_out": "relu_out",
        "shuffle_rs": "relu_out",
        "y_int8": "y",
    }
    assert find_ops(report().nodes, owners)["part"] == "y"


def test_a_layer_without_cycles_costs_its_traffic_and_one_on_the_cpu_is_named():
    built = report(
        ("ConvRelu", "NPU", 500, 4, "conv"),
        ("Reshape", "NPU", 0, 3, "shuffle_rs"),
        ("ConvAdd", "CPU", 70, 1, "conv_1_part_ConvAdd"),
    )
    ops = find_ops(built.nodes, find_owners(built, USERS))
    assert cycles_by_op(built, ops) == {"relu_out": 530, "y": 70}
    assert on_cpu(built, ops) == {"y"}


@pytest.mark.parametrize(("cycles", "kib", "ratio"), [(1200, 100, 1.2), (1000, 160, 1.3)])
def test_a_limit_holds_by_the_compilers_count_and_with_what_it_leaves_out(cycles, kib, ratio):
    first = report(("Conv", "NPU", 1000, 4, "conv"), ("Concat", "NPU", 0, 100, "join"))
    speed = speed_of(report(("Conv", "NPU", cycles, 4, "conv"), ("Concat", "NPU", 0, kib, "join")), first)
    assert (speed.latency_us + speed.margin_us) / speed_of(first, first).latency_us == pytest.approx(ratio)


def test_only_an_image_with_its_channels_first_gets_a_mean_and_a_std(tmp_path):
    job = make_job(make_twins(tmp_path, chain(1)).options(mean="1,2,3", std=58))
    models = (net.model(net("Relu", "x")) for net in (Net(x=[1, 3, 8, 8]), Net(x=[1, 8, 8, 3])))
    assert [normalization(job, model) for model in models] == [
        {"mean_values": [[1, 2, 3]], "std_values": [[58] * 3]},
        {},
    ]


@pytest.mark.parametrize("options", [{}, {"toolchain": "."}])
def test_without_the_toolkit_one_message_says_how_to_install_it(tmp_path, monkeypatch, options):
    monkeypatch.setattr(RknnToolchain, "marker", "nothing")
    with pytest.raises(InputError, match="Install rknn-toolkit2"):
        run_inline(**make_twins(tmp_path, chain(1)).options(target="rknn", **options))
