"""Measure `--target cpu` beside the recipes that an engineer tries by hand. docs/cpu.md gives the figures.

    benchmark_cpu.py WORK_DIR --tools TOOLS_DIR [--runs N] [MODEL ...]

TOOLS_DIR holds judge.py and by_hand.py, which needs huggingface_hub. QBISECT_CORPUS names the built corpus. The recipes
by hand take minutes, so their figures are kept in WORK_DIR and used again; delete that file to measure them anew.
"""

import argparse
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import qbisect  # noqa: F401  (it turns onnxruntime's telemetry off, for the tools too)

OPTIONS = ("--target", "cpu", "--metric", "sqnr", "--max-latency", "0.85x", "--workers", "1")


def printed(*command: object) -> dict[str, Any]:
    done = subprocess.run([sys.executable, *map(str, command)], check=True, stdout=subprocess.PIPE)
    return json.loads(done.stdout.splitlines()[-1])


def by_hand(folder: Path, work: Path, tools: Path) -> dict[str, Any]:
    """The most accurate recipe."""
    kept = work / f"by_hand_{folder.name}.json"
    if not kept.exists():
        kept.write_text(json.dumps(printed(tools / "by_hand.py", folder, kept.with_suffix(""))))
    recipe, figures = max(json.loads(kept.read_text()).items(), key=lambda item: item[1]["sqnr_db"])
    return {"recipe": recipe, **figures}


def run(folder: Path, out: Path, tools: Path) -> dict[str, Any]:
    """From nothing, so that all is timed again. Runs with the same plan have the same digest."""
    shutil.rmtree(out, ignore_errors=True)
    arguments = [folder / "qdq/float.onnx", folder / "qdq/int8.onnx", "--samples", folder / "cal", "-o", out]
    before = _cpu_seconds()
    done = subprocess.run([sys.executable, "-m", "qbisect", "run", *map(str, arguments), *OPTIONS], capture_output=True)
    cpu_s = round(_cpu_seconds() - before)
    if not (out / "result.json").exists():
        sys.exit(done.stderr.decode())
    judged = printed(tools / "judge.py", "cpu", folder, out / "mixed.onnx")
    return {
        "verdict": json.loads((out / "result.json").read_text())["verdict"],
        "sqnr_db": judged["sqnr_db"]["mixed"],
        "time_over_float": judged["time_over_float"]["mixed"],
        "cpu_s": cpu_s,
        "digest": hashlib.sha256((out / "mixed.onnx").read_bytes()).hexdigest()[:8],
    }


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", default=["minilm", "deit_tiny"])
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--runs", type=int, default=1)
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)
    for model in given.models:
        folder = Path(os.environ["QBISECT_CORPUS"]) / model
        hand = by_hand(folder, given.work, given.tools)
        print(json.dumps({"model": model, "by_hand": hand}), flush=True)
        for _ in range(given.runs):
            figures = run(folder, given.work / model, given.tools)
            gain_db = round(figures["sqnr_db"] - hand["sqnr_db"], 2)
            print(json.dumps({"model": model, "qbisect": figures, "gain_db": gain_db}), flush=True)


if __name__ == "__main__":
    main()
