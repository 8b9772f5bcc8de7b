"""Builds and runs a model with rknn-toolkit2. Its own Python executes this source: no qbisect, and nothing past 3.8."""

from __future__ import annotations

import ctypes
import json
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

MODEL, SAMPLES, LOG, CONFIG = "model.onnx", "samples", "build.log", "plan.cfg"
BUILT: dict[str, Any] = {}


def build(
    _: dict[str, np.ndarray],
    chip: str,
    inputs: list[str],
    outputs: list[str],
    normalization: dict[str, list[list[float]]],
    ranges: dict[str, list[float]],
    layers: dict[str, str],
) -> dict[str, np.ndarray]:
    """Both steps of a hybrid quantization, with these ranges and wide layers set between them."""
    with Path(LOG).open("wb") as log:
        os.dup2(log.fileno(), 1)  # its compiler is C++, and prints the table of layers itself
    from rknn.api import RKNN
    from ruamel.yaml import YAML

    BUILT.update(inputs=inputs, outputs=outputs, normalization=normalization)
    first, second, yaml = RKNN(), RKNN(verbose=True), YAML(typ="safe")
    _succeed(first.config, target_platform=chip, **normalization)
    _succeed(first.load_onnx, MODEL)
    _succeed(first.hybrid_quantization_step1, _dataset())
    found = yaml.load(Path("model.quantization.cfg"))["quantize_parameters"]
    # An entry's other keys must equal those of step 1. Without them, the config suits a step 1 on any dataset.
    spans = {name: ranges.get(name) or [*each["min"], *each["max"]] for name, each in found.items()}
    config = {
        "custom_quantize_layers": {name: kind for name, kind in layers.items() if name in found},
        "quantize_parameters": {
            name: {"min": each[:1], "max": each[1:]} for name, each in spans.items() if len(each) == 2
        },
    }
    yaml.dump(config, Path(CONFIG))
    _succeed(second.hybrid_quantization_step2, "model.model", "model.data", CONFIG)
    if lacking := re.findall(r"No lowering found for: (.*), node type = (\w+)", _log()):  # the simulator would run it
        raise RuntimeError("the board's runtime has no {1}, which {0} needs".format(*lacking[0]))
    _succeed(second.export_rknn, "model.rknn")
    _succeed(second.init_runtime)
    BUILT["runtime"] = second
    texts = {
        "found": json.dumps(found),
        "nodes": json.dumps(_nodes()),
        "config": Path(CONFIG).read_text(),
        "log": _log(),
    }
    files = {name: np.frombuffer(text.encode(), np.uint8) for name, text in texts.items()}
    return {**files, "model": np.fromfile("model.rknn", np.uint8)}


def run(sample: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    arrays = _as_given(sample)
    outputs = _succeed(BUILT["runtime"].inference, arrays, data_format=["nchw"] * len(arrays))
    return {name: outputs[at] for at, name in enumerate(BUILT["outputs"])}


def _as_given(sample: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The model subtracts the mean and divides by the std itself, and our samples have had that."""
    arrays, normalization = [sample[name] for name in BUILT["inputs"]], BUILT["normalization"]
    for at in range(len(arrays) if normalization else 0):
        mean, std = (np.reshape(normalization[key][at], (-1, 1, 1)) for key in ("mean_values", "std_values"))
        arrays[at] = (arrays[at] * std + mean).astype(np.float32)
    return arrays


def _dataset() -> str:
    lines = []
    for path in sorted(Path(SAMPLES).iterdir()):
        with path.open("rb") as stream:  # the names, and then an array for each
            arrays = _as_given({str(name): np.load(stream) for name in np.load(stream)})
        for at, array in enumerate(arrays):
            np.save(f"{path.name}_{at}.npy", array)
        lines.append(" ".join(f"{path.name}_{at}.npy" for at in range(len(arrays))))
    Path("dataset.txt").write_text("\n".join(lines))
    return "dataset.txt"


def _nodes() -> list[tuple[str, str, list[str], list[str]]]:
    """Of the graph as the toolkit has optimized it."""
    import onnx

    graph = onnx.load_from_string(Path("model.model").read_bytes()).graph
    return [(node.op_type, node.name, list(node.input), list(node.output)) for node in graph.node]


def _succeed(step: Any, *arguments: Any, **keywords: Any) -> Any:
    """A step may raise, or log its error and return -1. What it raises ends with the cause."""
    try:
        result = step(*arguments, **keywords)
    except Exception as error:
        raise RuntimeError(str(error).strip().rpartition("\nValueError: ")[2]) from None
    if result == -1:
        raise RuntimeError(" ".join(re.findall(r"^E (.*)", _log(), re.MULTILINE)) or f"{step.__name__} failed")
    return result


def _log() -> str:
    print(flush=True)
    ctypes.CDLL(None).fflush(None)
    return re.sub(r"\x1b\[[\d;]*m", "", Path(LOG).read_text(errors="replace"))
