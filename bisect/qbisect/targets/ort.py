"""ONNX Runtime's quantizer."""

import json
from statistics import fmean
from typing import Any

from qbisect.targets.protocol import Group, Result
from qbisect.twin import Quantizer, Twin, Weight

BYTES_PART = 0.15  # of an average quantizer's cost
CONSTANT_COST = 0.25  # a constant is converted once, not on every run


class Ort:
    """A 16-bit quantizer costs a fixed part, as its neighbours leave their fused kernels, and a part for its bytes.

    The unit is an average quantizer of the model.
    """

    name, file, remedy, sets_ranges = "ort", "ort_overrides.json", "int16", True
    most_groups: int | None = None

    def groups(self, twin: Twin) -> list[Group]:
        sizes = {q.slot: twin.topology.elements(q.slot) for q in twin.quantizers if not q.constant}
        usual = fmean([size for size in sizes.values() if size] or [1])

        def cost(quantizer: Quantizer) -> float:
            return (
                CONSTANT_COST
                if quantizer.constant
                else 1 - BYTES_PART + BYTES_PART * (sizes[quantizer.slot] or usual) / usual
            )

        parts = (part for site in twin.sites if site.raisable for part in (site.shifted, site.unshifted) if part)
        return [Group(part, sum(map(cost, part))) for part in parts]

    def refusal(self, twin: Twin, quantizer: Quantizer) -> str | None:
        return None

    def weight_cost(self, twin: Twin, weight: Weight) -> float | None:
        return 1 + weight.elements / fmean(other.elements for other in twin.weights) if weight.grid.bits < 16 else None

    def config(self, result: Result) -> str:
        overrides = {override["tensor"]: [_override(override)] for override in result["overrides"]}
        return json.dumps(overrides, indent=2) + "\n"

    def how_to_apply(self, path: str) -> str:
        return f"To quantize anew with this plan, give {path} to ONNX Runtime's quantizer as TensorQuantOverrides."


def _override(override: Result) -> dict[str, Any]:
    entry: dict[str, Any] = {"quant_type": "QInt16" if override["signed"] else "QUInt16"}
    if override["remedy"] == "weights":
        entry |= {"symmetric": override["symmetric"]} | ({} if override["axis"] is None else {"axis": override["axis"]})
    elif override["remedy"] == "range":
        entry |= {"rmin": override["range"][0], "rmax": override["range"][1]}
    return entry
