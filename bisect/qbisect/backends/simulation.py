"""The toolchain for a job that has no other: nothing is built, and so nothing is proven."""

from collections.abc import Sequence

from qbisect.backends.protocols import Artefact, Toolchain
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import copy_of
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.wording import tr
from qbisect_workers.graph.edits import apply_edits
from qbisect_workers.tasks.probes import Probe, Simulated


class Simulation(Toolchain):
    basis, budget, proves = "simulated", 64, False

    def __init__(self, evaluator: Evaluator, notes: Sequence[str] = ()) -> None:
        self._evaluator, self.notes = evaluator, notes

    def what_ran(self) -> str:
        return tr("That is only simulated: nothing was compiled, and the compiled model can be far worse.")

    def given(self) -> Artefact:
        return Artefact(self._evaluator.simulated(Recipe()))

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        return Artefact(as_simulated(self._evaluator, quant, recipe))


def as_simulated(evaluator: Evaluator, quant: QuantModel, recipe: Recipe) -> Probe:
    """A probe for this evaluator. A model with other weights is no edit of the evaluator's own, and runs as a whole."""
    if quant is evaluator.quant:
        return Simulated(quant.edits(recipe))
    model = copy_of(quant.graph)
    apply_edits(model, quant.edits(recipe), quant.swaps)
    return evaluator.whole(model)
