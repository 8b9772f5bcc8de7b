"""Bad input exits 2 with one message that names the file, the cause and the remedy, and touches no earlier output."""

import re
import shutil
import sys

import numpy as np
import onnx
import pytest
from PIL import Image

from jobs import run_inline
from models import chain, make_twins, residual
from qbisect import InputError, cli
from qbisect.job import limits
from qbisect.job.options import make_job
from qbisect.pipeline import run_job


@pytest.fixture
def quants(tmp_path):
    return make_twins(tmp_path, chain(4))


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    """Run the command, demand a clean refusal, and give its message."""
    out = tmp_path / "out"
    out.mkdir()
    (out / "result.json").write_text("earlier")

    def run(*arguments, command="run"):
        monkeypatch.setattr(
            sys, "argv", ["qbisect", command, *map(str, arguments), *["-o", str(out)] * (command == "run")]
        )
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        message = capsys.readouterr().err
        assert (stopped.value.code, message.count("Error: "), "Traceback" in message) == (2, 1, False)
        assert {path.name: path.read_text() for path in out.iterdir()} == {"result.json": "earlier"}
        return message

    return run


def cut_short(quants):
    quants.quantized_model.write_bytes(quants.quantized_model.read_bytes()[:900])


def swap(quants):
    quants.float_model, quants.quantized_model = quants.quantized_model, quants.float_model


def replace_samples(name, write):
    def spoil(quants):
        quants.samples = quants.samples.with_name("others")
        quants.samples.mkdir()
        write(quants.samples / name)

    return spoil


def external_data_elsewhere(quants):
    onnx.save(onnx.load(quants.float_model), quants.float_model, save_as_external_data=True, size_threshold=0)
    model = onnx.load(quants.float_model, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    quants.float_model.write_bytes(model.SerializeToString())


def too_big(quants):
    with quants.float_model.open("wb") as file:
        file.truncate(limits.MODEL_BYTES + 1)


def unknown_op(quants):
    for path in (quants.float_model, quants.quantized_model):
        model = onnx.load(path)
        next(node for node in model.graph.node if node.name == "layer_1").op_type = "Wobble"
        onnx.save(model, path)


def other_layers(quants):
    model = residual()
    for tensor in model.graph.initializer:  # 3x3 kernels, where the quantized model has 1x1
        if len(tensor.dims) == 4:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.ones([*tensor.dims[:2], 3, 3], "f"), tensor.name))
    for node in model.graph.node:
        node.attribute.extend([onnx.helper.make_attribute("pads", [1] * 4)] if node.op_type == "Conv" else [])
    onnx.save(model, quants.float_model)


CASES = {
    "truncated": (cut_short, r"int8.onnx: this is not an ONNX model, or it is truncated. Export"),
    "not ONNX": (lambda t: t.float_model.write_text("<html>404</html>"), r"float.onnx: this is not an ONNX model"),
    "missing": (lambda t: t.float_model.unlink(), r"float.onnx: No such file or directory. Give"),
    "swapped": (swap, r"int8.onnx: this model is quantized. The two models are swapped"),
    "float twice": (lambda t: setattr(t, "quantized_model", t.float_model), r"float.onnx: this is a float model.*Give"),
    "other inputs": (
        lambda t: onnx.save(chain(4, side=5), t.float_model),
        r"int8.onnx was not quantized from.*takes x",
    ),
    "other layers": (other_layers, r"int8.onnx was not quantized from .*float.onnx: their weights.*Give"),
    "unknown op": (unknown_op, r"(?s)onnx: onnxruntime cannot.*Wobble"),
    "no samples": (replace_samples(".DS_Store", lambda path: path.touch()), r"others.*no samples"),
    "raw size": (replace_samples("0.bin", lambda path: path.write_bytes(bytes(100))), r"0.bin.*100 bytes"),
    "NaN": (replace_samples("0.npy", lambda path: np.save(path, np.full((1, 8, 8, 8), np.nan, "f"))), r"0.npy.*NaN"),
    "pickle": (replace_samples("0.npy", lambda path: np.save(path, np.array([{}]))), r"0.npy.*[Pp]ickle"),
    "external data": (external_data_elsewhere, r"float.onnx: its external data .* outside the model's folder.*Save"),
    "too big": (too_big, r"float.onnx: .* past the limit of 2,000 MiB. Cut"),
}


@pytest.mark.parametrize("case", CASES)
def test_bad_files(quants, refused, case):
    spoil, expected = CASES[case]
    spoil(quants)
    assert re.search(expected, refused(*quants.arguments()))


def test_too_many_nodes(quants, refused, monkeypatch):
    monkeypatch.setattr(limits, "MODEL_NODES", 3)
    assert "4 nodes are past the limit of 3" in refused(*quants.arguments())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--metric", "psnr"], "no such metric. Give one of auto"),
        (["--metric", "nowhere:score"], "no Python file nowhere.py"),
        (["--metric", "detections"], "needs decoded boxes"),
        (["--target", "tflite"], "no such target"),
        (["--recover", "80"], "--recover: '80' is not valid"),
        (["--goal", "nan"], "--goal: 'nan' is not valid"),
        (["--goal", "30", "--recover", "0.5"], "Give one of them"),
        (["--remedies", "int16,magic"], "--remedies: 'magic' is not valid"),
        (["--hb-config", "model.yaml"], "or else --hb-config"),
    ],
)
def test_bad_flags(quants, refused, flags, expected):
    assert expected in refused(*quants.arguments(), *flags)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("metrik: sqnr", "no key 'metrik'. Did you mean 'metric'"),
        ("goal: 3\ngoal: 4", "line 2: found duplicate key"),
        ("metric: sqnr\n\tgoal: 3", "line 2"),
        ("recover: 0,9", "recover: '0,9' is not valid"),
        ("workers: true", "workers: True is not valid"),
        ("- samples", "holds no settings"),
        ("metric: !!python/name:os.getcwd ''", "metric:"),
        ("#" * limits.CONFIG_BYTES + "\n", "past the limit of 1 MiB"),
    ],
    ids=lambda value: value[:12],
)
def test_bad_job_files(quants, refused, tmp_path, text, expected):
    (tmp_path / "job.yaml").write_text(text)
    message = refused(*quants.arguments(), "--config", tmp_path / "job.yaml")
    assert "job.yaml" in message and expected in message


def test_emit_needs_a_finished_run(refused, tmp_path):
    assert "no readable result.json" in refused(tmp_path / "out", "--target", "ort", command="emit")


def test_a_run_does_not_write_over_its_own_input(quants, tmp_path):
    job = make_job(
        quants.options(
            quantized_model=quants.quantized_model.rename(tmp_path / "samples/mixed.onnx"), output=quants.samples
        )
    )
    with pytest.raises(InputError, match="write over its own input"):
        run_job(job, None)


def test_a_job_file_as_windows_saves_it_is_read_and_flags_win(tmp_path):
    folder = tmp_path / "我的 模型"
    make_twins(folder, chain(4)).rescale("layer_1_out", 40)
    lines = [
        "# 任务",
        "float-model: 我的 模型\\float.onnx",
        "quantized_model: '我的 模型/int8.onnx'",
        "samples: 我的 模型\\samples\\",
        "goal: 120",
    ]
    (tmp_path / "job.yaml").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    result = run_inline(tmp_path / "job.yaml", recover=0.5, output=tmp_path / "out")
    assert (result["verdict"], result["metric"]["recover"]) == ("fixed", 0.5)


def test_a_missing_resize_is_told_before_the_first_build(build, tmp_path):
    folder = build("two_pictures")
    shutil.rmtree(folder / "model_output")
    Image.new("RGB", (77, 55)).save(tmp_path / "0.png")
    (tmp_path / "images.txt").write_text("0.png 0.png")
    with pytest.raises(InputError, match="--resize"):
        run_inline(hb_config=folder / "model.yaml", samples=tmp_path / "images.txt", output=tmp_path)
