"""A recipe in the user's names: the `overrides` of result.json, from which every target writes its config."""

from typing import Any

import numpy as np

from qbisect import schema
from qbisect.targets.ort_file import scale_source
from qbisect.twin.mixed import raised_grid
from qbisect.twin.recipe import WIDE, Recipe
from qbisect.twin.twin import Twin
from qbisect_workers.graph.edits import Grid

LARGEST = float(np.finfo(np.float32).max)  # JSON has no infinity, which a mask can leave in a scale


def describe_overrides(twin: Twin, recipe: Recipe) -> list[schema.Override]:
    """All that differs from the user's model, the repairs that led to this twin included."""
    overrides, changes = [], Recipe.union([twin.applied, recipe]).asked

    def add(slot: str, node: str, tensor: str, grid: Grid, **rest: Any) -> None:
        remedies, described = changes.remedies(slot), describe_grid(grid)
        described["bits"] = changes.bits.get(slot, grid.bits)
        overrides.append(
            schema.Override(node=node, tensor=tensor, remedy=remedies[0], remedies=remedies, **described, **rest)
        )

    for q in (quantizer for quantizer in twin.quantizers if quantizer.slot in changes.slots):
        readers = [schema.Reader(node=node.name, input=at) for node, at in twin.topology.users(q.slot) if node.name]
        add(
            q.slot,
            q.node,
            q.tensor,
            twin.grid(q, recipe) or q.grid,
            readers=readers,
            computed=twin.producer(q) is not None,
            scale_from=scale_source(twin, q),
        )
    for weight in (*twin.weights, *twin.mended):
        if changes.remedies(weight.slot) not in ([], ["cpu"], ["unsigned"]):  # those keep their values
            grid = raised_grid(twin, weight) if recipe.bits.get(weight.slot) == WIDE else weight.grid
            add(weight.slot, weight.node, weight.tensor, grid, readers=[])
    return overrides


def describe_ranges(twin: Twin, recipe: Recipe) -> list[schema.Tensor]:
    grids = ((q, twin.grid(q, recipe)) for q in twin.quantizers if not q.constant)
    return [schema.Tensor(node=q.node, tensor=q.tensor, **describe_grid(grid)) for q, grid in grids if grid]


def describe_grid(grid: Grid) -> dict[str, Any]:
    return {
        "bits": grid.bits,
        "signed": grid.signed,
        "symmetric": grid.symmetric,
        "axis": grid.axis if len(grid.scales) > 1 else None,
        "range": np.nan_to_num(grid.bounds, posinf=LARGEST, neginf=-LARGEST).tolist(),
        "scales": np.nan_to_num(grid.scales, posinf=LARGEST).tolist(),
        "zero_points": list(grid.zero_points),
    }
