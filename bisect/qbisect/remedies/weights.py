"""16 bits for a weight tensor, from its float values."""

from typing import TYPE_CHECKING

from qbisect.diagnose.causes import LEAST_SHARE
from qbisect.diagnose.findings import Findings
from qbisect.diagnose.sources import bisect_weights
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect.remedies.protocol import NOTICEABLE, Move, Remedy
from qbisect.wording import tr

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend

FEW = 4  # or a quarter of them: a model with most of its weights raised is no int8 model


class Weights(Remedy):
    name, cures = "weights", ("weights",)
    changes_weights = is_last_resort = True

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        quant = findings.evaluator.quant
        costs = [None if weight.feeder else backend.weight_cost(quant, weight) for weight in quant.weights]
        if not any(costs):
            return []
        bisection, most, moves = bisect_weights(findings.evaluator), max(FEW, len(quant.weights) // 4), []
        least = min(NOTICEABLE, LEAST_SHARE * bisection.root.error)  # a gross fault elsewhere makes them all look small
        bisection.expose(least, most)
        for index, error in sorted(bisection.singles.items(), key=lambda single: -single[1])[:most]:
            if error > least and (cost := costs[index]):
                moves.append(Move(Recipe.of([Format(quant.weights[index].tensor_id, self.name, WIDE)]), cost, error))
        return moves

    def done(self, name: str) -> str:
        return tr("The plan gives these weights 16 bits.")
