"""Make tests/fixtures/exports/: one tiny model of the project's own, as other quantizers export it.

    make_exports.py [NAME ...]

Run it with a Python that has aimet-onnx, nncf and amd-quark; it does not need qbisect. The files in the repository
come from aimet-onnx 2.42.0, nncf 3.4.0 and amd-quark 0.13. Quark compiles its custom ops when it is first imported.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# onnxruntime and NNCF report their use unless these are set before their import, so the tools are imported late.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["NNCF_CI"] = "1"

EXPORTS = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "exports"
SHAPE, SAMPLES, CLASSES = (1, 3, 6, 6), 32, 16
Feeds = list[dict[str, np.ndarray]]


def float_model() -> onnx.ModelProto:
    """As a framework exports it: BatchNorms unfolded, and channels of uneven size, which equalisation evens out."""
    random, nodes = np.random.default_rng(0), []
    constants: list[TensorProto] = []

    def node(op: str, name: str, inputs: list[str], held: dict[str, Any] | None = None, **attributes: Any) -> str:
        arrays = {f"{name}.{role}": np.asarray(value, np.float32) for role, value in (held or {}).items()}
        constants.extend(numpy_helper.from_array(array, key) for key, array in arrays.items())
        nodes.append(helper.make_node(op, [*inputs, *arrays], [f"{name}_out"], name, **attributes))
        return f"{name}_out"

    def weights(*shape: int) -> dict[str, np.ndarray]:
        spread = np.sqrt(2 / np.prod(shape[1:]))
        return {"weight": random.normal(0, spread, shape), "bias": random.normal(0, 0.1, shape[0])}

    def conv(name: str, x: str, channels: int, side: int = 1) -> str:
        return node("Conv", name, [x], weights(8, channels, side, side), kernel_shape=[side] * 2, group=1)

    def block(name: str, x: str, channels: int, side: int = 1) -> str:
        norm = {"scale": random.uniform(0.3, 2, 8), "bias": random.normal(0, 0.2, 8)}
        norm |= {"mean": random.normal(0, 0.1, 8), "variance": random.uniform(0.5, 1.5, 8)}
        normed = node("BatchNormalization", f"{name}_norm", [conv(name, x, channels, side)], norm)
        return node("Relu", f"{name}_relu", [normed])

    stem = block("stem", "x", 3, side=3)
    clipped = node("Clip", "clip", [conv("outer", block("inner", stem, 8), 8)], {"min": 0, "max": 6})
    added = node("Add", "add", [stem, clipped])
    pooled = node("MaxPool", "pool", [added], kernel_shape=[3, 3], pads=[1] * 4)
    fused = block("fuse", node("Concat", "concat", [conv("side", added, 8), pooled], axis=1), 16)
    flat = node("Flatten", "flatten", [node("GlobalAveragePool", "average", [fused])])
    scores = node("Gemm", "head", [flat], weights(CLASSES, 8), transB=1)
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)]
        for name, shape in (("x", SHAPE), (scores, (1, CLASSES)))
    ]
    graph = helper.make_graph(nodes, "net", ends[0], ends[1], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def aimet(feeds: Feeds, equalise: bool = False, **export: bool) -> onnx.ModelProto:
    from aimet_onnx import QuantizationSimModel
    from aimet_onnx.batch_norm_fold import fold_all_batch_norms_to_weight
    from aimet_onnx.cross_layer_equalization import equalize_model

    model = float_model()
    (equalize_model if equalise else fold_all_batch_norms_to_weight)(model)
    sim = QuantizationSimModel(model)
    sim.compute_encodings(feeds)
    return sim.to_onnx_qdq(**export)


def nncf(feeds: Feeds) -> onnx.ModelProto:
    from nncf import Dataset, quantize

    return quantize(float_model(), Dataset(feeds), subset_size=len(feeds))


def quark(feeds: Feeds, preset: str) -> onnx.ModelProto:
    from quark.onnx import ModelQuantizer, QConfig

    reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
    with TemporaryDirectory() as folder:
        source, result = f"{folder}/float.onnx", f"{folder}/int8.onnx"
        onnx.save(float_model(), source)
        ModelQuantizer(QConfig.get_default_config(preset)).quantize_model(source, result, reader)
        return onnx.load(result)


MAKERS: dict[str, Callable[[Feeds], onnx.ModelProto]] = {
    "aimet": aimet,
    "aimet_integers": partial(aimet, export_int32_bias=True, prequantize_constants=True),
    "aimet_equalised": partial(aimet, equalise=True),
    "nncf": nncf,
    "quark_a8w8": partial(quark, preset="A8W8"),
    "quark_xint8": partial(quark, preset="XINT8"),
}


def main(names: list[str]) -> None:
    samples = np.random.default_rng(1).uniform(-1, 1, (SAMPLES, *SHAPE)).astype(np.float32)
    EXPORTS.mkdir(exist_ok=True)
    np.save(EXPORTS / "samples.npy", samples)
    onnx.save(float_model(), EXPORTS / "float.onnx")
    for name in names or MAKERS:
        onnx.save(MAKERS[name]([{"x": sample} for sample in samples]), EXPORTS / f"{name}.onnx")


if __name__ == "__main__":
    main(sys.argv[1:])
