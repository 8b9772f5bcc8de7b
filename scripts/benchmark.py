"""Measure qbisect beside its peers on the corpus. docs/benchmarks.md gives the method and the figures.

    benchmark.py WORK_DIR --tools TOOLS_DIR [SECTION ...] [--models NAME ...]

TOOLS_DIR holds judge.py and sweep.py. QBISECT_CORPUS and QBISECT_TOOLCHAIN name the built corpus and the toolchain.
A peer's run takes many minutes, so it is kept in WORK_DIR and used again; delete its file to measure it anew.
"""

import json
import resource
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODELS = ("fastestdet", "ppocr_det", "ppocr_rec", "yolov5n")
Figures = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    work: Path
    tools: Path
    corpus: Path
    toolchain: Path
    core: int

    def timed(self, *command: object) -> Figures:
        """Run a command and all its children on one core."""
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        pinned = ["taskset", "-c", str(self.core), *map(str, command)]
        subprocess.run(pinned, cwd=self.work, check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return {"wall_s": round(time.monotonic() - start, 1), "cpu_s": round(cpu_s, 1)}

    def judge(self, kind: str, model: str, result: Path) -> Figures:
        python = sys.executable if kind == "qdq" else self.toolchain / "bin" / "python"
        command = [python, self.tools / "judge.py", kind, self.corpus / model, result]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])

    def sweep(self, model: str) -> Figures:
        kept, mixed = self.work / f"sweep_{model}.json", self.work / f"sweep_{model}.onnx"
        if not kept.exists():
            figures = self.timed(sys.executable, self.tools / "sweep.py", self.corpus / model, mixed)
            kept.write_text(json.dumps(figures | self.judge("qdq", model, mixed)))
        return json.loads(kept.read_text())

    def debugger(self, model: str, samples: int) -> Figures:
        kept = self.work / f"debugger_{model}_{samples}.json"
        if not kept.exists():
            import onnx

            calibrated = self.corpus / model / "x5_int8" / "model_output" / f"{model}_calibrated_model.onnx"
            data = self.work / f"debugger_{model}_data"
            data.mkdir(exist_ok=True)
            link = data / onnx.load(calibrated).graph.input[0].name
            if not link.exists():
                link.symlink_to(self.corpus / model / "cal")
            program = self.toolchain / "bin" / "hmct-debugger"
            kept.write_text(
                json.dumps(self.timed(program, "get-sensitivity-of-nodes", calibrated, data, "-d", samples))
            )
        return json.loads(kept.read_text())
