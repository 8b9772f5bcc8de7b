"""A twin: a quantized model, told as its float graph and the edits that quantize it.

Each quantizer of the model is an Identity node in the graph, and the Identity's output is its slot:

    Conv -> Q -> DQ -> Conv       is       Conv -> Relu -> Identity -> slot -> Conv       with Quantize(slot, grid)
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx

from qbisect.graphs import MOVING_OPS, Topology, data_inputs
from qbisect_workers.edits import Edit, Grid, Quantize, Swap

WEIGHTED_OPS = frozenset(["Conv", "ConvTranspose", "Gemm", "MatMul", "Gather", "LSTM", "GRU", "RNN"])


@dataclass(frozen=True)
class Quantizer:
    """The rounding of one activation, or of a constant that is used like one."""

    slot: str
    tensor: str  # this and `node` are names in the user's model
    node: str
    grid: Grid
    constant: bool = False
    biases: tuple[str, ...] = ()  # slots of the biases whose step is a multiple of this one's
    clamp: tuple[float, float] = (-math.inf, math.inf)  # a Relu or Clip that was deleted, and left to the range

    def edits(self, grid: Grid) -> list[Edit]:
        return [Quantize(self.slot, grid), *map(Swap, self.biases if grid.step >= self.grid.step else ())]


@dataclass(frozen=True)
class Weight:
    slot: str
    tensor: str
    node: str
    grid: Grid
    elements: int


@dataclass(frozen=True)
class Site:
    """Quantizers that round the same values to the same grid, so that raising one alone gains nothing."""

    quantizers: tuple[Quantizer, ...]
    head: Quantizer  # the one to name

    @property
    def raisable(self) -> bool:
        return self.head.grid.bits < 16


@dataclass(frozen=True)
class Plan:
    """What to change: new grids by slot, and the slots of the weights to raise."""

    grids: Mapping[str, Grid] = field(default_factory=dict)
    weights: frozenset[str] = frozenset()

    @staticmethod
    def union(plans: Iterable["Plan"]) -> "Plan":
        plans = list(plans)
        grids = {slot: grid for plan in plans for slot, grid in plan.grids.items()}
        return Plan(grids, frozenset(slot for plan in plans for slot in plan.weights))


@dataclass(frozen=True)
class Alignment:
    """How much of the quantized model was found in the float one."""

    activations: int
    activations_found: int
    weights: int
    weights_found: int


@dataclass(frozen=True, eq=False)
class Twin:
    dialect: str
    graph: onnx.ModelProto
    quantizers: tuple[Quantizer, ...]  # in graph order
    weights: tuple[Weight, ...]
    swaps: Mapping[str, np.ndarray]
    alignment: Alignment
    source: onnx.ModelProto  # the quantized model itself

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.graph.graph)

    @cached_property
    def by_slot(self) -> dict[str, Quantizer]:
        return {quantizer.slot: quantizer for quantizer in self.quantizers}

    @cached_property
    def sites(self) -> tuple[Site, ...]:
        sites = []
        for group in self.linked(lambda one, other: one.grid == other.grid):
            joins = [q for q in group if (node := self.producer(q)) and node.op_type == "Concat"]
            sites.append(Site(group, (joins or group)[0]))
        return tuple(sites)

    def producer(self, quantizer: Quantizer) -> onnx.NodeProto | None:
        return self.topology.producers.get(self.topology.origin(quantizer.slot))

    def feeders(self, quantizer: Quantizer) -> list[Quantizer]:
        """The nearest quantizers whose values reach this one unchanged."""
        found, pending, seen = [], list(self.topology.producers[quantizer.slot].input), set()
        while pending:
            name = pending.pop()
            node = self.topology.producers.get(name)
            if name in self.by_slot:
                found.append(self.by_slot[name])
            elif node and node.op_type in MOVING_OPS and name not in seen:
                seen.add(name)
                pending += data_inputs(node)
        return found

    def linked(self, together: Callable[[Quantizer, Quantizer], bool]) -> list[tuple[Quantizer, ...]]:
        """The quantizers in groups, each joined to those of its feeders that belong `together` with it."""
        groups = {quantizer.slot: [quantizer.slot] for quantizer in self.quantizers}
        for quantizer in self.quantizers:
            for feeder in self.feeders(quantizer):
                group, other = groups[feeder.slot], groups[quantizer.slot]
                if group is not other and together(feeder, quantizer):
                    group += other
                    groups.update(dict.fromkeys(other, group))
        members: dict[int, list[Quantizer]] = {}
        for quantizer in self.quantizers:
            members.setdefault(id(groups[quantizer.slot]), []).append(quantizer)
        return [tuple(group) for group in members.values()]

    def edits(self, plan: Plan | None = None) -> tuple[Edit, ...]:
        """The whole quantized model, with a plan applied. Weights in 16 bits count as exact."""
        plan = plan or Plan()
        activations = (edit for q in self.quantizers for edit in q.edits(plan.grids.get(q.slot, q.grid)))
        return (*activations, *(Swap(weight.slot) for weight in self.weights if weight.slot not in plan.weights))


def weight_user(topology: Topology, name: str) -> onnx.NodeProto | None:
    """The node that takes this constant as its weights, if one does."""
    users = topology.users(name, through=("Identity", "Transpose", "Reshape"))
    return next((node for node, _ in users if node.op_type in WEIGHTED_OPS), None)
