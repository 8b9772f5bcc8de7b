"""16 bits for an activation, over the range that it has."""

from typing import TYPE_CHECKING

from qbisect.diagnose.findings import Findings
from qbisect.model.recipe import WIDE, Format, Recipe
from qbisect.remedies.protocol import Move, Remedy
from qbisect.wording import tr

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend


class Int16(Remedy):
    name, cures = "int16", ("rounding", "shared_scale")

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        moves = []
        for group in backend.int16_options(findings.evaluator.quant):
            tensor_ids = (*(quantizer.tensor_id for quantizer in group.quantizers), *group.weights)
            moves.append(
                Move(
                    Recipe.of(Format(tensor_id, backend.wide, WIDE) for tensor_id in tensor_ids),
                    group.cost,
                    shared=group.shared,
                )
            )
        return moves

    def done(self, name: str) -> str:
        return tr("The plan sets it to int16.")
