"""The target `cpu`. Its plans start again from the float model, so the user's int8 model is only the one to beat."""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qbisect import schema
from qbisect.backends.ort import Ort
from qbisect.backends.protocols import Artefact
from qbisect.backends.qdq import OnnxRuntime
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.timing import FASTER, Timing, time_beside
from qbisect.job.latency import LatencyLimit
from qbisect.job.options import Job
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair
from qbisect.wording import tr
from qbisect_workers.graph.cpu_layers import find_layers
from qbisect_workers.tasks.probes import Probe


class Cpu(Ort):
    name, file, has_latency = "cpu", "cpu_plan.json", True

    def __init__(self, limit: LatencyLimit | None = None) -> None:
        self.limit = limit

    def for_job(self, job: Job, pair: Pair) -> "Cpu":
        if not pair.quant.is_qdq:
            raise InputError(
                f"--target cpu: ONNX Runtime cannot run {pair.quantized_path}. Give the float model alone."
            )
        return Cpu(job.latency_limit)

    def first_settings(self, model: Path) -> dict[str, Any]:
        """What a careful user tries first: the layers with weights alone, in 7 bits so that nothing saturates."""
        return {
            "nodes_to_quantize": [name for layer in find_layers(load_model(model).graph) for name in layer.nodes],
            "reduce_range": True,
            "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        }

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> "Timed":
        return Timed(evaluator, pair, self)

    def config(self, plan: schema.Prescription) -> str:
        return json.dumps({override.node: override.remedies for override in plan.overrides}, indent=2) + "\n"

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return []

    def how_to_apply(self, path: str) -> str:
        return tr("{path} lists how each layer of that model runs.", path=path)


class Timed(OnnxRuntime):
    """A default session with a clock. Times are shares of the float model's."""

    def __init__(self, evaluator: Evaluator, pair: Pair, backend: Cpu) -> None:
        super().__init__(evaluator, pair, backend)
        self._limit = backend.limit

    @cached_property
    def asked(self) -> float:
        """The most time that --max-latency allows."""
        if self._limit is None:
            return math.inf
        float_us = 1.0 if self._limit.unit == "x" else time_beside(self._evaluator, self.reference, []).float_us
        return self._limit.latency_us(float_us) / float_us

    @property
    def allowed(self) -> float:
        """An int8 model that is no faster than float is never worth its error."""
        return min(self.asked, FASTER)

    def time(self, probe: Probe, lines: Sequence[float]) -> Timing:
        return time_beside(self._evaluator, self.reference, [probe], lines)

    @cached_property
    def of_given(self) -> Timing:
        assert self._given.probe
        return self.time(self._given.probe, [self.allowed])

    def given(self) -> Artefact:
        (ratio,) = self.of_given.ratios
        slow = tr("Your model is too slow: it takes {ratio} times the float model's time.", ratio=f"{ratio:.2f}")
        return replace(self._given, price=ratio, objection=slow if ratio > self.allowed else None)

    @cached_property
    def _given(self) -> Artefact:
        return super().given()
