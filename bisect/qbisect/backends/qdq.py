"""What all targets do with a QDQ model: write it as mixed.onnx, and prove that file on ONNX Runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from qbisect.backends.fusions import FaultFinder
from qbisect.backends.protocols import Artefact, Backend, Faults, Toolchain
from qbisect.backends.simulation import Simulation
from qbisect.evaluate.evaluator import Evaluator
from qbisect.job.output_folder import MIXED
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import Pair, output_names
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect_workers.tasks.probes import Probe, Whole


class QdqBackend(Backend):
    """A quantized model in a vendor's dialect has no such file, and is only simulated."""

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain:
        return OnnxRuntime(evaluator, pair, self) if pair.quant.is_qdq else Simulation(evaluator, self)

    def takes_new_weights(self, quant: QuantModel) -> bool:
        return quant.dialect == "qdq"

    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        return {MIXED: mixed_model(quant, recipe).SerializeToString()} if quant.is_qdq else {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(Artefact):
    quant: QuantModel
    recipe: Recipe


class OnnxRuntime(Toolchain):
    basis, budget = "onnxruntime", 64

    def __init__(self, evaluator: Evaluator, pair: Pair, backend: Backend) -> None:
        self._evaluator, self._pair, self._backend = evaluator, pair, backend

    @cached_property
    def reference(self) -> Probe:
        return self._evaluator.whole(self._pair.float_model, output_names(self._pair.float_model))

    def given(self) -> Artefact:
        if self._backend.as_written:
            return self._built(self._pair.quant, Recipe())
        return Mixed(self._probe(lambda: self._pair.given, False), quant=self._pair.quant, recipe=Recipe())

    def build(self, quant: QuantModel, recipes: Sequence[Recipe | None]) -> list[Artefact]:
        return [self._built(quant, self._backend.all_int16(quant) if recipe is None else recipe) for recipe in recipes]

    def faults(self, artefact: Artefact) -> Faults:
        assert isinstance(artefact, Mixed)
        if self._backend.as_written:
            return Faults()
        quant, recipe = artefact.quant, artefact.recipe
        return FaultFinder(
            replace(self._evaluator, quant=quant),
            recipe,
            self.reference,
            # The integer ops of a dynamic model saturate even as written.
            self._probe(lambda: mixed_model(quant, recipe), True)
            if quant.calibrated
            else self._evaluator.simulated(recipe),
            lambda guards: self._probe(lambda: mixed_model(quant, Recipe.union([recipe, guards])), False),
        ).faults()

    def _built(self, quant: QuantModel, recipe: Recipe) -> Mixed:
        return Mixed(
            self._probe(lambda: mixed_model(quant, recipe), self._backend.as_written), quant=quant, recipe=recipe
        )

    def _probe(self, make: Callable[[], onnx.ModelProto], as_written: bool) -> Probe:
        """The model is made again when a worker needs it, so that many of them do not fill the memory."""
        model, outputs = self._pair.measurable(make())
        fresh = [model]
        blob = self._evaluator.catalog.add_lazily(
            lambda: (fresh.pop() if fresh else self._pair.measurable(make())[0]).SerializeToString()
        )
        return Whole(blob, tuple(outputs), as_written=as_written)
