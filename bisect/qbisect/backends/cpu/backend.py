"""The target `cpu`. Its plans start again from the float model, so the user's int8 model is only the one to beat."""

import json
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from qbisect import schema
from qbisect.backends.cpu.choices import SHARES
from qbisect.backends.cpu.toolchain import LAYERS, Timed
from qbisect.backends.ort import Ort
from qbisect.backends.protocols import Backend
from qbisect.diagnose.findings import Findings
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import Evaluator
from qbisect.job.options import Job
from qbisect.model.onnx_files import load_model
from qbisect.model.pair import Pair
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe, Step
from qbisect.model.revision import noting
from qbisect.remedies import REMEDIES, rounds_named
from qbisect.remedies.protocol import Draft, Move, Remedy, Stage
from qbisect.wording import tr
from qbisect_workers.graph.cpu_layers import find_layers


class Layers(Remedy):
    """Each step names one of a few plans, from the fastest to the most accurate. The last one named is built."""

    name, stage = LAYERS, Stage.REWRITE

    @property
    def names(self) -> tuple[str, ...]:
        return ()

    def in_round(self, names: Collection[str], remakes: bool) -> Remedy | None:
        return self

    def choices(self) -> Sequence[str | None]:
        return ("0",)

    def propose(self, findings: Findings, backend: Backend) -> list[Move]:
        costs = (after - before for before, after in pairwise(SHARES))
        return [Move(Recipe.of(steps=[Step(self.name, str(at))]), cost, cost / at) for at, cost in enumerate(costs, 1)]

    def apply(self, draft: Draft, recipe: Recipe) -> Draft:
        return draft.on(noting(draft.quant, self.name, [""]))

    def done(self, name: str) -> str:
        return tr("The plan starts again from the float model, without this quantizer.")


class Cpu(Ort):
    name, file, has_latency = "cpu", "cpu_plan.json", True
    stands_alone = True

    def __init__(self, job: Job | None = None) -> None:
        self._job = job

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        return (Layers(),)

    def for_job(self, job: Job, pair: Pair) -> "Cpu":
        if not pair.quant.is_qdq:
            raise InputError(
                f"--target cpu: ONNX Runtime cannot run {pair.quantized_path}. Give the float model alone."
            )
        return Cpu(job)

    def first_settings(self, model: Path) -> dict[str, Any]:
        """What a careful user tries first: the layers with weights alone, in 7 bits so that nothing saturates."""
        return {
            "nodes_to_quantize": [name for layer in find_layers(load_model(model).graph) for name in layer.nodes],
            "reduce_range": True,
            "extra_options": {"OpTypesToExcludeOutputQuantization": ["MatMul", "Gemm"]},
        }

    def full_cost(self, quant: QuantModel) -> float:
        return 1.0

    def kept_in_float(self, quant: QuantModel, nodes: Collection[str]) -> Recipe | None:
        """The toolchain leaves those layers out of every plan."""
        is_quantized = any(weight.node in nodes for weight in quant.weights)
        return Recipe.of(steps=[Step(LAYERS, "0")]) if is_quantized else Recipe()

    def toolchain(self, evaluator: Evaluator, pair: Pair) -> Timed:
        assert self._job
        fitting = {name for remedy in REMEDIES if remedy.changes_weights for name in remedy.names}
        fitted = any(names & fitting for names in rounds_named(self._job.asked_remedies, REMEDIES))
        return Timed(evaluator, pair, self, self._job, fitted)

    def models(self, quant: QuantModel, recipe: Recipe) -> dict[str, bytes]:
        return {}

    def config(self, plan: schema.Prescription) -> str:
        return json.dumps({override.node: override.remedies for override in plan.overrides}, indent=2) + "\n"

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return []

    def caveats(self, quant: QuantModel, recipe: Recipe) -> list[str]:
        return []

    def how_to_apply(self, path: str) -> str:
        return tr("{path} lists how each layer of that model runs.", path=path)
