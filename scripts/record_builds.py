"""Record the outputs of good and bad builds on all labelled images, for check_drop.py.

    record_builds.py TOOLS CORPUS ZOO OUT [NAME ...]

TOOLS is the folder of labelled.py. Builds with `x5` in their name need the toolchain's Python, and the others
qbisect's. A build that is recorded already is skipped.
"""

import importlib
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

LEAST_OBJECTNESS = 0.002  # YOLOv5's rows under this are stored as zeros, which makes the record 10 times smaller
QDQ = {  # the kind of labelled images, and the percentages of tensors that have 16 bits
    "mobilenetv3": ("imagenet", (100, 95, 85, 60)),
    "deit_tiny": ("imagenet", (0,)),
    "fastestdet": ("fastestdet", (0, 50, 100)),
    "yolov5n": ("yolov5n", (0, 100)),
}
X5 = {"mobilenetv2_100.ra_in1k": "imagenet", "yolov5n_raw": "yolov5n"}


def narrowed(model: onnx.ModelProto, percent: int) -> onnx.ModelProto:
    """From a model in 16 bits. The first tensors keep them longest, and YOLOv5's decoding always does."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    decoding = {n.input[1] for n in nodes if n.input[0].startswith(("/model.24/", "output0"))}
    pairs = list(dict.fromkeys((node.input[1], node.input[2]) for node in nodes if node.input[1] not in decoding))
    later = pairs[len(pairs) // 10 :]
    random.Random(0).shuffle(later)
    for scale, zero in (pairs[: len(pairs) // 10] + later)[len(pairs) * percent // 100 :]:
        step, code = (numpy_helper.to_array(constants[name]) for name in (scale, zero))
        constants[scale].CopyFrom(numpy_helper.from_array(np.array(step * 257, np.float32), scale))
        constants[zero].CopyFrom(numpy_helper.from_array(np.array(np.round(code / 257), np.uint8), zero))
    model.graph.ClearField("value_info")
    return model


def record(labelled: Any, kind: str, model: Path, path: Path) -> None:
    outputs: list[np.ndarray] = []
    for output in labelled.outputs(kind, model):
        if kind == "yolov5n":
            table = output.reshape(-1, 85)
            rows = np.flatnonzero(table[:, 4] > LEAST_OBJECTNESS)
            output = np.column_stack([np.full(len(rows), len(outputs)), rows, table[rows]]).astype(np.float32)
        outputs.append(output)
    np.save(path, np.concatenate(outputs))


def main(tools: str, corpus: str, zoo: str, out: str, *names: str) -> None:
    sys.path.append(tools)
    labelled: Any = importlib.import_module("labelled")
    labelled.judged = labelled.images
    builds: dict[str, tuple[str, Path, Any]] = {}
    for name, (kind, percents) in QDQ.items():
        builds[f"{name}-float"] = kind, Path(corpus, name, "qdq/float.onnx"), None
        builds |= {f"{name}-{percent}": (kind, Path(corpus, name, "qdq/a16.onnx"), percent) for percent in percents}
    for name, kind in X5.items():
        builds[f"{name}-float"] = kind, Path(zoo, name, "float.onnx"), None
        builds[f"{name}-x5"] = kind, Path(zoo, name, "model_output"), None
    builds["fastestdet-x5"] = "fastestdet", Path(corpus, "fastestdet/x5_int8/model_output"), None
    for name in names or [name for name in builds if name.endswith("x5") == (sys.version_info < (3, 11))]:
        (kind, model, percent), path = builds[name], Path(out, f"{name}.npy")
        if not path.exists():
            if percent is not None:
                onnx.save(narrowed(onnx.load(model), percent), model := Path(out, "narrowed.onnx"))
            record(labelled, kind, model, path)
            print(name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
