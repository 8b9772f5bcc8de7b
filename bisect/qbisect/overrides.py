"""A plan in the user's names: the `overrides` of result.json, from which every target writes its config."""

from typing import Any

from qbisect.mixed import raised_grid
from qbisect.targets import Target
from qbisect.twin import Plan, Quantizer, Twin
from qbisect_workers.edits import Grid


def describe_overrides(twin: Twin, plan: Plan, target: Target) -> list[dict[str, Any]]:
    overrides = []
    for quantizer in (quantizer for quantizer in twin.quantizers if quantizer.slot in plan.grids):
        grid = plan.grids[quantizer.slot]
        remedy = target.remedy if grid == twin.promoted[quantizer.slot] else "range"
        overrides.append({**describe_quantizer(twin, quantizer), "remedy": remedy, **describe_grid(grid)})
    for weight in twin.weights if target.remedy == "int16" else ():  # on the CPU, weights follow their node
        if weight.slot in plan.weights:
            named = {"node": weight.node, "tensor": weight.tensor, "remedy": "weights", "readers": []}
            overrides.append(named | describe_grid(raised_grid(twin, weight)))
    return overrides


def describe_quantizer(twin: Twin, quantizer: Quantizer) -> dict[str, Any]:
    users = twin.topology.users(quantizer.slot)
    return {
        "node": quantizer.node,
        "tensor": quantizer.tensor,
        "computed": twin.producer(quantizer) is not None,
        "readers": [{"node": node.name, "input": index} for node, index in users if node.name],
    }


def describe_grid(grid: Grid) -> dict[str, Any]:
    return {
        "bits": grid.bits,
        "signed": grid.signed,
        "symmetric": grid.symmetric,
        "axis": grid.axis if len(grid.scales) > 1 else None,
        "range": list(grid.bounds),
        "scales": list(grid.scales),
        "zero_points": list(grid.zero_points),
    }
