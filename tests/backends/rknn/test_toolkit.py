"""Tiny models on Rockchip's real compiler and simulator."""

import subprocess

import numpy as np
import pytest
from PIL import Image

from jobs import run_inline
from models import Net, make_twins
from qbisect.errors import InputError
from qbisect_workers.rknn.simulator import RknnToolchain
from scores import held_out, outputs_of, sqnr_db

FOLDER = RknnToolchain().folder
pytestmark = pytest.mark.skipif(not FOLDER, reason="needs rknn-toolkit2: set QBISECT_TOOLCHAIN_RKNN to its environment")

# As a user builds the config, with none of the product's code, and on other calibration images than the run's.
BUILD_AGAIN = """
import numpy as np, pathlib, cv2
from rknn.api import RKNN
model = pathlib.Path("out/float_fitted.onnx" if pathlib.Path("out/float_fitted.onnx").exists() else "float.onnx")
first, second = RKNN(), RKNN()
first.config(mean_values=[[120, 110, 100]], std_values=[[60, 60, 60]], target_platform="rk3588")
first.load_onnx(str(model))
pathlib.Path("one.txt").write_text("0.png")
first.hybrid_quantization_step1("one.txt")
second.hybrid_quantization_step2(f"{model.stem}.model", f"{model.stem}.data", "out/rknn.quantization.cfg")
second.init_runtime()
np.save("outputs.npy", [second.inference([cv2.imread(f"{at}.png")[None, ..., ::-1]])[0] for at in range(3, 32, 4)])
"""


def test_the_config_builds_the_measured_model_from_a_dataset_of_images(tmp_path):
    net = Net(x=[1, 3, 16, 16])
    gains = np.array([200, *[1] * 7]).reshape(8, 1, 1)
    x = net("Relu", net("Conv", "x", net.random.normal(size=(8, 3, 1, 1)) * gains[..., None], np.ones(8), name="loud"))
    x = net("Relu", net("Conv", x, net.random.normal(size=(8, 8, 1, 1)) / gains, np.ones(8)))
    pixels = net.random.integers(0, 256, (32, 16, 16, 3), np.uint8)
    feeds = [{"x": ((each - [120, 110, 100]) / 60).transpose(2, 0, 1)[None].astype("f")} for each in pixels]
    twins = make_twins(tmp_path, net.model(net.conv(x)), feeds)
    for at, each in enumerate(pixels):
        Image.fromarray(each).save(tmp_path / f"{at}.png")
    (tmp_path / "dataset.txt").write_text("".join(f"./{at}.png\n" for at in range(32)))

    options = {
        "quantized_model": None,
        "samples": tmp_path / "dataset.txt",
        "mean": "[[120, 110, 100]]",
        "std": 60,
        "color": "rgb",
    }
    result = run_inline(
        **twins.options(**options, target="rknn", toolchain=FOLDER, metric="sqnr", goal=32, remedies="all")
    )
    assert (result["verdict"], result["ship_files"]) == ("fixed", ["model.rknn"]) and "simulator" in result["summary"]
    assert (tmp_path / "out/model.rknn").read_bytes().startswith(b"RKNN") and "mean_values" in result["actions"][0]

    subprocess.run(
        [FOLDER / "bin/python3", "-I", "-c", BUILD_AGAIN],
        cwd=tmp_path,
        check=True,
        env=RknnToolchain(str(FOLDER)).environment,
    )
    again = sqnr_db(outputs_of(twins.float_model, feeds[3::4]), np.load(tmp_path / "outputs.npy"))
    assert again == pytest.approx(held_out(result, "plan"), abs=1.5) and again > held_out(result, "int8") + 6


def test_a_model_of_two_sequences_is_built_behind_a_command(tmp_path):
    net = Net(x=["batch", 12, 16], y=["batch", 12, 16])
    x = net("Add", net("MatMul", "x", net.random.normal(size=(16, 16)) / 4), net.random.normal(size=16))
    x = net("MatMul", net("Softmax", net("Add", x, "y"), axis=-1), net.random.normal(size=(16, 8)))
    twins, command = make_twins(tmp_path, net.model(x)), f"env PATH={FOLDER / 'bin'}"
    result = run_inline(
        **twins.options(target="rknn", toolchain_command=command, metric="sqnr", goal=42, remedies="int16")
    )
    assert result["verdict"] == "fixed" and held_out(result, "int8") < 42
    assert "float16" in (tmp_path / "out/rknn.quantization.cfg").read_text() and "float_fitted.onnx" in result["files"]


def test_an_op_that_the_toolkit_lacks_is_named(tmp_path):
    net = Net(x=[1, 8, 8, 8])
    twins = make_twins(tmp_path, net.model(net("Det", net.conv("x"))))
    with pytest.raises(InputError, match=r"cannot build it: .*Det"):
        run_inline(**twins.options(target="rknn", toolchain=FOLDER))
