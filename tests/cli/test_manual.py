"""The commands and programs of docs/usage.md and docs/inputs.md, as they are written there."""

import json
import os
import re
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

from models import Net, make_twins
from places import ROOT
from qbisect.cli.commands import app
from qbisect.job.options import INTERNAL, Job
from scores import outputs_of

MANUAL = "".join((ROOT / "docs" / name).read_text() for name in ("usage.md", "inputs.md"))
BLOCKS = re.findall(r"```(\w*)\n(.*?)```", MANUAL, re.DOTALL)
NAMED = re.compile(r"# (\w+\.\w+)\n")
ON_RAY = """
result = qbisect.run(model, "int8.onnx", samples=iter(images), metric=lambda a, b: closeness(a[0], b[0]), goal=0.9,
                     remedies="int16", workers=2, output="on-ray")
print(result["verdict"], result["work"]["workers"])
"""


def classifier(gain):
    """Of an image's colour, into four classes."""
    net = Net(x=[1, 3, 16, 16])
    features = net("GlobalAveragePool", net.conv(net("Sub", "x", 0.5), "stem", (3, 8)))
    return net.model(net("Flatten", net.conv(features, "head", (8, 4), gain)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With the files that the manual names. The int8 model has a wrong scale at `stem`."""
    random = np.random.default_rng(0)
    pixels = np.uint8(random.integers(0, 190, (400, 1, 1, 3)) + random.integers(0, 64, (400, 16, 16, 3)))
    images = np.float32(pixels).transpose(0, 3, 1, 2) / 255
    onnx.save(classifier(60), tmp_path / "retrained.onnx")
    scores = outputs_of(tmp_path / "retrained.onnx", [{"x": image[None]} for image in images]).reshape(-1, 4)
    clear = np.argsort(-np.diff(np.sort(scores)[:, -2:]).ravel())[:96]
    pixels, images, labels = (each[np.sort(clear)] for each in (pixels, images, scores.argmax(axis=1)))
    make_twins(tmp_path, classifier(50), [{"x": image[None]} for image in images]).rescale("stem_out", 300)
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "labels.npy", labels)
    (tmp_path / "images").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(tmp_path / f"images/{index}.png")
    (tmp_path / "labels.csv").write_text("".join(f"{index}.png,{label}\n" for index, label in enumerate(labels)))
    for _, text in BLOCKS:
        if named := NAMED.match(text):
            (tmp_path / named[1]).write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def one_cpu():
    """So that the default is one worker, which needs no Ray."""
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    yield
    os.sched_setaffinity(0, cpus)


def test_each_command_runs_as_written(folder, one_cpu):
    for line in (line for kind, text in BLOCKS if kind == "sh" for line in text.splitlines()):
        done = CliRunner().invoke(app, shlex.split(line.removeprefix("qbisect ")), catch_exceptions=False)
        assert done.exit_code == 0, f"{line}\n{done.output}"
    results = {file.parent.name: json.loads(file.read_text()) for file in folder.glob("*/result.json")}
    assert results.keys() == {"out", "again", "from-job", "mine", "own", "qbisect-out"}
    assert results["own"]["culprits"][0]["node"] == "stem" and (folder / "out/encodings.json").is_file()


def test_the_notebooks_example_runs_as_written_and_its_functions_reach_ray_workers(folder, one_cpu):
    (example,) = (text for kind, text in BLOCKS if kind == "python" and not NAMED.match(text))
    later_cell = f"def closeness(a, b):\n    return 1 - np.abs(a - b).mean() / np.abs(a).mean()\n{ON_RAY}"
    done = subprocess.run([sys.executable, "-c", example + later_cell], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    first, second = done.stdout.splitlines()
    assert first.startswith("fixed ['stem'") and second == "fixed 2"


def test_the_manual_names_every_option():
    names = Job.model_fields.keys() - {*INTERNAL, "float_model", "quantized_model", "output"}
    assert not [name for name in names if f"--{name.replace('_', '-')}" not in MANUAL]
