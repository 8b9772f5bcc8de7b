"""The toolchain for a job that has no other: nothing is built, and the result says that it is unverified."""

from collections.abc import Sequence

from qbisect.backends.protocols import Artefact, Backend, Toolchain
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import copy_of
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect_workers.graph.edits import apply_edits
from qbisect_workers.tasks.probes import Probe, Simulated


class Simulation(Toolchain):
    basis, budget = "simulated", 64

    def __init__(self, evaluator: Evaluator, backend: Backend, notes: Sequence[str] = ()) -> None:
        self._evaluator, self._backend, self.notes = evaluator, backend, notes

    def given(self) -> Artefact:
        return Artefact(self._evaluator.simulated(Recipe()))

    def build(self, quant: QuantModel, recipes: Sequence[Recipe | None]) -> list[Artefact]:
        known = (self._backend.all_int16(quant) if recipe is None else recipe for recipe in recipes)
        return [Artefact(as_simulated(self._evaluator, quant, recipe)) for recipe in known]


def as_simulated(evaluator: Evaluator, quant: QuantModel, recipe: Recipe) -> Probe:
    """A probe for this evaluator. A model with other weights is no edit of the evaluator's own, and runs as a whole."""
    if quant is evaluator.quant:
        return Simulated(quant.edits(recipe))
    model = copy_of(quant.graph)
    apply_edits(model, quant.edits(recipe), quant.swaps)
    return evaluator.whole(model)
