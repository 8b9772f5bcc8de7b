"""ONNX Runtime's quantizer."""

import json
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from qbisect import schema
from qbisect.backends import ort_file
from qbisect.backends.fusions import guards_in_words
from qbisect.backends.protocols import Backend, Int16Option
from qbisect.backends.qdq import QdqBackend
from qbisect.job.options import Job
from qbisect.model.guards import automatic_guards
from qbisect.model.pair import Pair
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.model.recipe import Recipe
from qbisect.wording import tr

BYTES_PART = 0.15  # of an average quantizer's cost
FLOAT_COST = 2.0  # times that of 16 bits
CONSTANT_COST = 0.25  # a constant is converted once, not on every run


class Ort(QdqBackend):
    """A 16-bit quantizer costs a fixed part, as its neighbours leave their fused kernels, and a part for its bytes.

    The unit is an average quantizer of the model.
    """

    name, file, sets_ranges = "ort", "ort_overrides.json", True
    as_written, needs_fixed_ranges = False, False

    @property
    def words(self) -> Mapping[str, str]:
        return {**super().words, **guards_in_words()}

    def for_job(self, job: Job, pair: Pair) -> Backend:
        return self if pair.quant.calibrated else OrtByNode()

    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        costs = _costs(quant)
        parts = (part for group in quant.groups if group.raisable for part in (group.shifted, group.unshifted) if part)
        return [Int16Option(part, sum(costs[quantizer.tensor_id] for quantizer in part)) for part in parts]

    def float_costs(self, quant: QuantModel) -> dict[str, float]:
        return {
            tensor_id: FLOAT_COST * cost
            for tensor_id, cost in _costs(quant).items()
            if not quant.by_id[tensor_id].frozen
        }

    def refusal(self, quant: QuantModel, quantizer: Quantizer) -> str | None:
        if any(q.frozen for group in quant.groups if quantizer in group.quantizers for q in group.quantizers):
            return tr("the model gives these integers as its output. Export it with a float output")
        return None

    def weight_cost(self, quant: QuantModel, weight: Weight) -> float | None:
        return (
            1 + weight.elements / fmean(other.elements for other in quant.weights) if weight.qparams.bits < 16 else None
        )

    def config(self, plan: schema.Prescription) -> str:
        return json.dumps(ort_file.entries(plan), indent=2) + "\n"

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return ort_file.omitted(plan)

    def caveats(self, quant: QuantModel, recipe: Recipe) -> list[str]:
        if self.as_written or not quant.is_qdq or not automatic_guards(quant, recipe):
            return []
        return [
            tr(
                "mixed.onnx keeps a default session from rounding the plan's tensors to int8 again. "
                "{file} cannot express that, so ship mixed.onnx.",
                file=self.file,
            )
        ]

    def how_to_apply(self, path: str) -> str:
        return tr(
            "To quantize again with this plan, give {path} to ONNX Runtime's quantizer as TensorQuantOverrides.",
            path=path,
        )


class AnyNpu(Ort):
    """For a compiler that takes QDQ and that qbisect cannot run. The graph is scored as written."""

    name, as_written, needs_fixed_ranges = "qdq", True, True

    def first_settings(self, model: Path) -> dict[str, Any]:
        return {"everywhere": True}


class OrtByNode(QdqBackend):
    """For a dynamically quantized or a float16 model. Its plans leave nodes in float32, and do nothing else."""

    name, file, wide, as_written = Ort.name, Ort.file, "float", False

    @property
    def words(self) -> Mapping[str, str]:
        return {**super().words, **guards_in_words()}

    def int16_options(self, quant: QuantModel) -> list[Int16Option]:
        return []

    def config(self, plan: schema.Prescription) -> str:
        return "{}\n"

    def omits(self, plan: schema.Prescription) -> list[schema.Override]:
        return plan.overrides

    def caveats(self, quant: QuantModel, recipe: Recipe) -> list[str]:
        notes = []
        if quant.dialect == "float16":
            notes.append(
                tr(
                    "The models were measured with each float16 tensor rounded, as on a GPU. On a CPU, ONNX Runtime "
                    "keeps many of them in float32, and may lose less."
                )
            )
        if not any(quant.qparams(quantizer, recipe) for quantizer in quant.quantizers if not quantizer.frozen):
            notes.append(tr("This plan leaves every node in float32. Use the float model, or lower the goal."))
        return notes

    def how_to_apply(self, path: str) -> str:
        return tr("Ship mixed.onnx. {path} is empty, as it is only for quantize_static.", path=path)


def _costs(quant: QuantModel) -> dict[str, float]:
    sizes = {q.tensor_id: quant.topology.elements(q.tensor_id) for q in quant.quantizers if not q.constant}
    usual = fmean([size for size in sizes.values() if size] or [1])
    by_size = {tensor_id: 1 - BYTES_PART + BYTES_PART * (size or usual) / usual for tensor_id, size in sizes.items()}
    return {quantizer.tensor_id: by_size.get(quantizer.tensor_id, CONSTANT_COST) for quantizer in quant.quantizers}
