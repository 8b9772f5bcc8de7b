"""A step that holds it, for a bias that overflows int32."""

from typing import TYPE_CHECKING

import numpy as np

from qbisect.diagnose.findings import Findings
from qbisect.model.mixed import exact_values
from qbisect.model.recipe import Format, Recipe
from qbisect.remedies.protocol import Remedy
from qbisect.wording import tr

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend


class Biases(Remedy):
    name, cures = "bias", ("bias_overflow",)

    def repair(self, findings: Findings, backend: "Backend") -> Recipe:
        quant = findings.evaluator.quant
        cut = {w.tensor_id: exact_values(quant, w.tensor_id) for w in quant.weights if w.feeder and backend.sets_ranges}
        return Recipe.of(
            Format(tensor_id, self.name, span=(float(np.min(v)), float(np.max(v)))) for tensor_id, v in cut.items()
        )

    def done(self, name: str) -> str:
        return tr("The plan gives the bias a scale that holds it.")
