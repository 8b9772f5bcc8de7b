"""What all targets do with a QDQ twin: write it as mixed.onnx, and prove that file on ONNX Runtime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from qbisect.job.output_folder import MIXED
from qbisect.measure.meter import Meter
from qbisect.targets.fusions import FaultFinder
from qbisect.targets.protocols import Artefact, Faults, Target, Toolchain
from qbisect.targets.simulation import Simulation
from qbisect.twin.mixed import mixed_model
from qbisect.twin.pair import Pair, output_names
from qbisect.twin.recipe import Recipe
from qbisect.twin.twin import Twin
from qbisect_workers.tasks.probes import Probe, Whole


class QdqTarget(Target):
    """A twin in a vendor's dialect has no such file, and is only simulated."""

    def toolchain(self, meter: Meter, pair: Pair) -> Toolchain:
        return OnnxRuntime(meter, pair, self) if pair.twin.is_qdq else Simulation(meter, self)

    def takes_new_weights(self, twin: Twin) -> bool:
        return twin.dialect == "qdq"

    def models(self, twin: Twin, recipe: Recipe) -> dict[str, bytes]:
        return {MIXED: mixed_model(twin, recipe).SerializeToString()} if twin.is_qdq else {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(Artefact):
    twin: Twin
    recipe: Recipe


class OnnxRuntime(Toolchain):
    basis, budget = "onnxruntime", 64

    def __init__(self, meter: Meter, pair: Pair, target: Target) -> None:
        self._meter, self._pair, self._target = meter, pair, target

    @cached_property
    def reference(self) -> Probe:
        return self._meter.whole(self._pair.float_model, output_names(self._pair.float_model))

    def given(self) -> Artefact:
        if self._target.as_written:
            return self._built(self._pair.twin, Recipe())
        return Mixed(self._probe(lambda: self._pair.given, False), twin=self._pair.twin, recipe=Recipe())

    def build(self, twin: Twin, recipes: Sequence[Recipe | None]) -> list[Artefact]:
        return [self._built(twin, self._target.all_int16(twin) if recipe is None else recipe) for recipe in recipes]

    def faults(self, artefact: Artefact) -> Faults:
        assert isinstance(artefact, Mixed)
        if self._target.as_written:
            return Faults()
        twin, recipe = artefact.twin, artefact.recipe
        return FaultFinder(
            replace(self._meter, twin=twin),
            recipe,
            self.reference,
            # The integer ops of a dynamic model saturate even as written.
            self._probe(lambda: mixed_model(twin, recipe), True) if twin.calibrated else self._meter.simulated(recipe),
            lambda guards: self._probe(lambda: mixed_model(twin, Recipe.union([recipe, guards])), False),
        ).faults()

    def _built(self, twin: Twin, recipe: Recipe) -> Mixed:
        return Mixed(self._probe(lambda: mixed_model(twin, recipe), self._target.as_written), twin=twin, recipe=recipe)

    def _probe(self, make: Callable[[], onnx.ModelProto], as_written: bool) -> Probe:
        """The model is made again when a worker needs it, so that many of them do not fill the memory."""
        model, outputs = self._pair.measurable(make())
        fresh = [model]
        blob = self._meter.catalog.add_lazily(
            lambda: (fresh.pop() if fresh else self._pair.measurable(make())[0]).SerializeToString()
        )
        return Whole(blob, tuple(outputs), as_written=as_written)
