"""16 bits for a weight tensor, from its float values."""

from typing import TYPE_CHECKING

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
    changes_weights = True

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        quant, bisection = findings.evaluator.quant, bisect_weights(findings.evaluator)
        most, moves = max(FEW, len(quant.weights) // 4), []
        bisection.expose(NOTICEABLE, most)
        for index, error in sorted(bisection.singles.items(), key=lambda single: -single[1])[:most]:
            weight = quant.weights[index]
            if error >= NOTICEABLE and not weight.feeder and (cost := backend.weight_cost(quant, weight)):
                moves.append(Move(Recipe.of([Format(weight.tensor_id, self.name, WIDE)]), cost, error))
        return moves

    def done(self, name: str) -> str:
        return tr("The plan gives these weights 16 bits.")
