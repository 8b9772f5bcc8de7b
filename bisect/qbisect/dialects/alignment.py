"""Finding in the float model what a quantizer has rounded, folded or deleted."""

import math
import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from qbisect.graphs import MOVING_OPS, Topology, attributes
from qbisect_workers.edits import Grid
from qbisect_workers.runtime import OrtSession, session_options

CLAMPS = ("Relu", "Clip")
HEAD = 32  # leading values, by which a constant is picked out from others of its size
NO_CLAMP = (-math.inf, math.inf)


class Constants:
    """A model's float constants, to be looked up by name or by value."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        floats = (tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT)
        self._arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in floats}
        self._names = defaultdict(list)
        for name, array in self._arrays.items():
            self._names[array.size].append(name)
        self._heads = {
            size: np.stack([self._arrays[name].ravel()[:HEAD] for name in names]) for size, names in self._names.items()
        }

    def find(
        self, name: str, rounded: np.ndarray, step: np.ndarray, clipped: np.ndarray
    ) -> tuple[str, np.ndarray] | None:
        """The constant that was rounded to these values, in their shape."""
        if rounded.size not in self._names:
            return None
        distances = np.abs(self._heads[rounded.size] - rounded.ravel()[:HEAD]).sum(axis=1)
        nearest = [self._names[rounded.size][index] for index in np.argsort(distances, kind="stable")[:3]]
        namesakes = [name] if name in self._names[rounded.size] else []
        transposable = self._names[rounded.size] if rounded.ndim == 2 else []
        candidates = [(other, False) for other in namesakes + nearest] + [(other, True) for other in transposable]
        for other, transposed in candidates:
            values = (self._arrays[other].T if transposed else self._arrays[other]).reshape(rounded.shape)
            close = np.abs(values - rounded) <= 1.01 * step + 1e-4 * np.abs(rounded)
            if np.mean(close | clipped & (np.abs(values) > np.abs(rounded))) > 0.99:
                return other, values
        return None


class FloatModel:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._topology = Topology(model.graph)
        self._given = Constants(model.graph)
        self.tensors = {*self._topology.producers, *self._topology.values}
        self._nodes = {node.name for node in model.graph.node}

    @cached_property
    def _folded(self) -> Constants:
        """The constants once BatchNorm and its kin are folded into Convs, as quantizers do before they start."""
        with TemporaryDirectory() as folder:
            options = session_options()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(Path(folder) / "folded.onnx")
            OrtSession(self._model, options)
            return Constants(onnx.load(options.optimized_model_filepath).graph)

    def constant(
        self, name: str, rounded: np.ndarray, step: np.ndarray, clipped: np.ndarray
    ) -> tuple[str, np.ndarray] | None:
        """The name and the values of a constant before it was quantized."""
        name = re.sub(r"_quantized$", "", name)
        return self._given.find(name, rounded, step, clipped) or self._folded.find(name, rounded, step, clipped)

    def node_name(self, node: onnx.NodeProto | None, tensor: str) -> str:
        """The user's name for a node of the quantized model that computes `tensor`."""
        if node and node.name in self._nodes:
            return node.name
        named = self._topology.producers.get(tensor, node)
        return named.name if named else tensor

    def deleted_clamp(self, producer: onnx.NodeProto, tensor: str, grid: Grid) -> tuple[float, float]:
        """The bounds of a Relu or Clip that computes a tensor here, while `producer` does in the quantized model."""
        if producer.op_type in CLAMPS:
            return NO_CLAMP
        if tensor not in self.tensors and producer.op_type not in MOVING_OPS:
            # Names do not help. A range from exactly zero belongs to a Relu, or to values that a Relu leaves alone.
            low, high = grid.bounds
            return (0.0, 6.0 if math.isclose(high, 6, rel_tol=1e-5) else math.inf) if low == 0 else NO_CLAMP
        node = self._topology.producers.get(tensor)
        if node is None or node.op_type not in CLAMPS:
            return NO_CLAMP
        if node.op_type == "Relu":
            return 0.0, math.inf
        given = attributes(node)
        for bound, name in zip(("min", "max"), node.input[1:], strict=False):
            if name in self._topology.constants:
                given[bound] = self._topology.array(name).item()
        return given.get("min", -math.inf), given.get("max", math.inf)
