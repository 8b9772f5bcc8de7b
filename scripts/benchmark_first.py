"""Measure the first int8 model beside NNCF's, from the same float model and samples.

    benchmark_first.py WORK_DIR --tools TOOLS_DIR --nncf-python PYTHON [--search] [MODEL ...]

TOOLS_DIR holds labelled.py, which needs pycocotools. QBISECT_CORPUS names the built corpus. PYTHON has nncf, onnx and
onnxruntime. NNCF sends telemetry, so it runs with NNCF_CI=1 and, through `unshare -n`, with no network.
--search adds a whole run with no options.
"""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import onnx

KINDS = {"yolov5n": "yolov5n", "fastestdet": "fastestdet", "mobilenetv3": "imagenet", "deit_tiny": "imagenet"}
ENVIRONMENT = os.environ | {"NNCF_CI": "1", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
BY_NNCF = """
import pathlib, sys, nncf, numpy, onnx
source, samples, out, kind = sys.argv[1:]
model = onnx.load(source)
if model.opset_import[0].version < 13:
    model = onnx.version_converter.convert_version(model, 13)
data = nncf.Dataset(sorted(pathlib.Path(samples).iterdir()), lambda path: {model.graph.input[0].name: numpy.load(path)})
kind = nncf.ModelType.TRANSFORMER if kind == "deit_tiny" else None
onnx.save(nncf.quantize(model, data, preset=nncf.QuantizationPreset.MIXED, model_type=kind), out)
"""


def cpu_seconds(*command: object) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run([*map(str, command)], env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode > 1 or "Traceback" in done.stderr:
        sys.exit(done.stderr)
    return round(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, 1)


def judged(tools: Path, kind: str, float_model: Path, model: Path) -> dict[str, Any]:
    command = [sys.executable, tools / "labelled.py", "judge", kind, float_model, model]
    scores = json.loads(subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE).stdout)
    graph = onnx.load(model).graph
    sizes = {
        tensor.name: onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize for tensor in graph.initializer
    }
    widths = [sizes[node.input[2]] for node in graph.node if node.op_type == "QuantizeLinear"]
    return {
        "kept": scores["kept"],
        "agreement": scores["agreement"],
        "quantizers": len(widths),
        "int16": widths.count(2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", default=list(KINDS))
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--nncf-python", type=Path, required=True)
    parser.add_argument("--search", action="store_true")
    given = parser.parse_intermixed_args()
    for name in given.models:
        kind, out = KINDS[name], given.work / name
        source, samples = Path(os.environ["QBISECT_CORPUS"], name, "qdq/float.onnx"), given.work / f"{kind}_samples/cal"
        if not samples.exists():
            cpu_seconds(sys.executable, given.tools / "labelled.py", "write", kind, samples.parent)
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()
        ours = (sys.executable, "-m", "qbisect", "run", source, "--samples", samples, "--workers", 1, "-o")
        runs = {
            "nncf.onnx": ("unshare", "-n", given.nncf_python, "-c", BY_NNCF, source, samples, out / "nncf.onnx", name),
            "first/int8.onnx": (*ours, out / "first", "--remedies", "none", "--metric", "sqnr", "--goal", -100),
            **({"search/mixed.onnx": (*ours, out / "search")} if given.search else {}),
        }
        for model, command in runs.items():
            figures = {"model": name, "file": model, "cpu_s": cpu_seconds(*command)}
            print(json.dumps(figures | judged(given.tools, kind, source, out / model)), flush=True)


if __name__ == "__main__":
    main()
