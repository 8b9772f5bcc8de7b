"""Finding in the float model what a quantizer has rounded, folded, rescaled or deleted."""

import math
import re
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime as ort

from qbisect.model.graphs import MOVING_OPS, Topology, attributes
from qbisect_workers.graph.edits import QuantParams
from qbisect_workers.graph.subgraphs import all_nodes
from qbisect_workers.graph.weights import Stored, lean
from qbisect_workers.runtimes.sessions import OrtSession, session_options

CLAMPS = ("Relu", "Clip")
FOLDABLE = ("BatchNormalization", "Add", "Mul", *CLAMPS)  # into the node before them
NEVER_NEGATIVE = ("Abs", "Exp", "HardSigmoid", "Sigmoid", "Softmax", "Sqrt")
FITTING_ROUNDS = 30
HEAD = 32  # leading values, by which a constant is picked out from others of its size
NO_CLAMP = (-math.inf, math.inf)


@dataclass(frozen=True)
class Rounded:
    """A constant as the quantized model has it."""

    values: np.ndarray
    step: np.ndarray
    clipped: np.ndarray  # where the codes are at an end of their range

    def comes_from(self, exact: np.ndarray) -> bool:
        with np.errstate(invalid="ignore"):  # a mask may hold minus infinity
            close = np.abs(exact - self.values) <= 1.01 * self.step + 1e-4 * np.abs(self.values)
        return bool(np.mean(close | self.lost | self.clipped & (np.abs(exact) > np.abs(self.values))) > 0.99)

    @property
    def lost(self) -> np.ndarray:
        """Where a scale of 0 or infinity has left nothing of the values."""
        return (self.step == 0) | ~np.isfinite(self.step)

    def fitted(self, weights: np.ndarray) -> np.ndarray:
        """The weights times a factor for each output and each input channel, as near to these values as can be."""
        rough = self._fitted(weights, ignored=self.clipped)
        # Most codes at an end were not cut, and as the largest they say most about their channels.
        return self._fitted(weights, ignored=self.clipped & (np.abs(rough) > np.abs(self.values) + self.step))

    def _fitted(self, weights: np.ndarray, ignored: np.ndarray) -> np.ndarray:
        trust = ~ignored / np.maximum(self.step.astype(float), 1e-30) ** 2
        kernel = tuple(range(2, weights.ndim))
        products, squares = ((trust * weights * other).sum(axis=kernel) for other in (self.values, weights))
        columns = np.ones(weights.shape[1])
        for _ in range(FITTING_ROUNDS):  # alternating least squares
            rows = products @ columns / (squares @ columns**2 + 1e-30)
            columns = rows @ products / (rows**2 @ squares + 1e-30)
        return (weights * np.expand_dims(np.outer(rows, columns), kernel)).astype(np.float32)


class Constants:
    """A model's float constants, to be looked up by name or by value."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        self._arrays = Stored(tensor for tensor in graph.initializer if tensor.data_type == tensor.FLOAT)
        self._names, heads = defaultdict(list), defaultdict(list)
        for name, array in self._arrays.items():
            self._names[array.size].append(name)
            heads[array.size].append(array.ravel()[:HEAD].copy())
        self._heads = {size: np.stack(each) for size, each in heads.items()}

    def find(self, name: str, constant: Rounded) -> tuple[str, np.ndarray] | None:
        """The constant that was rounded to these values, in their shape."""
        rounded = constant.values
        if rounded.size not in self._names:
            return None
        head = np.where(constant.lost, np.nan, rounded).ravel()[:HEAD]
        distances = np.nansum(np.abs(self._heads[rounded.size] - head), axis=1, dtype=float)
        nearest = [self._names[rounded.size][index] for index in np.argsort(distances, kind="stable")[:3]]
        namesakes = [name] if name in self._names[rounded.size] else []
        transposable = self._names[rounded.size] if rounded.ndim == 2 else []
        candidates = [(other, False) for other in namesakes + nearest] + [(other, True) for other in transposable]
        for other, transposed in candidates:
            values = (self._arrays[other].T if transposed else self._arrays[other]).reshape(rounded.shape)
            if constant.comes_from(values):
                return other, values
        return None


class FloatModel:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._topology = Topology(model.graph)
        self._given = Constants(model.graph)
        self.tensors = {*self._topology.producers, *self._topology.values}
        self.copies = {node.output[0] for node in all_nodes(model.graph) if node.op_type == "Identity"}
        self._nodes = {node.name: node for node in all_nodes(model.graph)}

    @cached_property
    def _folded(self) -> Constants:
        """The constants once BatchNorm and its kin are folded into Convs, as quantizers do before they start."""
        with TemporaryDirectory() as folder:
            options = session_options()
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
            options.optimized_model_filepath = str(Path(folder) / "folded.onnx")
            OrtSession(self._model, options)
            return Constants(lean(onnx.load(options.optimized_model_filepath, load_external_data=False)).graph)

    def constant(
        self, name: str, rounded: Rounded, user: onnx.NodeProto | None, reader: tuple[onnx.NodeProto, int] | None = None
    ) -> tuple[str, np.ndarray | None]:
        """The name of a constant before it was quantized, and its values then, if they can be found."""
        # Codes that overflowed or were lost fit many constants, so what the user's node reads there comes first.
        if reader and (original := self.counterpart(reader[0])):
            own = self._input(original, reader[1])
            if own is not None and own.shape == rounded.values.shape and rounded.comes_from(own):
                return original.input[reader[1]], own
        name = re.sub(r"_(quantized|q)$", "", name)  # ONNX Runtime's ending, and AIMET's
        if np.all(rounded.lost) and user and (weights := self._input(self.counterpart(user), 1)) is not None:
            return name, weights if weights.shape == rounded.values.shape else None  # any values would fit
        if found := self._given.find(name, rounded):
            return found
        # The user's model has no name for what a tool made of it, and that tool knows it by its own.
        if found := self._folded.find(name, rounded):
            return name, found[1]
        # Cross-layer equalisation moves a factor for each channel from one layer to the next.
        weights = self._input(user and self.counterpart(user), 1)
        if weights is None or weights.ndim < 2 or weights.shape != rounded.values.shape:
            return name, None
        equalised = rounded.fitted(weights)
        return name, equalised if rounded.comes_from(equalised) else None

    def counterpart(self, node: onnx.NodeProto) -> onnx.NodeProto | None:
        """The user's node for one of the quantized model, which may have the name or output of what it absorbed."""
        found = self._nodes.get(node.name) or self._topology.producers.get(node.output[0])
        while found and found.op_type != node.op_type and found.op_type in FOLDABLE:
            found = self._topology.producers.get(found.input[0])
        return found if found and found.op_type == node.op_type else None

    def bias(self, node: onnx.NodeProto, weights: np.ndarray, kept: Container[str]) -> np.ndarray | None:
        """The user's bias for a node, unless the node was rescaled or absorbed another. `kept` names the survivors."""
        original = self.counterpart(node)
        given = self._input(original, 1)
        if original is None or given is None or not np.array_equal(given, weights):
            return None
        readers = self._topology.readers[original.output[0]]
        return self._input(original, 2) if all(r.name in kept or r.op_type in CLAMPS for r in readers) else None

    def _input(self, node: onnx.NodeProto | None, index: int) -> np.ndarray | None:
        name = node.input[index] if node and index < len(node.input) else ""
        return self._topology.array(name) if name in self._topology.constants else None

    def node_name(self, node: onnx.NodeProto | None, tensor: str) -> str:
        """The user's name for a node of the quantized model that computes `tensor`."""
        if node and node.name in self._nodes:
            return node.name
        named = self._topology.producers.get(tensor, node)
        return named.name if named else tensor

    def deleted_clamp(self, producer: onnx.NodeProto, tensor: str, qparams: QuantParams) -> tuple[float, float]:
        """The bounds of a Relu or Clip that computes a tensor here, while `producer` does in the quantized model."""
        if producer.op_type in CLAMPS:
            return NO_CLAMP
        if tensor not in self.tensors and producer.op_type not in (*MOVING_OPS, *NEVER_NEGATIVE):
            # Names do not help. A range from exactly zero belongs to a Relu, or to values that a Relu leaves alone.
            low, high = qparams.bounds
            return (0.0, 6.0 if math.isclose(high, 6, rel_tol=1e-5) else math.inf) if low == 0 else NO_CLAMP
        node = self._topology.producers.get(tensor)
        return clip_bounds(node, self._topology) if node and node.op_type in CLAMPS else NO_CLAMP

    def past_clamp(self, tensor: str, qparams: QuantParams, kept: Container[str]) -> str:
        """In the QOperator format, codes keep the name of the tensor before a deleted Relu or Clip."""
        readers = self._topology.readers[tensor]
        if len(readers) != 1 or readers[0].op_type not in CLAMPS or readers[0].name in kept:
            return tensor
        low, high = clip_bounds(readers[0], self._topology)
        return (
            readers[0].output[0]
            if low - qparams.step <= qparams.bounds[0] <= qparams.bounds[1] <= high + qparams.step
            else tensor
        )


def clip_bounds(node: onnx.NodeProto, topology: Topology) -> tuple[float, float]:
    """Of a Clip or a Relu."""
    given = attributes(node) if node.op_type == "Clip" else {"min": 0.0}
    for bound, name in zip(("min", "max"), node.input[1:], strict=False):
        if name in topology.constants:
            given[bound] = topology.array(name).item()
    return given.get("min", -math.inf), given.get("max", math.inf)
