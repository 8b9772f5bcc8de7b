"""True accuracy and latency on the RDK X5, beside hb_mapper's own calibrations. docs/rdk.md gives the figures.

    benchmark_x5.py WORK_DIR --tools TOOLS_DIR --zoo ZOO_DIR [--level O3] [MODEL ...]

TOOLS_DIR holds labelled.py, and ZOO_DIR what zoo.py built. QBISECT_CORPUS and QBISECT_TOOLCHAIN name the built corpus
and the toolchain. Each plan is built again from its config, and judged on images that the run never saw.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from qbisect.backends.horizon.build import summaries
from qbisect.backends.horizon.config import CALIBRATION, COMPILER, MODEL, Changes, HbConfig, changed
from qbisect_workers.horizon.toolchain import Toolchain

LARGE = "mobilenetv3_large_100.ra_in1k"
LIMITS = {"yolov5n_raw": ("1.1x", "1.5x"), LARGE: ("1.1x", "1.25x"), "mobilenetv3": ("1.5x",)}
DEFAULT: Changes = {(CALIBRATION, "calibration_type"): "default", (CALIBRATION, "max_percentile"): None}


@dataclass(frozen=True)
class Bench:
    work: Path
    tools: Path
    toolchain: Path
    config: HbConfig
    kind: str  # labelled.py's
    level: str

    def own_build(self, name: str, changes: Changes) -> Path:
        (folder := self.work / name).mkdir(parents=True, exist_ok=True)
        text = changed(self.config.portable(), {**changes, (COMPILER, "optimize_level"): self.level})
        (folder / "hb_mapper.yaml").write_text(text)
        return self.built(folder)

    def plan(self, config: Path, samples: Path, limit: str) -> tuple[Path, float]:
        """Its fresh build, and the minutes that the run took."""
        folder, start = self.work / limit, time.monotonic()
        options = ["--samples", samples, "--toolchain", self.toolchain, "--max-latency", limit, "-o", folder]
        done = subprocess.run([sys.executable, "-m", "qbisect", "run", "--hb-config", config, *map(str, options)])
        if done.returncode > 1:
            sys.exit(done.returncode)
        minutes = (time.monotonic() - start) / 60
        shutil.rmtree(folder / "model_output", ignore_errors=True)
        return self.built(folder), minutes

    def built(self, folder: Path) -> Path:
        if not any(folder.glob("model_output/*.bin")):
            tools = Toolchain(str(self.toolchain))
            command = [str(tools.program), "makertbin", "--config", "hb_mapper.yaml", "--model-type", "onnx"]
            subprocess.run(command, cwd=folder, env=tools.environment, check=True, capture_output=True)
        return folder / "model_output"

    def judged(self, build: Path) -> dict[str, float]:
        (float_model,) = self.config.paths(MODEL, "onnx_model")
        command = [self.toolchain / "bin/python", self.tools / "labelled.py", "judge", self.kind, float_model, build]
        return json.loads(subprocess.run([*map(str, command)], check=True, capture_output=True).stdout.splitlines()[-1])


def latency_us(build: Path) -> float:
    reports = {path.name: path.read_bytes() for path in build.glob("*_subgraph_*.json")}
    return sum(summary["latency (us)"] for summary in summaries(reports))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("models", nargs="*", default=list(LIMITS))
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--zoo", type=Path, required=True)
    parser.add_argument("--level", default="O1")
    given = parser.parse_intermixed_args()
    toolchain, rows = Path(os.environ["QBISECT_TOOLCHAIN"]), []
    for name in given.models:
        in_zoo = (given.zoo / name).is_dir()
        folder = given.zoo / name if in_zoo else Path(os.environ["QBISECT_CORPUS"], name, "x5_zoo")
        samples = given.zoo / (name if in_zoo else LARGE) / "samples"
        kind, config = "yolov5n" if name.startswith("yolo") else "imagenet", HbConfig.read(folder / "model.yaml")
        bench = Bench(given.work.absolute() / name / given.level, given.tools, toolchain, config, kind, given.level)
        int8 = bench.own_build("int8", {})
        builds = {"the config": (int8, 0.0), "default": (bench.own_build("default", DEFAULT), 0.0)}
        for limit in LIMITS.get(name, ("1.1x",)):
            builds[f"qbisect, {limit}"] = bench.plan(int8.parent / "hb_mapper.yaml", samples.absolute(), limit)
        for label, (build, minutes) in builds.items():
            figures, ratio = bench.judged(build), latency_us(build) / latency_us(int8)
            rows.append(
                f"| {name} | {label} | {figures['kept']} | {figures['agreement']} | {ratio:.2f} | {minutes:.0f} |"
            )
    print(
        "| Model | Build | Kept | Agreement | Latency over int8 | Minutes |\n|---|---|---|---|---|---|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
