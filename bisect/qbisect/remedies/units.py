"""The moves for a dynamically quantized or a float16 model: one for each unit that can go back to float32."""

from qbisect.diagnose.sources import bisect_weights
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.by_node import NodeQuantModel
from qbisect.model.recipe import FLOAT, Format, Recipe
from qbisect.remedies.protocol import Move

LEAST = 0.005  # of the error: weights with less are not told apart


def unit_moves(evaluator: Evaluator, quant: NodeQuantModel, remedy: str) -> list[Move]:
    """Each gains the error of its weights. The planner adds that of its activations."""
    bisection = bisect_weights(evaluator)
    bisection.expose(LEAST, len(quant.weights))
    errors = {
        quant.weights[at].tensor_id: leaf.error / len(leaf.items) for leaf in bisection.leaves for at in leaf.items
    }
    total = sum(unit.cost for unit in quant.units)  # with no int16 to compare with, a cost is a share of all float
    return [
        Move(
            Recipe.of(Format(tensor_id, remedy, FLOAT) for tensor_id in unit.tensor_ids),
            unit.cost / total,
            sum(errors.get(tensor_id, 0) for tensor_id in unit.tensor_ids),
        )
        for unit in quant.units
    ]
