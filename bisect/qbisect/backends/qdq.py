"""What all backends do with a QDQ model: write it as mixed.onnx, and run that file on ONNX Runtime."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx

from qbisect import schema
from qbisect.backends.fusions import FaultFinder
from qbisect.backends.protocols import Artefact, Backend, Delivery, Faults, Toolchain
from qbisect.backends.simulation import Simulation
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.timing import FASTER, time_beside
from qbisect.job.output_folder import FITTED, MIXED
from qbisect.model.fitted import fitted_float
from qbisect.model.mixed import mixed_model
from qbisect.model.pair import Pair, output_names
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.wording import tr
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.probes import Probe, Whole


class QdqBackend(Backend):
    """A model in a vendor's dialect has no such file, and is only simulated."""

    outputs: tuple[str, ...] = (MIXED, FITTED)

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Toolchain:
        return OnnxRuntime(evaluator, pair, self) if pair.quant.is_qdq else Simulation(evaluator)

    def takes_new_weights(self, quant: QuantModel) -> bool:
        return quant.dialect == "qdq"

    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        return {MIXED: mixed_model(quant, recipe).SerializeToString()} if quant.is_qdq else {}


@dataclass(frozen=True, eq=False, kw_only=True)
class Mixed(Artefact):
    quant: QuantModel
    recipe: Recipe


class OnnxRuntime(Toolchain):
    """It proves a plan only for a user who runs ONNX Runtime. For any other, it runs the graph as written."""

    basis, budget = "onnxruntime", 64

    def __init__(self, evaluator: Evaluator, pair: Pair, backend: Backend) -> None:
        self._evaluator, self._pair, self._backend = evaluator, pair, backend
        self.proves = not backend.as_written

    @cached_property
    def reference(self) -> Probe:
        return self._evaluator.whole(self._pair.float_model, output_names(self._pair.float_model))

    def what_ran(self) -> str:
        if self.proves:
            return tr("It ran in ONNX Runtime on this CPU.")
        return tr("That is the graph as written: your compiler has not built it, and may change it.")

    def given(self) -> Artefact:
        if self._backend.as_written:
            return self.build(self._pair.quant, Recipe())
        return Mixed(self._probe(lambda: self._pair.given, False), quant=self._pair.quant, recipe=Recipe())

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        probe = self._probe(lambda: mixed_model(quant, recipe), self._backend.as_written)
        return Mixed(probe, quant=quant, recipe=recipe)

    def faults(self, artefact: Artefact) -> Faults:
        assert isinstance(artefact, Mixed)
        if self._backend.as_written:
            return Faults()
        quant, recipe, evaluator = artefact.quant, artefact.recipe, self._evaluator.on(artefact.quant)
        return FaultFinder(
            evaluator,
            recipe,
            self.reference,
            # The integer ops of a dynamic model saturate even as written.
            self._probe(lambda: mixed_model(quant, recipe), True) if quant.calibrated else evaluator.simulated(recipe),
            lambda guards: self._probe(lambda: mixed_model(quant, Recipe.union([recipe, guards])), False),
        ).faults()

    def delivery(self, artefact: Artefact, given: Artefact) -> Delivery:
        """Where nothing is changed, the model to ship is the very one that was measured."""
        assert isinstance(artefact, Mixed)
        delivery = with_fitted_float(Delivery(ship=(MIXED,)), self._pair, artefact.quant, self._backend.file)
        if self._backend.as_written:
            return delivery
        if artefact.probe == given.probe:
            delivery = replace(delivery, files={MIXED: self._pair.given.SerializeToString()})
        return self._timed(delivery, *(each.probe for each in dict.fromkeys([given, artefact]) if each.probe))

    def _timed(self, delivery: Delivery, *probes: Probe) -> Delivery:
        """No decision rests on these times, so a few rounds are enough."""
        timing, notes = time_beside(self._evaluator, self.reference, probes), delivery.notes
        if timing.ratios[-1] > 1 / FASTER:
            notes += (
                tr(
                    "On this CPU, mixed.onnx takes {ratio} times the float model's time. "
                    "If you will run it on a CPU, run again with --target cpu.",
                    ratio=f"{timing.ratios[-1]:.2f}",
                ),
            )
        return replace(delivery, speed=speeds(*(timing.float_us * ratio for ratio in (1, *timing.ratios))), notes=notes)

    def _probe(self, make: Callable[[], onnx.ModelProto], as_written: bool) -> Probe:
        """The model is made again when a worker needs it, so that many of them do not fill the memory."""
        model, outputs = self._pair.measurable(make())
        fresh = [model]
        blob = self._evaluator.catalog.add_lazily(
            lambda: (fresh.pop() if fresh else self._pair.measurable(make())[0]).SerializeToString()
        )
        return Whole(blob, tuple(outputs), as_written=as_written)


def with_fitted_float(delivery: Delivery, pair: Pair, quant: QuantModel, config: str) -> Delivery:
    """With the user's float model in a plan's new weights, for those who quantize it again."""
    if not quant.applied.is_remade:
        return delivery
    if fitted := fitted_float(pair, quant):
        note = tr(
            "The plan changes weights or ranges. So {file} is for {model}, and not for your own float model.",
            file=config,
            model=FITTED,
        )
        return replace(
            delivery, files=delivery.files | {FITTED: fitted.SerializeToString()}, notes=(*delivery.notes, note)
        )
    note = tr(
        "The plan changes weights or ranges that only mixed.onnx holds. Ship that file: quantizing again with "
        "{file} does not give it.",
        file=config,
    )
    return replace(delivery, notes=(*delivery.notes, note), config_is_whole=False)


def speeds(*latencies_us: float) -> tuple[schema.Speed, ...]:
    """Of the float model, the given one and, if there is one, the plan."""
    pairs = zip(("float", "int8", "plan"), latencies_us, strict=False)
    return tuple(schema.Speed.model_validate({"model": model, "latency_us": latency_us}) for model, latency_us in pairs)
