"""Tiny models on Qualcomm's real compiler and emulator."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

from jobs import run_inline
from models import Net, chain, make_twins
from qbisect.errors import InputError
from qbisect_workers.qnn.emulator import QnnToolchain
from scores import held_out, outputs_of, sqnr_db

needs_qnn = pytest.mark.skipif(not find_spec(QnnToolchain.module), reason="needs the extra qbisect[qnn]")

# As a user opens the model, with none of the product's code.
ON_THE_NPU = """
import sys, numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
options = ort.SessionOptions()
options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
settings = {"backend_path": qnn.get_qnn_htp_path(), "offload_graph_io_quantization": "0", "htp_arch": "68"}
options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == qnn.EP_NAME], settings)
session = ort.InferenceSession("out/mixed.onnx", options, enable_fallback=0)
np.save("outputs.npy", [session.run(None, dict(np.load(f"samples/{at}.npz")))[0] for at in range(32)])
"""


def db_on_the_npu(twins):
    folder = twins.samples.parent
    subprocess.run(
        [sys.executable, "-c", ON_THE_NPU], cwd=folder, check=True, env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    )
    return sqnr_db(outputs_of(twins.float_model, twins.feeds), np.load(folder / "outputs.npy"))


@needs_qnn
def test_a_plan_runs_wholly_on_an_old_chip_with_the_measured_score(tmp_path):
    twins = make_twins(tmp_path, chain(6), per_channel=True)
    twins.rescale("layer_2_out", 40)
    result = run_inline(**twins.options(target="qnn", chip="QCS6490", metric="sqnr", goal=25, remedies="int16"))
    assert (result["verdict"], result["ship"], result["ship_files"]) == ("fixed", "yes", ["mixed.onnx"])
    assert "emulator" in result["summary"] and [each["node"] for each in result["overrides"]] == ["layer_2"]
    assert db_on_the_npu(twins) == pytest.approx(held_out(result, "plan"), abs=1)


@needs_qnn
def test_what_a_quantizer_leaves_in_float_or_the_npu_lacks_is_put_into_ops_that_it_has(tmp_path):
    net = Net(x=["batch", 8, 8, 8])
    x = net.conv("x")
    x = net("Mul", net("Mul", x, net("Add", net("Erf", net("Div", x, 2**0.5)), 1.0)), 0.5)
    x = net("BatchNormalization", x, np.linspace(0.5, 2, 8), np.ones(8), np.zeros(8), np.ones(8))
    x = net("LayerNormalization", net("Neg", net("Div", x, 6.0)), np.linspace(0.5, 2, 8), np.zeros(8))
    twins = make_twins(tmp_path, net.model(net.conv(x), opset=17))
    result = run_inline(**twins.options(quantized_model=None, target="qnn", metric="sqnr", goal=15))
    assert result["ship"] == "yes" and any("fixed shapes" in note for note in result["notes"])
    assert db_on_the_npu(twins) > 15


@needs_qnn
@pytest.mark.parametrize("term", [np.linspace(-4, 4, 8).reshape(8, 1, 1), 3.0], ids=["by channel", "one number"])
def test_a_constant_behind_a_transposed_conv_is_not_lost(tmp_path, term):
    net = Net(x=[1, 8, 8, 8])
    larger = net("ConvTranspose", "x", net.random.normal(size=(8, 8, 2, 2)) / 4, kernel_shape=[2, 2], strides=[2, 2])
    twins = make_twins(tmp_path, net.model(net("Add", larger, term)), per_channel=True)
    assert run_inline(**twins.options(target="qnn", metric="sqnr", goal=30))["verdict"] == "healthy"
    assert db_on_the_npu(twins) > 30


@needs_qnn
def test_a_dead_channel_gives_no_wild_values(tmp_path):
    net = Net(x=[1, 32, 8, 8])
    sizes = np.where(np.arange(32) % 2, 10.0 ** -np.linspace(4, 12, 32), 1).reshape(-1, 1, 1, 1)
    y = net("Conv", "x", net.random.normal(size=(32, 1, 5, 5)) * sizes, sizes.ravel(), group=32, pads=[2] * 4)
    twins = make_twins(tmp_path, net.model(y), per_channel=True)
    assert run_inline(**twins.options(target="qnn", metric="sqnr", goal=25))["verdict"] == "healthy"
    assert db_on_the_npu(twins) > 25


@needs_qnn
def test_an_op_that_the_npu_cannot_run_is_named(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    twins = make_twins(tmp_path, net.model(net.conv(net("Acosh", net("Add", net.conv("x"), 9.0), name="odd"))))
    with pytest.raises(InputError, match="leaves Acosh to the CPU, first at odd"):
        run_inline(**twins.options(target="qnn"))


def test_without_the_extra_one_message_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setattr(QnnToolchain, "marker", "nothing")
    monkeypatch.setattr(QnnToolchain, "module", "nothing")
    twins = make_twins(tmp_path, chain(2))
    with pytest.raises(InputError, match=r"pip install 'qbisect\[qnn\]'"):
        run_inline(**twins.options(target="qnn"))
    assert run_inline(**twins.options(target="qnn", builds=0))["ship"] == "not_yet"


def test_an_unknown_chip_is_refused_with_those_that_are_known(tmp_path):
    with pytest.raises(InputError, match=r"--chip sm1: .* v73 \(sm8550"):
        run_inline(**make_twins(tmp_path, chain(2)).options(target="qnn", chip="sm1"))
