"""Measure qbisect beside its peers on the corpus. docs/benchmarks.md gives the method and the figures.

    benchmark.py WORK_DIR --tools TOOLS_DIR [--core N] SECTION[:MODEL,...] ...

TOOLS_DIR holds judge.py and sweep.py. QBISECT_CORPUS and QBISECT_TOOLCHAIN name the built corpus and the toolchain.
QBISECT_ZOO names the folder of zoo.py's builds.
A peer's run takes many minutes, so it is kept in WORK_DIR and used again; delete its file to measure it again.
"""

import argparse
import hashlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

from qbisect.backends.horizon.config import CALIBRATION, HbConfig, changed

# Importing these turns onnxruntime's telemetry off, for the peers too.
from qbisect.metrics.scoring import decibels
from qbisect.model.pair import load_pair
from qbisect_workers.horizon.toolchain import Toolchain
from qbisect_workers.horizon.vendor import VendorProcess, VendorSession
from qbisect_workers.runtimes.simulator import Simulator
from qbisect_workers.tasks.surveys import power

QBISECT = (sys.executable, "-m", "qbisect", "run")
BUILDS = ("ppocr_det/x5_int8", "ppocr_rec/x5_int8", "fastestdet/x5_int8", "mobilenetv3/x5_zoo")
Figures = dict[str, Any]


@dataclass(frozen=True)
class Bench:
    work: Path
    tools: Path
    corpus: Path
    toolchain: Path
    core: int
    old: Path | None

    def timed(self, *command: object) -> Figures:
        """Run a command and all its children on one core."""
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
        pin = ["taskset", "-c", str(self.core)]
        with (self.work / "log").open("a") as log:
            done = subprocess.run([*pin, *map(str, command)], cwd=self.work, stdout=log, stderr=log)
        if done.returncode not in (0, 1 if command[:4] == QBISECT else 0):
            sys.exit(f"{command} failed: see {self.work / 'log'}")
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        return {"wall_s": round(time.monotonic() - start, 1), "cpu_s": round(cpu_s, 1)}

    def kept(self, name: str, measure: Callable[[], Figures]) -> Figures:
        path = self.work / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def judge(self, kind: str, model: str, result: Path) -> Figures:
        python = Path(sys.executable) if kind == "qdq" else self.toolchain / "bin" / "python"
        command = [str(part) for part in (python, self.tools / "judge.py", kind, self.corpus / model, result)]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout.splitlines()[-1])

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name

    def run(self, name: str, *arguments: object) -> tuple[Figures, Figures]:
        """The figures of a run from nothing, and its result."""
        out = self.fresh(name)
        times = self.timed(*QBISECT, *arguments, "--workers", 1, "-o", out)
        result = json.loads((out / "result.json").read_text())
        return times | {"verdict": result["verdict"], "probes": result["work"]["probes"]}, result

    def pair(self, model: str, samples: Path | None = None) -> list[object]:
        folder = self.corpus / model
        return [folder / "qdq/float.onnx", folder / "qdq/int8.onnx", "--samples", samples or folder / "cal"]

    def judged_run(self, name: str, model: str, *arguments: object) -> Figures:
        figures, _ = self.run(f"{name}_{model}", *self.pair(model), *arguments)
        return figures | self.judge("qdq", model, self.work / f"{name}_{model}" / "mixed.onnx")


def sweep(bench: Bench, model: str) -> Figures:
    """Against the one-at-a-time sweep, asked for the share of the gap that the sweep closed."""
    mixed = bench.work / f"sweep_{model}.onnx"
    command = (sys.executable, bench.tools / "sweep.py", bench.corpus / model, mixed)
    theirs = bench.kept(f"sweep_{model}", lambda: bench.timed(*command) | bench.judge("qdq", model, mixed))
    ours = bench.judged_run(
        "qbisect", model, "--metric", "sqnr", "--remedies", "int16", "--recover", theirs["gap_closed"]
    )
    return {"sweep": theirs, "qbisect": ours}


def from_float(bench: Bench, model: str) -> Figures:
    float_model, _, *samples = bench.pair(model)
    figures, _ = bench.run(f"float_{model}", float_model, *samples)
    return figures | bench.judge("qdq", model, bench.work / f"float_{model}" / "mixed.onnx")


def debugger(bench: Bench, model: str) -> Figures:
    """The simulated search against the vendor's ranking, on the same 32 samples."""
    build = bench.corpus / model / "x5_int8"

    def rank() -> Figures:
        calibrated, data = build / "model_output" / f"{model}_calibrated_model.onnx", bench.fresh("debugger_data")
        data.mkdir()
        (data / onnx.load(calibrated).graph.input[0].name).symlink_to(bench.corpus / model / "cal")
        program = bench.toolchain / "bin/hmct-debugger"
        return bench.timed(program, "get-sensitivity-of-nodes", calibrated, data, "-d", 32)

    ours, _ = bench.run(f"simulated_{model}", "--hb-config", build / "model.yaml", "--metric", "sqnr", "--builds", 0)
    return {"hmct-debugger": bench.kept(f"debugger_{model}_32", rank), "qbisect": ours}


def remedies(bench: Bench, model: str) -> Figures:
    return bench.judged_run("remedies", model, "--metric", "sqnr", "--remedies", "int16,range,weights")


def x5(bench: Bench, model: str, *arguments: object, build: str = "x5_int8") -> Figures:
    """The whole loop on one core; then the emitted config is built afresh and judged."""
    name = "_".join(map(str, (model, build, *arguments))).replace("--", "")
    figures, _ = bench.run(name, "--hb-config", bench.corpus / model / build / "model.yaml", *arguments)
    return figures | built_and_judged(bench, model, bench.work / name)


def built_and_judged(bench: Bench, model: str, folder: Path) -> Figures:
    tools = Toolchain(str(bench.toolchain))
    command = [str(tools.program), "makertbin", "--model-type", "onnx", "-c", "hb_mapper.yaml"]
    subprocess.run(command, cwd=folder, env=tools.environment, check=True, capture_output=True)
    return bench.judge("x5", model, folder / "model_output")


def latency(bench: Bench, row: str) -> Figures:
    """A row is MODEL/BUILD/LIMIT."""
    model, build, limit = row.split("/")
    return x5(bench, model, "--max-latency", limit, build=build)


def vendor(bench: Bench, row: str) -> Figures:
    """One of hb_mapper's own cures. A row is MODEL/BUILD/CURE."""
    model, build, cure = row.split("/")
    settings: Figures = {"calibration_type": cure, "max_percentile": None} if cure == "mix" else {"optimization": cure}

    def measure() -> Figures:
        folder, text = (
            bench.fresh(f"vendor_{model}"),
            HbConfig.read(bench.corpus / model / build / "model.yaml").portable(),
        )
        folder.mkdir()
        changes = {(CALIBRATION, key): value for key, value in settings.items()}
        (folder / "hb_mapper.yaml").write_text(changed(text, changes))
        return built_and_judged(bench, model, folder)

    return bench.kept(f"vendor_{model}_{build}_{cure}", measure)


def goal(bench: Bench, row: str) -> Figures:
    """All remedies on a QDQ model. A row is MODEL/GOAL."""
    model, level = row.split("/")
    return bench.judged_run("goal", model, "--metric", "sqnr", "--remedies", "all", "--goal", level)


def parity(bench: Bench, build: str) -> Figures:
    """A calibrated model on stock onnxruntime against the vendor's runtime, over the held-out samples."""
    model = build.split("/")[0]
    paths = [
        bench.corpus / build / f"model_output/{model}_{stage}_model.onnx" for stage in ("optimized_float", "calibrated")
    ]
    quant, process = load_pair(*paths).quant, VendorProcess(Toolchain(str(bench.toolchain)))
    vendor, simulator = [VendorSession(process, onnx.load(path)) for path in paths], Simulator(quant.graph, quant.swaps)
    powers = np.zeros(4)
    for path in sorted((bench.corpus / model / "val").iterdir()):
        sample = {quant.graph.graph.input[0].name: np.load(path)}
        exact, theirs = (next(iter(session.run(sample).values())) for session in vendor)
        floats = simulator.float_pass(sample)
        plain, ours = (simulator.run(simulator.place(edits), floats)[0] for edits in ((), quant.edits()))
        powers += [power(values) for values in (exact, exact - plain, exact - ours, exact - theirs)]
    return dict(
        zip(("float_db", "our_sqnr_db", "vendor_sqnr_db"), decibels(powers[0], powers[1:]).round(2), strict=True)
    )


def watched(bench: Bench, *command: object) -> Figures:
    """On all cores. Ray kills its processes, so their CPU time and memory are read while they run."""
    seconds: dict[int, float] = {}
    peak, start = 0, time.monotonic()
    with (bench.work / "log").open("a") as log:
        job = psutil.Popen([*map(str, command)], cwd=bench.work, stdout=log, stderr=log)
        while job.poll() is None:
            with suppress(psutil.Error):
                for each in (job, *job.children(recursive=True)):
                    seconds[each.pid] = sum(each.cpu_times()[:2])
                    if each is job or "QbisectWorker" in "".join(each.cmdline()[:1]):
                        own = [each] if each is job and "1" not in command[-1:] else [each, *each.children(True)]
                        peak = max(peak, sum(process.memory_info().rss for process in own))
            time.sleep(0.2)
    if job.returncode not in (0, 1):
        sys.exit(f"{command} failed: see {bench.work / 'log'}")
    wall_s = time.monotonic() - start
    return {"wall_s": round(wall_s, 1), "cpu_s": round(sum(seconds.values()), 1), "worker_mib": peak >> 20}


def scaling_job(bench: Bench, name: str) -> list[object]:
    if name == "qdq":
        return [*bench.pair("fastestdet"), "--remedies", "all", "--goal", 18]
    if name == "x5":
        return ["--hb-config", bench.corpus / "fastestdet/x5_int8/model.yaml", "--max-latency", "1.1x"]
    folder = Path(os.environ["QBISECT_ZOO"]).absolute() / name
    return ["--hb-config", folder / "model.yaml", "--samples", folder / "samples", "--max-latency", "1.1x"]


def speed(bench: Bench, row: str) -> Figures:
    """A row is JOB/WORKERS, or JOB/WORKERS/old for the release that --old names."""
    name, count, *old = row.split("/")
    if old and not bench.old:
        return {}
    out, program = bench.fresh(f"speed_{row.replace('/', '_')}"), (bench.old, "run") if old else QBISECT
    figures = watched(bench, *program, *scaling_job(bench, name), "-o", out, "--workers", count)
    figures["overrides"] = len(json.loads((out / "result.json").read_text())["overrides"])
    if name == "qdq":
        figures["sha256"] = hashlib.sha256((out / "mixed.onnx").read_bytes()).hexdigest()[:12]
        return figures | bench.judge("qdq", "fastestdet", out / "mixed.onnx")
    return figures | (built_and_judged(bench, "fastestdet", out) if name == "x5" else {})


def replay(bench: Bench, row: str) -> Figures:
    """A row is JOB/WORKERS. benchmark_replay.py has the method."""
    name, count = row.split("/")
    script = Path(__file__).with_name("benchmark_replay.py")
    command = (sys.executable, script, count, "--", *scaling_job(bench, name), "-o", bench.fresh("replay"))
    return json.loads(subprocess.run([*map(str, command)], check=True, capture_output=True).stdout.splitlines()[-1])


def memory(bench: Bench, model: str) -> Figures:
    """The peak over all processes, with 32 samples and with 320. Pages that processes share count once."""
    many, peaks = bench.fresh("samples_320"), {}
    many.mkdir()
    for index, path in enumerate(sorted((bench.corpus / model / "cal").iterdir()) * 10):
        np.save(many / f"{index}.npy", np.roll(np.load(path), 8 * (index // 32), axis=-1))
    for count, samples in ((32, None), (320, many)):
        arguments = (*QBISECT, *bench.pair(model, samples), "--metric", "detections", "--workers", 2)
        out, peak = bench.fresh(f"memory_{count}"), 0
        job = psutil.Popen([*map(str, arguments), "-o", str(out)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        while job.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_full_info().pss for each in (job, *job.children(recursive=True))))
            time.sleep(1)
        peaks[count] = {"peak_mib": peak >> 20} | bench.judge("qdq", model, out / "mixed.onnx")
    return {f"{count} samples": figures for count, figures in peaks.items()}


def depth(bench: Bench, layers: str) -> Figures:
    """Three bad scales in a chain of Convs, with a goal that needs just those three."""
    sys.path.insert(0, str(Path(__file__).parent.parent / "tests/support"))
    from models import chain, make_twins

    quants, count = make_twins(bench.fresh(f"chain_{layers}"), chain(int(layers), side=32)), int(layers)
    faults = {f"layer_{at}": factor for at, factor in ((count // 7, 60), (count // 2, 66), (count - 9, 72))}
    for node, factor in faults.items():
        quants.rescale(f"{node}_out", factor)
    figures, result = bench.run(f"depth_{layers}", *quants.arguments(), "--metric", "sqnr", "--goal", 7)
    found = {culprit["node"] for culprit in result["culprits"][:3]} == faults.keys()
    return figures | {"found": found, "overrides": len(result["overrides"])}


SECTIONS: dict[str, tuple[Callable[[Bench, str], Figures], str]] = {
    "sweep": (sweep, "fastestdet,ppocr_det,ppocr_rec,yolov5n"),
    "debugger": (debugger, "ppocr_det,yolov5n"),
    "auto": (lambda bench, model: bench.judged_run("auto", model), "yolov5n"),
    "float": (from_float, "yolov5n"),
    "remedies": (remedies, "ppocr_det"),
    "x5": (
        lambda bench, model: x5(bench, model, "--metric", "sqnr", "--remedies", "int16"),
        "fastestdet,ppocr_det,ppocr_rec",
    ),
    "x5_remedies": (
        lambda bench, model: x5(bench, model, "--metric", "sqnr", "--remedies", "int16,range,weights"),
        "ppocr_det",
    ),
    "latency": (
        latency,
        "ppocr_det/x5_int8/1.02x,ppocr_det/x5_int8/2x,ppocr_det/x5_default/2x,ppocr_rec/x5_int8/1.4x,"
        "fastestdet/x5_int8/1.1x,mobilenetv3/x5_zoo/2.5x",
    ),
    "vendor": (
        vendor,
        ",".join(f"{build}/{cure}" for build in BUILDS for cure in ("bias_correction", "mix")),
    ),
    "goal": (goal, "ppocr_det/22,fastestdet/18"),
    "parity": (parity, "fastestdet/x5_int8,ppocr_det/x5_int8,ppocr_det/x5_default,ppocr_rec/x5_int8,yolov5n/x5_int8"),
    "speed": (speed, "qdq/1,qdq/2,qdq/2/old,x5/1,x5/2,x5/2/old,yolov5n_raw/2,yolov5n_raw/2/old"),
    "replay": (replay, "qdq/1,qdq/2,qdq/8,qdq/32,x5/1,x5/2,x5/8,x5/32"),
    "memory": (memory, "yolov5n"),
    "depth": (depth, "200,2000"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("sections", nargs="+", help=", ".join(SECTIONS))
    parser.add_argument("--tools", type=Path, required=True)
    parser.add_argument("--core", type=int, default=0)
    parser.add_argument("--old", type=Path, help="the qbisect command of a release to compare with")
    args = parser.parse_intermixed_args()
    args.work.mkdir(parents=True, exist_ok=True)
    places = (args.work, args.tools, *(Path(os.environ[name]) for name in ("QBISECT_CORPUS", "QBISECT_TOOLCHAIN")))
    work, tools, corpus, toolchain = (place.absolute() for place in places)
    for section in args.sections:
        name, _, models = section.partition(":")
        measure, defaults = SECTIONS[name]
        for model in (models or defaults).split(","):
            figures = measure(Bench(work, tools, corpus, toolchain, args.core, args.old and args.old.absolute()), model)
            print(name, model, json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
