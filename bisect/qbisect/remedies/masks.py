"""Ranges that cut an attention mask's huge constant down to what the Softmax needs."""

from typing import TYPE_CHECKING

from qbisect.diagnose.findings import Findings
from qbisect.diagnose.masks import masked_spans
from qbisect.model.recipe import Format, Recipe
from qbisect.remedies.protocol import Remedy
from qbisect.wording import tr
from qbisect_workers.graph.edits import Quantize
from qbisect_workers.tasks.probes import Simulated

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend


class Masks(Remedy):
    name, cures = "mask", ("mask",)

    def repair(self, findings: Findings, backend: "Backend") -> Recipe:
        evaluator = findings.evaluator
        spans = masked_spans(evaluator) if backend.sets_ranges else {}
        if not spans:
            return Recipe()
        qparams_by_id = {tensor_id: evaluator.quant.by_id[tensor_id].qparams for tensor_id in spans}
        before, after = evaluator.errors(
            [
                Simulated(tuple(Quantize(tensor_id, qparams) for tensor_id, qparams in qparams_by_id.items())),
                Simulated(
                    tuple(
                        Quantize(tensor_id, qparams.holding(*spans[tensor_id]))
                        for tensor_id, qparams in qparams_by_id.items()
                    )
                ),
            ]
        )
        return Recipe.of(Format(tensor_id, self.name, span=span) for tensor_id, span in spans.items() if after < before)

    def done(self, name: str) -> str:
        return tr("The plan gives it a range that cuts the mask's constant to a small one, which masks just as well.")
