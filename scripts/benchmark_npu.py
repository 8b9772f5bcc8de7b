"""Measure qbisect on Qualcomm's and Rockchip's compilers, beside RKNN's own two methods.

    benchmark_npu.py WORK_DIR --tools TOOLS_DIR --toolchains DIR [ROW ...]

TOOLS_DIR holds npu.py, which judges every row, and DIR the environments that `npu.py install` made.
QBISECT_CORPUS names the built corpus. A row is METHOD:MODEL. Each is kept in WORK_DIR, until you delete it.
labelled.py, from TOOLS_DIR too, judges yolov5n.
"""

import argparse
import json
import os
import re
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

GOALS_DB = {"fastestdet": 18, "ppocr_det": 22}
METHODS = ("qnn", "rknn", "int8", "auto_hybrid", "proposal")  # the last three are RKNN's own

# For the toolkit's Python. It writes the config of `proposal`, or builds and scores `auto_hybrid`, which has none.
RKNN_METHOD = """
import json, pathlib, shutil, sys
sys.path.insert(0, sys.argv[1])
import npu
from rknn.api import RKNN
folder, method = pathlib.Path(sys.argv[2]), sys.argv[3]
pathlib.Path("dataset.txt").write_text("".join(f"{path}\\n" for path in sorted(folder.glob("cal/*.npy"))))
rknn = RKNN(verbose=method == "auto_hybrid")
rknn.config(target_platform="rk3588")
rknn.load_onnx(str(folder / "qdq/float.onnx"))
if method == "proposal":
    rknn.hybrid_quantization_step1("dataset.txt", proposal=True)
    shutil.copy("float.quantization.cfg", "rknn.quantization.cfg")
else:
    rknn.build(do_quantization=True, dataset="dataset.txt", auto_hybrid=True)
    rknn.init_runtime()
    print("sqnr_db", npu.scored(folder, 64, lambda sample: rknn.inference([sample], data_format=["nchw"])[0]))
"""
JUDGED_INPUTS = """
import sys
sys.path.insert(0, sys.argv[1])
import labelled, numpy as np
np.save("judged.npy", list(labelled.inputs("yolov5n", labelled.judged("yolov5n"))))
"""

# For the toolkit's Python too. It builds a plan's config again, and puts the outputs in place of those inputs.
RKNN_OUTPUTS = """
import pathlib, sys
import numpy as np
from rknn.api import RKNN
model = pathlib.Path("plan/float_fitted.onnx" if pathlib.Path("plan/float_fitted.onnx").exists() else sys.argv[1])
pathlib.Path("dataset.txt").write_text(str(next(pathlib.Path("samples/cal").iterdir())))
first, second = RKNN(), RKNN()
first.config(target_platform="rk3588")
first.load_onnx(str(model))
first.hybrid_quantization_step1("dataset.txt")
second.hybrid_quantization_step2(f"{model.stem}.model", f"{model.stem}.data", "plan/rknn.quantization.cfg")
second.init_runtime()
np.save("judged.npy", [second.inference([sample], data_format=["nchw"])[0] for sample in np.load("judged.npy")])
"""


def output_of(folder: Path, *command: object) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}
    done = subprocess.run([*map(str, command)], cwd=folder, env=environment, capture_output=True, errors="replace")
    if done.returncode > ("qbisect" in command):  # its 1 is a verdict
        sys.exit(f"{command} failed: {done.stderr[-2000:]}")
    return done.stdout


def measure(method: str, model: Path, out: Path, tools: Path, toolchains: Path) -> dict[str, Any]:
    target = "qnn" if method == "qnn" else "rknn"
    python, start = toolchains / target / "bin/python", resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    out.mkdir(parents=True, exist_ok=True)
    figures: dict[str, Any] = {}
    if method == target:
        goal = (
            (model / "qdq/int8.onnx", "--goal", GOALS_DB[model.name]) if method == "qnn" else ("--max-latency", "1.1x")
        )
        options = ("--samples", model / "cal", "--metric", "sqnr", "--workers", 1, "-o", out)
        toolchain = ("--target", target, "--toolchain", toolchains / target)
        output_of(out, sys.executable, "-m", "qbisect", "run", model / "qdq/float.onnx", *goal, *options, *toolchain)
        figures["verdict"] = json.loads((out / "result.json").read_text())["verdict"]
    elif method != "int8":
        log = output_of(out, python, "-c", RKNN_METHOD, tools, model, method)
        if method == "auto_hybrid":
            cycles = sum(map(int, re.findall(r" \d+/\d+/(\d+) +\d+ ", log.rpartition("Network Layer Information")[2])))
            figures = {"sqnr_db": float(re.findall(r"sqnr_db (\S+)", log)[-1]), "cycles": cycles}
    figures["cpu_s"] = round(resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - start)
    if method != "auto_hybrid":
        result = {"qnn": [out / "mixed.onnx"], "int8": []}.get(method, [out])
        figures |= json.loads(output_of(out, python, tools / "npu.py", target, model, *result).splitlines()[-1])
    return figures


def measure_yolo(model: Path, out: Path, tools: Path, toolchains: Path) -> dict[str, Any]:
    """On RKNN, from the float model, with no goal given."""
    out.mkdir(parents=True, exist_ok=True)
    judge = (sys.executable, tools / "labelled.py")
    output_of(out, *judge, "write", "yolov5n", "samples")
    options = ("--samples", "samples/cal", "--target", "rknn", "--toolchain", toolchains / "rknn", "--workers", 1)
    output_of(out, sys.executable, "-m", "qbisect", "run", model, *options, "-o", "plan")
    result = json.loads((out / "plan/result.json").read_text())
    output_of(out, sys.executable, "-c", JUDGED_INPUTS, tools)
    output_of(out, toolchains / "rknn/bin/python", "-c", RKNN_OUTPUTS, model)
    figures = json.loads(output_of(out, *judge, "judge", "yolov5n", model, "judged.npy").splitlines()[-1])
    (out / "judged.npy").unlink()
    latencies_us = {build["model"]: build["latency_us"] for build in result["builds"]}
    return figures | {"ship": result["ship"], "latency": round(latencies_us["plan"] / latencies_us["int8"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--toolchains", type=Path, required=True)
    rows = [*(f"{method}:{model}" for model in GOALS_DB for method in METHODS), "rknn:yolov5n"]
    parser.add_argument("rows", nargs="*", default=rows)
    given, corpus = parser.parse_intermixed_args(), Path(os.environ["QBISECT_CORPUS"]).absolute()
    for row in given.rows:
        method, model = row.split(":")
        out = given.work.absolute() / f"{method}_{model}"
        if not (kept := out.with_suffix(".json")).exists():
            places = out, given.tools.absolute(), given.toolchains.absolute()
            if row == "rknn:yolov5n":
                figures = measure_yolo(corpus / model / "qdq/float.onnx", *places)
            else:
                figures = measure(method, corpus / model, *places)
            kept.write_text(json.dumps(figures))
        print(row, kept.read_text(), flush=True)


if __name__ == "__main__":
    main()
