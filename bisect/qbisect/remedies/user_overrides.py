"""The user's own plan, by the names of nodes or tensors, as moves."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from qbisect.errors import InputError, listing
from qbisect.model.lengths import length_nodes
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect.remedies.floats import in_float
from qbisect.remedies.protocol import Move
from qbisect_workers.graph.subgraphs import all_nodes

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend

FOLDED = ("Identity", "Relu", "Clip")  # a node's quantizer may lie behind these


@dataclass(frozen=True)
class UserOverrides:
    int16: Sequence[str] = ()
    floats: Sequence[str] = ()

    def moves(self, quant: QuantModel, backend: "Backend") -> tuple[Move, ...]:
        """A name stands for its whole group: tensors with one grid gain nothing unless they all change."""
        options, costs, moves = backend.int16_options(quant), backend.float_costs(quant), dict[Recipe, float]()
        for name in self.int16:
            for quantizer in _named(quant, "--int16", name):
                group = next(group for group in quant.groups if quantizer in group.quantizers)
                parts = [each for each in options if not set(each.quantizers).isdisjoint(group.quantizers)]
                if not any(quantizer in part.quantizers for part in parts):
                    reason = backend.refusal(quant, quantizer) or "it has no 8-bit quantizer that can be changed"
                    raise InputError(f"--int16 {name}: {reason}. Leave it out.")
                for part in parts:
                    tensor_ids = (*(member.tensor_id for member in part.quantizers), *part.weights)
                    moves[Recipe.of(Format(tensor_id, backend.wide, WIDE) for tensor_id in tensor_ids)] = part.cost
        for name in self.floats:
            named = _named(quant, "--float", name)
            for group in (group for group in quant.groups if not set(named).isdisjoint(group.quantizers)):
                if not all(quantizer.tensor_id in costs for quantizer in group.quantizers):
                    raise InputError(f"--float {name}: --target {backend.name} cannot leave it in float. Try --int16.")
                moves[in_float(quant, group)] = sum(costs[quantizer.tensor_id] for quantizer in group.quantizers)
        return tuple(Move(recipe, cost) for recipe, cost in moves.items())


def matching(nodes: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """A pattern is a node's whole name, or has * and ? as in a shell."""
    return [node for node in nodes if any(node == pattern or fnmatchcase(node, pattern) for pattern in patterns)]


def kept_in_float(patterns: Sequence[str], quant: QuantModel, backend: "Backend") -> Recipe:
    """The nodes that the user names, and those that set an output's length, where any error ruins a sample."""
    nodes = [node.name for node in all_nodes(quant.graph.graph) if node.name]
    lengths = [node.name for node in length_nodes(quant.graph.graph)]
    for pattern in (pattern for pattern in patterns if not matching(nodes, [pattern])):
        nearest = listing(get_close_matches(pattern, nodes, 3, cutoff=0))
        raise InputError(f"--keep-float {pattern}: no node has such a name. The nearest are {nearest}.")
    recipe = backend.kept_in_float(quant, matching(nodes, patterns)) if patterns else Recipe()
    if recipe is None:
        raise InputError(f"--keep-float: --target {backend.name} cannot leave these nodes in float. Leave it out.")
    return Recipe.union([recipe, backend.kept_in_float(quant, lengths) or Recipe()])


def _named(quant: QuantModel, flag: str, name: str) -> list[Quantizer]:
    """A node stands for the quantizers of its outputs."""
    known: dict[str, list[Quantizer]] = {}
    for quantizer in sorted(quant.quantizers, key=lambda quantizer: quantizer.constant):
        node = (
            None
            if quantizer.constant
            else quant.topology.producers.get(quant.topology.origin(quantizer.tensor_id, FOLDED))
        )
        for label in {quantizer.tensor, quantizer.node, *([node.name] if node and node.name else [])}:
            if not (quantizer.constant and label in known):
                known.setdefault(label, []).append(quantizer)
    if name in known:
        return known[name]
    lowered = {label.lower(): label for label in known}
    nearest = [lowered[label] for label in get_close_matches(name.lower(), lowered, 3, cutoff=0)]
    raise InputError(f"{flag} {name}: no quantized node or tensor has this name. The nearest are {listing(nearest)}.")
