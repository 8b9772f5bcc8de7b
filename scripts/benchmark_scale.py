"""Measure how memory and time grow with the model.

    benchmark_scale.py WORK_DIR memory [--layers 20] [--width 1600]     peak PSS on a chain of MatMuls
    benchmark_scale.py WORK_DIR memory --pair FLOAT INT8 SAMPLES        and on any other model
    benchmark_scale.py WORK_DIR time [--quantizers 100 1000]            CPU time on chains of small Convs
    benchmark_scale.py WORK_DIR ranking --pair FLOAT INT8 SAMPLES       the share of quantizers in the default plan

The models that it makes are kept in WORK_DIR and used again.
"""

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil
from onnx import TensorProto, external_data_helper, helper, numpy_helper

MIB = 2**20
SAMPLES = 32
Figures = dict[str, Any]


class Chain:
    """A model in the making. With `quantized`, as ONNX Runtime's quantizer writes it, which is too slow for these."""

    def __init__(self, path: Path, quantized: bool) -> None:
        self.path, self.quantized, self.end = path, quantized, "x"
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.data = path.with_suffix(".data")
        self.data.write_bytes(b"")

    def constant(self, name: str, values: np.ndarray) -> str:
        tensor = numpy_helper.from_array(values, name)
        if values.nbytes > MIB:
            external_data_helper.set_external_data(tensor, self.data.name)
            external_data_helper.save_external_data(tensor, str(self.path.parent))
            tensor.ClearField("raw_data")
        self.constants.append(onnx.load_tensor_from_string(tensor.SerializeToString()))
        return name

    def node(self, op: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [output], f"{op}_{output}", **attributes))
        return output

    def round_end(self, values: np.ndarray) -> None:
        """To uint8, over the range of these values."""
        if self.quantized:
            name, scale = self.end, np.array(np.ptp(values) / 255, np.float32)
            zero_point = np.array(round(-values.min() / scale), np.uint8)
            qparams = [self.constant(f"{name}_scale", scale), self.constant(f"{name}_zero_point", zero_point)]
            codes = self.node("QuantizeLinear", [name, *qparams], f"{name}_codes")
            self.end = self.node("DequantizeLinear", [codes, *qparams], f"{name}_rounded")

    def layer(self, op: str, index: int, matrix: np.ndarray) -> None:
        name, (weights, axis) = f"w{index}", (matrix.T[..., None, None], 0) if op == "Conv" else (matrix, 1)
        if self.quantized:
            scales = np.abs(matrix).max(axis=0) / 127
            codes = np.round(weights / (scales[:, None, None, None] if op == "Conv" else scales)).astype(np.int8)
            parts = {"quantized": codes, "scale": scales, "zero_point": np.zeros(len(scales), np.int8)}
            inputs = [self.constant(f"{name}_{role}", values) for role, values in parts.items()]
            self.node("DequantizeLinear", inputs, name, axis=axis)
        else:
            self.constant(name, weights)
        self.end = self.node(op, [self.end, name], f"x{index}")

    def save(self, shape: Sequence[int]) -> None:
        ends = ("x", self.node("Identity", [self.end], "y"))
        first, last = (helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in ends)
        graph = helper.make_graph(self.nodes, "chain", [first], [last], self.constants)
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 13)]), self.path)
        if self.data.stat().st_size < 2000 * MIB:  # one file where it fits, as most users have it
            onnx.save(onnx.load(self.path), self.path)
            self.data.unlink()


def made(folder: Path, op: str, layers: int, width: int) -> list[Path]:
    """The float model, the int8 one and the samples. Each layer keeps the signal's power, so the error is spread."""
    paths = [folder / "float.onnx", folder / "int8.onnx", folder / "samples"]
    if paths[1].exists():
        return paths
    paths[2].mkdir(parents=True, exist_ok=True)
    random, chains = np.random.default_rng(0), [Chain(paths[0], False), Chain(paths[1], True)]
    values = random.standard_normal((SAMPLES, 1, *[8] * (2 if op == "Conv" else 1), width), np.float32)
    samples = np.moveaxis(values, -1, 2) if op == "Conv" else values
    for index, sample in enumerate(samples):
        np.save(paths[2] / f"{index}.npy", np.ascontiguousarray(sample))
    for index in range(layers):
        matrix = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        matrix = np.linalg.qr(matrix)[0] if op == "Conv" else matrix
        for chain in chains:
            chain.round_end(values)
            chain.layer(op, index, matrix)
        values = (values.reshape(-1, width) @ matrix).reshape(values.shape)
    for chain in chains:
        chain.round_end(values)
        chain.save(samples.shape[1:])
    return paths


def run(pair: Sequence[Path], out: Path, workers: int, *options: str) -> Figures:
    """A job from nothing. Ray's workers do not count as children in rusage, so each process is watched."""
    shutil.rmtree(out, ignore_errors=True)
    arguments = [*pair[:2], "--samples", pair[2], "--workers", workers, "-o", out, *options]
    start, peak, cpu_s = time.monotonic(), 0, {}
    with out.with_suffix(".log").open("w") as log:
        job = psutil.Popen([sys.executable, "-m", "qbisect", "run", *map(str, arguments)], stdout=log, stderr=log)
        while not (ended := os.wait4(job.pid, os.WNOHANG))[0]:
            total = 0
            for process in (job, *job.children(recursive=True)):
                with suppress(psutil.Error):
                    total += process.memory_full_info().pss
                    cpu_s[process.pid] = sum(process.cpu_times()[:2])
            peak = max(peak, total)
            time.sleep(1)
    if not (out / "result.json").exists():
        sys.exit(f"The job failed: see {log.name}")
    result = json.loads((out / "result.json").read_text())
    return {
        "wall_s": round(time.monotonic() - start),
        "cpu_s": round(max(sum(cpu_s.values()), ended[2].ru_utime + ended[2].ru_stime), 1),
        "peak_mib": peak // MIB,
        "verdict": result["verdict"],
        "probes": result["work"]["probes"],
        "plan": result["plan"] and {key: result["plan"][key] for key in ("quantizers", "of")},
    }


def memory(given: argparse.Namespace) -> Figures:
    folder = given.work / f"matmuls_{given.layers}_{given.width}"
    pair = given.pair or made(folder, "MatMul", given.layers, given.width)
    size = sum(file.stat().st_size for file in pair[0].parent.glob(f"{pair[0].stem}.*"))  # with its external data
    figures = run(pair, given.work / "memory", given.workers, *given.options)
    return figures | {"float_mib": size // MIB, "limit_mib": 1536 + 8 * size // MIB}


def cpu_time(given: argparse.Namespace) -> Figures:
    pairs = {count: made(given.work / f"convs_{count}", "Conv", count - 1, 8) for count in given.quantizers}
    runs = {str(count): run(pair, given.work / f"time_{count}", 1, *given.options) for count, pair in pairs.items()}
    first, *_, last = runs.values()
    return runs | {"ratio": round(last["cpu_s"] / first["cpu_s"], 1)}


def ranking(given: argparse.Namespace) -> Figures:
    return run(given.pair, given.work / "ranking", 1, *given.options)


def main() -> None:
    sections = {"memory": memory, "time": cpu_time, "ranking": ranking}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("section", choices=sections)
    parser.add_argument("--pair", type=Path, nargs=3, metavar=("FLOAT", "INT8", "SAMPLES"))
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--width", type=int, default=1600)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--quantizers", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--options", nargs=argparse.REMAINDER, default=[], help="for qbisect run")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    print(json.dumps(sections[given.section](given), indent=2))


if __name__ == "__main__":
    main()
