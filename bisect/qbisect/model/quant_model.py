"""A fake-quantized model, told as its float graph and the edits that quantize it.

Each quantizer of the model is an Identity node in the graph, and the Identity's output is its tensor id:

    Conv -> Q -> DQ -> Conv       is       Conv -> Relu -> Identity -> id -> Conv       with Quantize(id, qparams)
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import onnx

from qbisect.model.graphs import MOVING_OPS, Topology, data_inputs
from qbisect.model.halves import Halves
from qbisect.model.recipe import FLOAT, Recipe
from qbisect_workers.graph.edits import Edit, HalfParams, Quantize, QuantParams, Swap

SAME_STEP = 0.002  # two steps this close drift apart by half a step over 8 bits
INDEX_TYPES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64)
WEIGHTED_OPS = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "RNN"])


@dataclass(frozen=True)
class Quantizer:
    """The rounding of one activation, or of a constant that is used like one."""

    tensor_id: str
    tensor: str  # this and `node` are names in the user's model
    node: str
    qparams: QuantParams
    constant: bool = False
    biases: tuple[str, ...] = ()  # tensor ids of the biases whose step is a multiple of this one's
    clamp: tuple[float, float] = (-math.inf, math.inf)  # a Relu or Clip that was deleted, and left to the range
    frozen: bool = False  # its codes are an output of the model, so the user's code depends on its grid

    def edits(self, qparams: QuantParams) -> list[Edit]:
        return [Quantize(self.tensor_id, qparams), *map(Swap, self.biases if qparams.step >= self.qparams.step else ())]


@dataclass(frozen=True)
class Weight:
    tensor_id: str
    tensor: str
    node: str
    qparams: QuantParams
    elements: int
    corrections: tuple[str, ...] = ()  # tensor ids of the biases that were shifted to make up for this rounding
    feeder: str | None = None  # for a bias that its int32 cannot hold, the tensor id of its node's input
    frozen: bool = False  # the compiler makes its node anew, so no plan can change it

    def edits(self) -> list[Edit]:
        return [Swap(tensor_id) for tensor_id in (self.tensor_id, *self.corrections)]


@dataclass(frozen=True)
class QuantizerGroup:
    """Quantizers that round the same values in the same steps, so that raising one alone gains nothing.

    They lie on both sides of a Reshape, a MaxPool or a Concat, or of a Mul or an Add with one number. Behind such an
    Add the two grids are shifted against each other, which moves every value the same way: a probe must see both.
    """

    quantizers: tuple[Quantizer, ...]
    head: Quantizer  # the one to name: the last Concat, in which all their values meet, or else the first
    unshifted: tuple[Quantizer, ...]  # those before the first such Add; raising the others ends the shift

    @property
    def shifted(self) -> tuple[Quantizer, ...]:
        return self.quantizers[len(self.unshifted) :]

    @property
    def raisable(self) -> bool:
        narrow = self.head.qparams.bits < 16 or isinstance(self.head.qparams, HalfParams)
        return narrow and not any(quantizer.frozen for quantizer in self.quantizers)


@dataclass(frozen=True)
class Alignment:
    """How much of the quantized model was found in the float one."""

    activations: int
    activations_found: int
    weights: int
    weights_found: int


@dataclass(frozen=True, eq=False)
class QuantModel:
    dialect: str
    graph: onnx.ModelProto
    quantizers: tuple[Quantizer, ...]  # in graph order
    weights: tuple[Weight, ...]
    swaps: Mapping[str, np.ndarray]
    alignment: Alignment
    source: onnx.ModelProto  # the quantized model itself
    applied: Recipe = field(default_factory=Recipe)  # what led from the user's model to this one
    mended: tuple[Weight, ...] = ()  # the biases that it repaired
    lost: tuple[QuantParams, ...] = ()  # of the weights that were not found in the float model, and so stay rounded
    halves: Halves | None = None  # what is float16 in the user's file, and float32 in `graph` and `source`
    calibrated: ClassVar[bool] = True  # whether its activations have fixed ranges

    @property
    def is_qdq(self) -> bool:
        """Whether it is in standard ops, so that a plan can be written as a mixed model."""
        return self.dialect == "qdq"

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.graph.graph)

    @cached_property
    def by_id(self) -> dict[str, Quantizer]:
        return {quantizer.tensor_id: quantizer for quantizer in self.quantizers}

    @cached_property
    def groups(self) -> tuple[QuantizerGroup, ...]:
        def in_step(feeder: Quantizer, quantizer: Quantizer, gain: float) -> bool:
            one, other = feeder.qparams, quantizer.qparams
            alike = (one.bits, len(one.scales)) == (other.bits, len(other.scales))
            return alike and np.allclose(np.multiply(one.scales, gain), other.scales, rtol=SAME_STEP, atol=0)

        groups = []
        for group in self._linked(in_step, self._gain):
            joins = [q for q in group if (node := self.producer(q)) and node.op_type == "Concat"]
            adds = [
                at for at, q in enumerate(group) if at and (node := self.producer(q)) and node.op_type in ("Add", "Sub")
            ]
            groups.append(
                QuantizerGroup(group, joins[-1] if joins else group[0], group[: min(adds, default=len(group))])
            )
        return tuple(groups)

    @cached_property
    def linked_quantizers(self) -> list[tuple[Quantizer, ...]]:
        """The quantizers that moving ops join, whatever their grids."""
        return self._linked(
            lambda *_: True, lambda node: (data_inputs(node), 1.0) if node.op_type in MOVING_OPS else ((), 0)
        )

    @cached_property
    def promoted(self) -> dict[str, QuantParams]:
        """The 16-bit grid of each tensor id.

        Rounding the 8-bit zero point moved the range by up to half a step. What that cut off is often common, like
        the dip of a HardSwish, so the range grows by half a step at each end that stands for no Relu or Clip.
        An index gets a power of two as its step, which holds every whole number exactly.
        """
        return {q.tensor_id: self._in_16_bits(q, group) for group in self.groups for q in group.quantizers}

    def _in_16_bits(self, quantizer: Quantizer, group: QuantizerGroup) -> QuantParams:
        qparams = quantizer.qparams
        if quantizer.frozen:
            return qparams
        wide, alike = qparams.promoted(), [other for other in group.quantizers if other.qparams == qparams]
        if qparams.bits >= 16 or len(qparams.scales) != 1 or not 0 < qparams.step < math.inf:
            return wide
        if wide.step < 1 and all(map(self._holds_integers, alike)):
            return replace(wide, scales=(2.0 ** math.ceil(math.log2(wide.step)),))
        if qparams.symmetric:
            return wide
        floors, ceilings = zip(*(other.clamp for other in alike), strict=True)
        low, high = qparams.bounds[0] - qparams.step / 2, qparams.bounds[1] + qparams.step / 2
        return wide.spanning(max(low, *floors), min(high, *ceilings))

    def _holds_integers(self, quantizer: Quantizer) -> bool:
        node = self.topology.producers.get(self.topology.origin(quantizer.tensor_id, MOVING_OPS - {"Concat", "Resize"}))
        source = self.topology.values.get(node.input[0]) if node and node.op_type == "Cast" else None
        return source is not None and source.type.tensor_type.elem_type in INDEX_TYPES

    def producer(self, quantizer: Quantizer) -> onnx.NodeProto | None:
        return self.topology.producers.get(self.topology.origin(quantizer.tensor_id))

    def _gain(self, node: onnx.NodeProto) -> tuple[Sequence[str], float]:
        """The inputs whose evenly spaced values are evenly spaced in the node's output too, and by what factor."""
        if node.op_type in MOVING_OPS or node.op_type in ("Relu", "Clip"):
            return data_inputs(node), 1.0
        for index, name in enumerate(node.input) if node.op_type in ("Add", "Sub", "Mul", "Div") else ():
            origin = self.topology.origin(name)
            if origin in self.topology.constants and self.topology.elements(origin) == 1:
                value = abs(self.topology.array(origin).item()) or math.inf
                factors = {"Mul": value, "Div": 1 / value if index else math.inf}
                return [node.input[1 - index]], factors.get(node.op_type, 1.0)
        return (), 0.0

    def _linked(
        self,
        together: Callable[[Quantizer, Quantizer, float], bool],
        passes: Callable[[onnx.NodeProto], tuple[Sequence[str], float]],
    ) -> list[tuple[Quantizer, ...]]:
        """Each quantizer grouped with the nearest ones upstream, through what `passes`, that go `together` with it."""
        groups = {quantizer.tensor_id: [quantizer.tensor_id] for quantizer in self.quantizers}
        firsts = {
            (q.tensor, q.qparams): q.tensor_id for q in reversed(self.quantizers)
        }  # some tools give each reader a pair
        for quantizer in self.quantizers:
            upstream = self.topology.producers[quantizer.tensor_id].input[0]
            pending = [(upstream, 1.0), (firsts[quantizer.tensor, quantizer.qparams], 1.0)]
            for name, gain in pending:
                if name in self.by_id:
                    group, other = groups[name], groups[quantizer.tensor_id]
                    if group is not other and together(self.by_id[name], quantizer, gain):
                        group += other
                        groups.update(dict.fromkeys(other, group))
                elif name in self.topology.producers:
                    inputs, factor = passes(self.topology.producers[name])
                    pending += [step for source in inputs if (step := (source, gain * factor)) not in pending]
        members: dict[int, list[Quantizer]] = {}
        for quantizer in self.quantizers:
            members.setdefault(id(groups[quantizer.tensor_id]), []).append(quantizer)
        return [tuple(group) for group in members.values()]

    def qparams(self, quantizer: Quantizer, recipe: Recipe) -> QuantParams | None:
        """None if the recipe leaves the tensor in float."""
        bits, span = recipe.bits.get(quantizer.tensor_id), recipe.spans.get(quantizer.tensor_id)
        if quantizer.frozen:
            return quantizer.qparams
        if bits == FLOAT:
            return None
        qparams = self.promoted[quantizer.tensor_id] if bits else quantizer.qparams
        return qparams.filled().holding(*span) if span else qparams

    def edits(self, recipe: Recipe | None = None) -> tuple[Edit, ...]:
        """The whole quantized model, with a recipe applied. Weights in 16 bits count as exact, and so does a bias."""
        recipe = recipe or Recipe()
        qparams_by_id = ((quantizer, self.qparams(quantizer, recipe)) for quantizer in self.quantizers)
        exact = recipe.bits.keys() | recipe.spans.keys()
        rounded = (weight for weight in self.weights if weight.tensor_id not in exact)
        return (
            *(e for q, qparams in qparams_by_id if qparams for e in q.edits(qparams)),
            *(e for w in rounded for e in w.edits()),
        )


def weight_user(topology: Topology, name: str) -> onnx.NodeProto | None:
    """The node that takes this constant as its weights, if one does."""
    users = topology.users(name, through=("Identity", "Transpose", "Reshape"))
    return next((node for node, _ in users if node.op_type in WEIGHTED_OPS), None)
