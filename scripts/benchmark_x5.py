"""True accuracy and latency on the RDK X5, beside hb_mapper's own calibration. docs/rdk.md gives the figures.

    benchmark_x5.py WORK_DIR --tools TOOLS_DIR --zoo ZOO_DIR [ROW ...]

TOOLS_DIR holds labelled.py, and ZOO_DIR what zoo.py built. QBISECT_CORPUS and QBISECT_TOOLCHAIN name the built corpus
and the toolchain. A row is MODEL/LEVEL/LIMIT, or MODEL/LEVEL/default. Each is kept in WORK_DIR, until you delete it.
Each plan is built again from its config, and judged on images that the run never saw.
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
from typing import Any

from qbisect.backends.horizon.build import summaries
from qbisect.backends.horizon.config import CALIBRATION, COMPILER, MODEL, Changes, HbConfig, changed
from qbisect_workers.horizon.toolchain import Toolchain

LARGE = "mobilenetv3_large_100.ra_in1k"
ROWS = [
    *(f"yolov5n_raw/O1/{each}" for each in ("default", "1.1x", "1.5x")),
    *(f"{LARGE}/O1/{each}" for each in ("default", "1.1x", "1.25x")),
    *(f"mobilenetv3/O1/{each}" for each in ("default", "1.5x")),
    f"{LARGE}/O3/1.1x",
]
DEFAULT: Changes = {(CALIBRATION, "calibration_type"): "default", (CALIBRATION, "max_percentile"): None}


@dataclass(frozen=True)
class Bench:
    work: Path
    tools: Path
    toolchain: Path
    config: HbConfig
    samples: Path
    kind: str  # labelled.py's
    level: str

    def measure(self, limit: str) -> dict[str, Any]:
        int8 = self.own_config("int8", {})
        config, figures = (self.own_config(limit, DEFAULT), {}) if limit == "default" else self.plan(int8, limit)
        build = self.built(config)
        return figures | self.judged(build) | {"latency": round(latency_us(build) / latency_us(self.built(int8)), 3)}

    def own_config(self, name: str, changes: Changes) -> HbConfig:
        """The model's own, if it has these settings already."""
        changes = {**changes, (COMPILER, "optimize_level"): self.level}
        if all(self.config.get(*key) == value for key, value in changes.items()):
            return self.config
        path, text = self.work / name / "hb_mapper.yaml", changed(self.config.portable(), changes)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        return HbConfig.read(path)

    def plan(self, config: HbConfig, limit: str) -> tuple[HbConfig, dict[str, Any]]:
        self.built(config)
        folder, start = self.work / limit, time.monotonic()
        shutil.rmtree(folder, ignore_errors=True)
        options = ["--samples", self.samples, "--toolchain", self.toolchain, "--max-latency", limit, "-o", folder]
        options += ["--workers", "1"]
        done = subprocess.run(
            [sys.executable, "-m", "qbisect", "run", "--hb-config", *map(str, (config.path, *options))]
        )
        if done.returncode > 1:
            sys.exit(done.returncode)
        minutes, result = (time.monotonic() - start) / 60, json.loads((folder / "result.json").read_text())
        shutil.rmtree(folder / "model_output")
        figures = {"minutes": round(minutes, 1), "ship": result["ship"], "estimate": result["drops"][-1]["value"]}
        return HbConfig.read(folder / "hb_mapper.yaml"), figures

    def built(self, config: HbConfig) -> Path:
        if not any(config.output_folder.glob("*.bin")):
            tools = Toolchain(str(self.toolchain))
            command = [str(tools.program), "makertbin", "--config", config.path.name, "--model-type", "onnx"]
            subprocess.run(command, cwd=config.path.parent, env=tools.environment, check=True, capture_output=True)
        return config.output_folder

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
    parser.add_argument("rows", nargs="*", default=ROWS)
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--zoo", type=Path, required=True)
    given, toolchain = parser.parse_intermixed_args(), Path(os.environ["QBISECT_TOOLCHAIN"])
    for row in given.rows:
        name, level, limit = row.split("/")
        in_zoo, work = (given.zoo / name).is_dir(), given.work.absolute() / name / level
        folder = given.zoo / name if in_zoo else Path(os.environ["QBISECT_CORPUS"], name, "x5_zoo")
        samples = given.zoo.absolute() / (name if in_zoo else LARGE) / "samples"
        kind, config = "yolov5n" if name.startswith("yolo") else "imagenet", HbConfig.read(folder / "model.yaml")
        if not (kept := work / f"{limit}.json").exists():
            work.mkdir(parents=True, exist_ok=True)
            kept.write_text(
                json.dumps(Bench(work, given.tools, toolchain, config, samples, kind, level).measure(limit))
            )
        print(row, kept.read_text(), flush=True)


if __name__ == "__main__":
    main()
