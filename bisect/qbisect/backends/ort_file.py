"""ort_overrides.json: a plan as the TensorQuantOverrides of ONNX Runtime's quantizer."""

from typing import Any

from qbisect import schema
from qbisect.model.quant_model import Quantizer, QuantModel
from qbisect.model.recipe import FLOAT

# quantize_static gives the output of these ops the grid of their input, whatever its own override says.
FOLLOWING_OPS = frozenset(
    """AveragePool Flatten Gather GatherElements MaxPool Pad Reshape Resize Slice Split Squeeze TopK Transpose
    Unsqueeze""".split()  # noqa: SIM905
)
RANGES = {"range", "mask"}
EXPRESSED = {"int16", "weights", *RANGES}


def scale_source(quant: QuantModel, quantizer: Quantizer) -> str | None:
    """The activation whose grid quantize_static would copy to this one, if there is one."""
    source = quantizer
    while (node := quant.producer(source)) and node.op_type in FOLLOWING_OPS:
        name = node.input[0]
        while name not in quant.by_id and (copy := quant.topology.producers.get(name)) and copy.op_type == "Identity":
            name = copy.input[0]
        if name not in quant.by_id:
            break
        source = quant.by_id[name]
    return None if source is quantizer else source.tensor


def entries(plan: schema.Prescription) -> dict[str, list[dict[str, Any]]]:
    """An activation that the plan leaves in float gets 16 bits, which is as near as the file can come."""
    if not all(layer.scales for layer in plan.layers):  # a dynamic or a float16 model
        return {}
    found = {override.tensor: entry for override in plan.overrides if (entry := _entry(override))}
    found |= {each.tensor: _type_of(each) | _range_of(each) for each in plan.ranges if each.axis is None}
    for override in plan.overrides:
        if override.scale_from and (kind := found.get(override.tensor, {}).get("quant_type", "")).endswith("16"):
            found.setdefault(override.scale_from, {})["quant_type"] = kind
    return {tensor: [entry] for tensor, entry in found.items()}


def omitted(plan: schema.Prescription) -> list[schema.Override]:
    ranges = {override.tensor: override.range for override in plan.overrides if remedies_of(override) & RANGES}
    return [
        override
        for override in plan.overrides
        if not remedies_of(override) <= EXPRESSED
        or (override.tensor in ranges and ranges.get(override.scale_from or override.tensor) != override.range)
    ]


def remedies_of(override: schema.Override) -> set[str]:
    return {override.remedy, *override.remedies}


def _entry(override: schema.Override) -> dict[str, Any]:
    remedies, is_activation = remedies_of(override), override.computed or override.readers
    if not (remedies & EXPRESSED or (override.bits == FLOAT and is_activation)):
        return {}
    entry = _type_of(override)
    if "weights" in remedies:
        entry |= {"symmetric": override.symmetric} | ({} if override.axis is None else {"axis": override.axis})
    elif remedies & RANGES:
        entry |= _range_of(override)
    return entry


def _type_of(tensor: schema.Tensor) -> dict[str, Any]:
    return {"quant_type": f"Q{'Int' if tensor.signed else 'UInt'}{min(tensor.bits, 16)}"}


def _range_of(tensor: schema.Tensor) -> dict[str, Any]:
    return {"rmin": tensor.range[0], "rmax": tensor.range[1]}
