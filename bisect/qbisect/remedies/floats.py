"""No quantizer at all, for a tensor that 16 bits cannot hold: a power spectrum before its Log, or a variance."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from qbisect.diagnose.causes import clipping_errors
from qbisect.diagnose.findings import Findings
from qbisect.diagnose.sources import bisect_floors
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.by_node import NodeQuantModel
from qbisect.model.quant_model import QuantizerGroup, QuantModel
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect.remedies.int16 import Int16
from qbisect.remedies.protocol import Move, Remedy
from qbisect.remedies.units import unit_moves
from qbisect.wording import tr
from qbisect_workers.graph.subgraphs import all_nodes

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend

HARMLESS_LOSS = 1e-5  # 50 dB under the signal
OF_THE_REST = 0.02  # of the error that the weights and the clipping leave in any case
RUINOUS_LOSS = 0.03  # 15 dB under the signal
MOST = 64


@dataclass(frozen=True)
class Floats(Remedy):
    name, cures = "float", ("dynamic_range",)
    anywhere: bool = False  # where 16 bits would do too

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        """Asked for with nothing cheaper beside it, it also does the work of more bits."""
        return Floats(anywhere=Int16.name not in names) if self.name in names else None

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        evaluator, quant = findings.evaluator, findings.evaluator.quant
        if isinstance(quant, NodeQuantModel):
            return unit_moves(evaluator, quant, self.name)
        costs = backend.float_costs(quant)
        gains = dict.fromkeys(quant.groups if self.anywhere else (), 0.0) | (_too_coarse(evaluator) if costs else {})
        return [
            Move(in_float(quant, group), sum(costs[q.tensor_id] for q in group.quantizers), gain)
            for group, gain in gains.items()
            if all(q.tensor_id in costs for q in group.quantizers)
        ]

    def done(self, name: str) -> str:
        return tr("The plan leaves it in float.")


def in_float(quant: QuantModel, group: QuantizerGroup) -> Recipe:
    """A node with a float output has no integer kernel, so its weights may as well be float too."""
    inputs = {name for quantizer in group.quantizers for name in _computing(quant, quantizer.tensor_id)}
    tensor_ids = [
        *(q.tensor_id for q in group.quantizers),
        *(w.tensor_id for w in quant.weights if w.tensor_id in inputs and not w.feeder),
    ]
    return Recipe.of(Format(tensor_id, Floats.name, FLOAT) for tensor_id in tensor_ids)


def keeping_nodes(quant: QuantModel, nodes: Collection[str], possible: Collection[str]) -> Recipe | None:
    """No quantizer on the inputs, the weights or the outputs of these nodes. None if one of them is not `possible`."""
    named = [node for node in all_nodes(quant.graph.graph) if node.name in nodes]
    read, made = {name for node in named for name in node.input}, {name for node in named for name in node.output}
    folded = ("Identity", "Relu", "Clip")
    own = [
        q.tensor_id
        for q in quant.quantizers
        if q.tensor_id in read or quant.topology.origin(q.tensor_id, folded) in made
    ]
    weights = (weight.tensor_id for weight in quant.weights if weight.node in nodes and not weight.feeder)
    return (
        Recipe.of(Format(name, Floats.name, FLOAT) for name in (*own, *weights)) if set(own) <= set(possible) else None
    )


def _computing(quant: QuantModel, tensor_id: str) -> list[str]:
    """The inputs of the node that computes a tensor id's values."""
    node = quant.topology.producers.get(quant.topology.origin(tensor_id, ("Identity", "Relu", "Clip")))
    return [name for name in node.input if len(quant.topology.users(name)) == 1] if node else []


def _too_coarse(evaluator: Evaluator) -> dict[QuantizerGroup, float]:
    """The groups whose 16-bit steps do harm, each with its error.

    Float often means the CPU, so it must be needed: those steps are most of what int16 leaves, or ruinous alone.
    """
    quant, floors = evaluator.quant, bisect_floors(evaluator)
    harmless, ruinous = np.divide([HARMLESS_LOSS, RUINOUS_LOSS], evaluator.metric.loss(evaluator.int8).mean() or 1)
    if floors.root.error < harmless:
        return {}
    unquantized = Recipe.of(Format(quantizer.tensor_id, "float", FLOAT) for quantizer in quant.quantizers)
    (of_weights,) = evaluator.errors([evaluator.simulated(unquantized)])
    (of_clipping,) = clipping_errors(evaluator, [[q for group in quant.groups for q in group.quantizers]])
    least = max(harmless, OF_THE_REST * min(of_weights + of_clipping, 1))
    floors.expose(least, MOST)
    loud = {quant.groups[index]: error for index, error in floors.singles.items() if error >= least}
    clipped = clipping_errors(evaluator, [group.quantizers for group in loud])
    coarse = {group: error for (group, error), cut in zip(loud.items(), clipped, strict=True) if cut < error / 2}
    return coarse if sum(coarse.values()) >= min(of_weights + of_clipping, ruinous) else {}
