"""A default ONNX Runtime session with a clock. Times are taken as shares of the float model's."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from threading import RLock

from qbisect.backends.cpu.builder import Builder
from qbisect.backends.cpu.choices import Choice, Choices
from qbisect.backends.cpu.description import described
from qbisect.backends.cpu.source import Source
from qbisect.backends.cpu.stopwatch import Stopwatch
from qbisect.backends.protocols import Artefact, Backend, Delivery, Speed, Toolchain
from qbisect.backends.qdq import OnnxRuntime, speeds
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.timing import FASTER, NOISE, Timing, time_beside
from qbisect.job.latency import LatencyLimit
from qbisect.job.options import Job
from qbisect.job.output_folder import MIXED
from qbisect.model.lengths import length_nodes
from qbisect.model.onnx_files import load_as_given
from qbisect.model.pair import Pair
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.wording import figure, tr
from qbisect_workers.runtimes.cache import cached_property
from qbisect_workers.tasks.probes import Probe

LAYERS = "layers"  # the name of its one kind of step


@dataclass(frozen=True, eq=False, kw_only=True)
class Remade(Artefact):
    choices: Choices


class Timed(OnnxRuntime):
    simulates = False
    _is_quick = False

    def __init__(self, evaluator: Evaluator, pair: Pair, backend: Backend, job: Job, fitted: bool) -> None:
        super().__init__(evaluator, pair, backend)
        self._job, self._fitted, self._lock = job, fitted, RLock()

    @property
    def quick(self) -> Toolchain:
        _ = self._watch  # made first, so that the copy shares it
        quick = copy(self)
        quick._is_quick = True
        return quick

    def time(self, probe: Probe, lines: Sequence[float]) -> Timing:
        return time_beside(self._evaluator, self.reference, [probe], lines)

    def given(self) -> Artefact:
        (ratio,) = self._of_given.ratios
        slow = tr("it takes {ratio} times the float model's time", ratio=f"{ratio:.2f}")
        float_us = self._of_given.float_us
        speed = Speed(ratio * float_us, margin_us=NOISE * float_us if self._asked <= FASTER else 0)
        return replace(self._given, speed=speed, price=ratio, objection=slow if ratio > FASTER else None)

    def build(self, quant: QuantModel, recipe: Recipe) -> Artefact:
        if recipe.asked:
            return Artefact.failed(tr("a plan for a CPU has none of your model's quantizers. Run with --target ort"))
        with self._lock:  # the plans share their fits, and the first one's time
            if not (plans := self._builder.plans):
                return self._float(tr("This model has no layer that a plan could make faster in int8."))
            return self._remade(min(int(max(quant.applied.choices(LAYERS), default=0)), len(plans) - 1))

    def unit_us(self, given: Artefact) -> float:
        return self._of_given.float_us

    def limit_us(self, asked: LatencyLimit | None, given: Artefact) -> float:
        return self._allowed * self._of_given.float_us

    def fallback(self, best: Artefact, is_useful: bool) -> Artefact | None:
        """Float meets every goal, so only a limit that float misses speaks for a model that falls short."""
        if self._asked < 1 and is_useful and best.price <= FASTER:
            return None
        if not self._builder.plans:
            return self.build(self._pair.quant, Recipe())
        metric = self._evaluator.metric
        for index in range(len(self._builder.plans) if self._asked < 1 else 0):  # the fastest that is of any use
            if (plan := self._remade(index)).price > FASTER or not plan.probe:
                break
            if metric.score(self._evaluator.rows([plan.probe], reference=self.reference)[0]) >= metric.broken:
                return plan
        reason = tr("No plan in int8 is both accurate enough and faster than float on this CPU.")
        if isinstance(best, Remade) and best.probe:
            (rows,) = self._evaluator.rows([best.probe], reference=self.reference)
            figures = {"score": figure(metric.score(rows), metric.unit), "ratio": f"{best.price:.2f}"}
            reason += " " + tr("The best scores {score}, in {ratio} times the float model's time.", **figures)
        return self._float(reason)

    def delivery(self, artefact: Artefact, given: Artefact) -> Delivery:
        float_us = self._of_given.float_us
        times = speeds(float_us, *(each.price * float_us for each in dict.fromkeys([given, artefact])))
        if not isinstance(artefact, Remade):
            return Delivery({MIXED: self._pair.given.SerializeToString()}, (MIXED,), speed=times)
        builder, fits = self._builder, self._builder.fits(artefact.choices)
        model = builder.source.shipped(fits) if fits else load_as_given(self._pair.float_path).SerializeToString()
        description = described(builder, artefact.choices, fits)
        return Delivery({MIXED: model}, (MIXED,), speed=times, description=description)

    def _remade(self, index: int) -> Remade:
        ratio, float_us, choices = self._watch.ratio(index), self._of_given.float_us, self._builder.plans[index]
        # The user's own limit must hold when they measure again.
        margin = max(self._allowed - self._watch.line(index), NOISE if self._asked <= FASTER else 0)
        speed = Speed(ratio * float_us, margin_us=margin * float_us)
        return Remade(self._builder.probe(choices, self._is_quick), speed, ratio, choices=choices)

    def _float(self, reason: str) -> Artefact:
        choices = tuple(Choice(layer, None) for layer in self._builder.layers)
        speed = Speed(self._of_given.float_us)
        return Remade(self.reference, speed, 1.0, objection=reason, is_fallback=True, choices=choices)

    @cached_property
    def _asked(self) -> float:
        """The most time that --max-latency allows."""
        if (limit := self._job.latency_limit) is None:
            return float("inf")
        float_us = 1.0 if limit.unit == "x" else time_beside(self._evaluator, self.reference, []).float_us
        return limit.latency_us(float_us) / float_us

    @property
    def _allowed(self) -> float:
        """An int8 model that is no faster than float is never worth its error."""
        return min(self._asked, FASTER)

    @cached_property
    def _given(self) -> Artefact:
        return super().given()

    @cached_property
    def _of_given(self) -> Timing:
        assert self._given.probe
        return self.time(self._given.probe, [self._allowed])

    @cached_property
    def _builder(self) -> Builder:
        kept = (*self._job.keep_float, *(node.name for node in length_nodes(self._pair.float_model.graph)))
        return Builder(self._evaluator, self.reference, Source(self._pair), self._fitted, kept)

    @cached_property
    def _watch(self) -> Stopwatch:
        plans = self._builder.plans

        def time(index: int, lines: Sequence[float]) -> Timing:
            return self.time(self._builder.probe(plans[index], quick=True), lines)

        return Stopwatch([sum(choice.saving for choice in choices) for choices in plans], self._allowed, time)
