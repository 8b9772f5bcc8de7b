"""Edits: what a probe does to single tensors of a float graph.

producer -> tensor -> readers      becomes      producer -> [edit] -> tensor -> readers
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qbisect_workers.graph.subgraphs import rewrite
from qbisect_workers.graph.weights import tensor_in

CONTRIB = "com.microsoft"  # its Q/DQ take 16 bits and an axis at every opset


def steps_of(values: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """A scale of 0 holds nothing but zero."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.round(values / np.where(scales, scales, np.inf)))


@dataclass(frozen=True)
class QuantParams:
    """The values that a quantizer can hold: (code - zero_point) * scale, for each code of `bits` bits."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    bits: int
    signed: bool
    axis: int = 1
    limits: tuple[int, int] | None = None  # the lowest and the highest code, where a Clip leaves fewer than `bits` do

    @property
    def codes(self) -> tuple[int, int]:
        if self.limits:
            return self.limits
        lowest = -(2 ** (self.bits - 1)) if self.signed else 0
        return lowest, lowest + 2**self.bits - 1

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest value, over all channels."""
        steps = np.subtract.outer(self.codes, self.zero_points)
        values = steps * np.where(steps, self.scales, 0)  # an infinite scale still holds zero
        return float(values[0].min()), float(values[1].max())

    @property
    def step(self) -> float:
        return max(self.scales)

    @property
    def symmetric(self) -> bool:
        return self.signed and not any(self.zero_points) and sum(self.codes) in (-1, 0)

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{'int' if self.signed else 'uint'}{8 if self.bits <= 8 else 16}")

    def promoted(self) -> Self:
        """The same range in 16 bits."""
        low, high = min(self.codes[0], *self.zero_points), max(self.codes[1], *self.zero_points)
        wide = replace(self, bits=16, limits=None)
        if self.symmetric:
            return replace(wide, scales=tuple(scale * -low / 2**15 for scale in self.scales))
        finer = (2**16 - 1) / max(high - low, 1)
        zero_points = tuple(round((zero - low) * finer) + wide.codes[0] for zero in self.zero_points)
        return replace(wide, scales=tuple(scale / finer for scale in self.scales), zero_points=zero_points)

    def clipped(self, low: float, high: float) -> Self:
        """With only the codes from `low` to `high`, in as few bits as hold those."""
        limits = int(max(low, self.codes[0])), int(min(high, self.codes[1]))
        for bits in range(1, self.bits + 1):
            qparams = replace(self, bits=bits, limits=None)
            if qparams.codes[0] <= limits[0] and limits[1] <= qparams.codes[1]:
                break
        return qparams if limits == qparams.codes else replace(qparams, limits=limits)

    def filled(self) -> Self:
        """With all the codes of the type that stores it."""
        return replace(self, bits=8 * self.dtype.itemsize, limits=None)

    def unclipped(self) -> Self:
        """The same step with room to spare, so that it rounds and does not clip."""
        return replace(self, bits=16, signed=True, zero_points=(0,) * len(self.scales), limits=None)

    def spanning(self, low: float, high: float) -> Self:
        """A per-tensor grid of the same type over another range, which is stretched to hold zero."""
        low, high = min(low, 0.0), max(high, 0.0)
        scale = (high - low) / (self.codes[1] - self.codes[0]) or 1.0
        return replace(self, scales=(scale,), zero_points=(self.codes[0] + round(-low / scale),))

    def holding(self, low: float, high: float) -> Self:
        """The same, but a symmetric grid stays symmetric."""
        if self.symmetric:
            return replace(self, scales=(max(-low, high) / self.codes[1] or 1.0,), zero_points=(0,))
        return self.spanning(low, high)

    def along(self, per_channel: Iterable[float], rank: int) -> np.ndarray:
        values = np.array(per_channel, np.float32)
        if values.size == 1:
            return values.reshape(())
        return values.reshape([-1 if axis == self.axis % rank else 1 for axis in range(rank)])

    def encode(self, values: np.ndarray) -> np.ndarray:
        codes = steps_of(values, self.along(self.scales, values.ndim)) + self.along(self.zero_points, values.ndim)
        return np.asarray(np.clip(codes, *self.codes), self.dtype)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        steps = codes - self.along(self.zero_points, codes.ndim)
        return np.asarray(steps * self.along(self.scales, codes.ndim), np.float32)

    def parameters(self) -> tuple[np.ndarray, np.ndarray]:
        """The scale and zero point inputs of a Q or DQ node."""
        shape = () if len(self.scales) == 1 else (-1,)
        return np.array(self.scales, np.float32).reshape(shape), np.array(self.zero_points, self.dtype).reshape(shape)


@dataclass(frozen=True)
class Nv12Params(QuantParams):
    """A camera's YUV image, with its channels on `axis`. Each 2 by 2 pixels have the colour of the first of them."""

    size: tuple[int, int] = (0, 0)  # height and width

    @property
    def taps(self) -> list[tuple[int, np.ndarray]]:
        """For each axis of the image, where its pixels take their colour from."""
        axes = (2, 3) if self.axis == 1 else (1, 2)
        return [(axis, np.arange(size) // 2 * 2) for axis, size in zip(axes, self.size, strict=True)]


@dataclass(frozen=True)
class ExactGrid(QuantParams):
    """Holds every value. Like the kinds below it has no scale, and encodes a value as the one that it rounds to."""

    scales: tuple[float, ...] = ()
    zero_points: tuple[int, ...] = ()
    bits: int = 16
    signed: bool = True

    @property
    def bounds(self) -> tuple[float, float]:
        return 0.0, 0.0

    @property
    def step(self) -> float:
        return 0.0

    def unclipped(self) -> Self:
        return self

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return codes


@dataclass(frozen=True)
class DynamicGrid(ExactGrid):
    """uint8, over the range that the tensor has in each run."""

    bits: int = 8
    signed: bool = False

    def encode(self, values: np.ndarray) -> np.ndarray:
        qparams = QuantParams((), (), 8, False).spanning(values.min(initial=0), values.max(initial=0))
        return qparams.decode(qparams.encode(values))


@dataclass(frozen=True)
class BlockGrid(ExactGrid):
    """Symmetric int8, over the range that each block of neighbouring values has in each run."""

    bits: int = 8
    block: int = 32  # it divides the length of the last axis

    def encode(self, values: np.ndarray) -> np.ndarray:
        blocks = values.reshape(-1, self.block)
        steps = np.abs(blocks).max(axis=1, keepdims=True) / 127
        return (steps_of(blocks, steps) * steps).reshape(values.shape)


@dataclass(frozen=True)
class HalfParams(ExactGrid):
    """float16. A value past its largest becomes infinite."""

    LARGEST = 65504.0

    def encode(self, values: np.ndarray) -> np.ndarray:
        return values.clip(-self.LARGEST, self.LARGEST).astype(np.float16).astype(np.float32)


@dataclass(frozen=True)
class Quantize:
    tensor: str
    qparams: QuantParams


@dataclass(frozen=True)
class Clamp:
    tensor: str
    low: float
    high: float


@dataclass(frozen=True)
class Swap:
    """Give a constant the values that it has in the quantized model."""

    tensor: str


@dataclass(frozen=True)
class Offset:
    """Add an array that is fed with each sample."""

    tensor: str

    @property
    def feed(self) -> str:
        return f"{self.tensor}::offset"


@dataclass(frozen=True)
class Recompute:
    """Take a tensor from other nodes, which read what its own node does."""

    tensor: str
    graph: bytes  # with those nodes and their constants


Edit = Quantize | Clamp | Swap | Offset | Recompute


def apply_edits(model: onnx.ModelProto, edits: Iterable[Edit], swaps: Mapping[str, np.ndarray]) -> None:
    """Edit the model in place. Each tensor must be a node's output, and takes one edit at most."""
    graph, by_tensor = model.graph, {edit.tensor: edit for edit in edits}

    def edited(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        yield node
        for index, tensor in enumerate(node.output):
            if tensor in by_tensor:
                node.output[index] = f"{tensor}::unedited"
                yield from _edit_nodes(graph, by_tensor[tensor], node.output[index], swaps)

    rewrite(graph, edited)
    import_contrib(model)


def import_contrib(model: onnx.ModelProto) -> None:
    if all(opset.domain != CONTRIB for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))


def _edit_nodes(
    graph: onnx.GraphProto, edit: Edit, source: str, swaps: Mapping[str, np.ndarray]
) -> list[onnx.NodeProto]:
    def constant(role: str, values: np.ndarray) -> str:
        graph.initializer.append(numpy_helper.from_array(values, f"{edit.tensor}::{role}"))
        return graph.initializer[-1].name

    def clamp(low: float, high: float, output: str) -> list[onnx.NodeProto]:
        # Max and Min take their bounds as inputs at every opset; Clip does not.
        floored = f"{edit.tensor}::floored"
        return [
            helper.make_node("Max", [source, constant("low", np.array(low, np.float32))], [floored]),
            helper.make_node("Min", [floored, constant("high", np.array(high, np.float32))], [output]),
        ]

    match edit:
        case Swap():
            graph.initializer.append(tensor_in(swaps, edit.tensor))
            graph.initializer[-1].name = f"{edit.tensor}::swap"
            return [helper.make_node("Identity", [graph.initializer[-1].name], [edit.tensor])]
        case Offset():
            graph.input.append(helper.make_tensor_value_info(edit.feed, onnx.TensorProto.FLOAT, None))
            return [helper.make_node("Add", [source, edit.feed], [edit.tensor])]
        case Recompute():
            part = onnx.GraphProto.FromString(edit.graph)
            graph.initializer.extend(part.initializer)
            return list(part.node)
        case Clamp():
            return clamp(edit.low, edit.high, edit.tensor)
        case Quantize(qparams=DynamicGrid()):
            parts = [f"{edit.tensor}::{role}" for role in ("codes", "scale", "zero")]
            return [
                helper.make_node("DynamicQuantizeLinear", [source], parts),
                helper.make_node("DequantizeLinear", parts, [edit.tensor], domain=CONTRIB),
            ]
        case Quantize(qparams=BlockGrid(block=block)):  # in ops that have one form at all opsets from 11
            at = {role: f"{edit.tensor}::{role}" for role in "blocks sizes peaks most steps x codes y shape".split()}  # noqa: SIM905
            steps = [
                ("Reshape", [source, constant("rows", np.array([-1, 1, block], np.int64))], at["blocks"]),
                ("Abs", [at["blocks"]], at["sizes"]),
                ("GlobalMaxPool", [at["sizes"]], at["peaks"]),
                ("Max", [at["peaks"], constant("least", np.array(1e-30, np.float32))], at["most"]),
                ("Div", [at["most"], constant("top", np.array(127, np.float32))], at["steps"]),
                ("Div", [at["blocks"], at["steps"]], at["x"]),
                ("Round", [at["x"]], at["codes"]),
                ("Mul", [at["codes"], at["steps"]], at["y"]),
                ("Shape", [source], at["shape"]),
                ("Reshape", [at["y"], at["shape"]], edit.tensor),
            ]
            return [helper.make_node(op, inputs, [output]) for op, inputs, output in steps]
        case Quantize(qparams=HalfParams()):
            return [
                helper.make_node("Cast", [source], [f"{edit.tensor}::codes"], to=onnx.TensorProto.FLOAT16),
                helper.make_node("Cast", [f"{edit.tensor}::codes"], [edit.tensor], to=onnx.TensorProto.FLOAT),
            ]
        case Quantize(qparams=ExactGrid()):
            return [helper.make_node("Identity", [source], [edit.tensor])]
        case Quantize(qparams=qparams):
            nodes = []
            if isinstance(qparams, Nv12Params):
                colour = source
                for axis, taps in qparams.taps:
                    inputs, colour = [colour, constant(f"taps_{axis}", taps)], f"{edit.tensor}::colour_{axis}"
                    nodes.append(helper.make_node("Gather", inputs, [colour], axis=axis))
                is_luma = constant("is_luma", qparams.along([1, 0, 0], 4).astype(bool))
                nodes.append(helper.make_node("Where", [is_luma, source, colour], [f"{edit.tensor}::nv12"]))
                source = nodes[-1].output[0]
            if qparams != qparams.filled():  # its type does not saturate soon enough
                nodes += clamp(*qparams.bounds, f"{edit.tensor}::clamped")
                source = nodes[-1].output[0]
            scale, zero_point = qparams.parameters()
            shared, codes = [constant("scale", scale), constant("zero", zero_point)], f"{edit.tensor}::codes"
            return [
                *nodes,
                helper.make_node("QuantizeLinear", [source, *shared], [codes], domain=CONTRIB, axis=qparams.axis),
                helper.make_node(
                    "DequantizeLinear", [codes, *shared], [edit.tensor], domain=CONTRIB, axis=qparams.axis
                ),
            ]
