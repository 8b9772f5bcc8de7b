"""The command and the Python function, with a real Ray."""

import ipaddress
import json
import re
import shutil
import subprocess
import sys

import onnx
import pytest
import yaml

import qbisect
from jobs import qbisect as command
from jobs import run_inline
from models import chain, make_twins
from places import ROOT

NAMES = {1: "<script>alert(1)</script>", 3: "[red]", 5: "a: b #c\x1b[2J"}


def test_the_demo_finds_the_shared_scale_and_wins_the_detections_back(demo, demo_result):
    folder, done = demo
    scores = {score["model"]: score["value"] for score in demo_result["scores"] if score["samples"] == "holdout"}
    assert scores["int8"] < 0.1 and scores["plan"] > 0.9
    assert (demo_result["verdict"], demo_result["culprits"][0]["cause"]) == ("fixed", "shared_scale")
    assert all((folder / name).stat().st_size for name in ("mixed.onnx", "ort_overrides.json", "report.html"))
    assert all(text in done.stdout for text in ("fixed", "decode.Concat", "Plan:", "mixed.onnx"))
    assert " left" in done.stderr


def test_one_worker_gives_the_plan_of_two_from_python(demo, demo_result, tmp_path):
    models = ROOT / "bisect/qbisect/demo"
    options = {"samples": demo[0] / "samples.npy", "metric": "detections", "workers": 1, "output": tmp_path}
    result = qbisect.run(models / "float.onnx", models / "int8.onnx", **options)
    assert (result["work"]["workers"], demo_result["work"]["workers"]) == (1, 2)
    assert result["overrides"] == demo_result["overrides"]
    assert result == json.loads((tmp_path / "result.json").read_text())


def test_the_demo_contacts_loopback_alone(demo):
    trace = demo[0].with_suffix(".trace")
    if not trace.exists():
        pytest.skip("needs strace, and must not be traced already")
    found = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert found and all(ipaddress.ip_address(text.removeprefix("::ffff:")).is_loopback for text in found)


def test_the_example_job_runs(tmp_path):
    assert run_inline(ROOT / "configs/demo.yaml", output=tmp_path)["verdict"] == "fixed"


def test_the_command_does_not_import_ray():
    """So `submit` works with any Ray on the submitter's machine, and a caller may still set Ray up."""
    subprocess.run(
        [sys.executable, "-c", "import sys, qbisect.cli.commands; assert 'ray' not in sys.modules"], check=True
    )


def test_the_example_job_for_a_board_runs(tmp_path):
    assert run_inline(ROOT / "configs/rdk_x5.yaml", output=tmp_path, builds=0)["verdict"] == "fixed"


def test_names_stay_text_on_the_terminal_and_in_every_config(tmp_path):
    quants, out = make_twins(tmp_path, chain(8, names=NAMES)), tmp_path / "my [red] out"
    for name, factor in zip(NAMES.values(), (40, 46, 52), strict=True):
        quants.rescale(f"{name}_out", factor)
    done = command("run", *quants.arguments(), "--goal", 120, "-o", out, "--workers", 1)
    assert done.returncode == 1 and "out_of_reach" in done.stdout
    assert "[red]" in done.stdout and "a: b #c\\x1b[2J" in done.stdout and "\x1b" not in done.stdout
    assert f"'{out}/mixed.onnx'" in done.stdout
    assert "<script>alert" not in (out / "report.html").read_text()
    tensors = {f"{name}_out" for name in NAMES.values()}
    assert tensors <= json.loads((out / "ort_overrides.json").read_text()).keys()
    for target in ("hb_mapper", "hb_compile", "qairt"):
        assert "unverified" in command("emit", out, "--target", target).stdout
    readers = {node.name for node in onnx.load(quants.float_model).graph.node if node.input[0] in tensors}
    assert readers <= yaml.safe_load((out / "hb_mapper.yaml").read_text())["model_parameters"]["node_info"].keys()
    assert readers <= json.loads((out / "quant_config.json").read_text())["node_config"].keys()
    assert tensors <= {
        each["name"] for each in json.loads((out / "encodings.json").read_text())["activation_encodings"]
    }


def test_an_output_folder_of_format_1_still_emits(tmp_path):
    shutil.copy(ROOT / "tests/fixtures/format_1/result.json", tmp_path)
    assert command("emit", tmp_path, "--target", "ort").returncode == 0
    assert json.loads((tmp_path / "ort_overrides.json").read_text())["detections"] == [{"quant_type": "QUInt16"}]


def test_the_corpus_detector_is_fixed_with_few_quantizers(corpus, tmp_path):
    folder = corpus / "fastestdet"
    paths = {"float_model": folder / "qdq/float.onnx", "quantized_model": folder / "qdq/int8.onnx"}
    samples = {"samples": folder / "cal", "holdout": folder / "val"}
    result = run_inline(**paths, **samples, metric="sqnr", recover=0.8, output=tmp_path)
    assert result["gap_closed"]["value"] >= 0.7 and result["plan"]["quantizers"] <= 60
