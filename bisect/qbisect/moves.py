"""Moves: the steps that a plan is made of, each with what it gains and what the target charges for it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qbisect.case import Case
from qbisect.sources import Sources
from qbisect.study import Study
from qbisect.twin import Plan, Quantizer
from qbisect_workers.edits import Grid

NOTICEABLE = 0.002  # share of the int8 error, from which a range or a weight tensor is worth a move
HEADROOM = 1.25  # a widened range, over the values seen
MOST_RANGES = 16
FEW_WEIGHTS = 4  # or a quarter of them: a model with most of its weights raised is no int8 model


@dataclass(frozen=True, eq=False)
class Move:
    plan: Plan
    cost: float
    sites: tuple[int, ...] = ()  # in the bisection of rounding
    other_gain: float = 0.0  # from a wider range, or from exact weights


def find_moves(study: Study, sources: Sources, case: Case) -> list[Move]:
    target, remedies = case.target, case.job.remedies
    site_of = {q.slot: index for index, site in enumerate(sources.raisable) for q in site.quantizers}
    wider, clipping = _wider_ranges(study, sources) if "range" in remedies and target.sets_ranges else ({}, {})
    moves = []
    for group in target.groups(study.twin):
        slots = [quantizer.slot for quantizer in group.quantizers]
        grids = {q.slot: wider.get(q.slot) or study.twin.promoted[q.slot] for q in group.quantizers}
        sites = tuple(sorted({site_of[slot] for slot in slots}))
        moves.append(Move(Plan(grids, group.weights), group.cost, sites, sum(clipping.get(slot, 0) for slot in slots)))
    if target.most_groups:
        sources.rounding.expose(NOTICEABLE, target.most_groups)
        moves = [move for move, _ in sorted(ranked(moves, sources), key=lambda pair: -pair[1])[: target.most_groups]]
    if "weights" in remedies:
        most = max(FEW_WEIGHTS, len(study.twin.weights) // 4)
        sources.weights.expose(NOTICEABLE, most)
        for index, error in sorted(sources.weights.singles.items(), key=lambda single: -single[1])[:most]:
            weight = study.twin.weights[index]
            cost = target.weight_cost(study.twin, weight)
            if cost and error >= NOTICEABLE:
                moves.append(Move(Plan(weights=frozenset([weight.slot])), cost, other_gain=error))
    return moves


def ranked(moves: Sequence[Move], sources: Sources) -> list[tuple[Move, float]]:
    """The moves with their gains, by gain for cost."""
    by_slot = sources.gains()
    gains = [(move, move.other_gain + sum(by_slot[slot] for slot in move.plan.grids)) for move in moves]
    # Rounded, so that the two parts of a site tie where they should, and keep their order.
    return sorted(gains, key=lambda pair: -np.float32(pair[1] / pair[0].cost))


def plan_of(moves: Sequence[Move]) -> Plan:
    return Plan.union(move.plan for move in moves)


def _wider_ranges(study: Study, sources: Sources) -> tuple[dict[str, Grid], dict[str, float]]:
    """16-bit grids that hold the values which are clipped now, and the error that this removes, by slot."""
    sources.clipping.expose(NOTICEABLE, MOST_RANGES)
    loud = [
        (study.twin.sites[index], error) for index, error in sources.clipping.singles.items() if error >= NOTICEABLE
    ]
    seen = study.extremes((q.slot for site, _ in loud for q in site.quantizers), study.samples.search)
    grids, gains = dict[str, Grid](), {}
    for site, error in loud:
        lows, highs = zip(*(seen[quantizer.slot] for quantizer in site.quantizers), strict=True)
        if wider := _widened(site.head, min(lows), max(highs)):
            grids |= {quantizer.slot: wider for quantizer in site.quantizers}
            gains[site.head.slot] = error
    return grids, gains


def _widened(quantizer: Quantizer, low: float, high: float) -> Grid | None:
    grid, (was_low, was_high) = quantizer.grid.promoted(), quantizer.grid.bounds
    # The range may stand in for a deleted Relu or Clip, and must not grow past that.
    low = max(low * HEADROOM, quantizer.clamp[0]) if low < was_low - quantizer.grid.step else was_low
    high = min(high * HEADROOM, quantizer.clamp[1]) if high > was_high + quantizer.grid.step else was_high
    if (low, high) == (was_low, was_high) or len(grid.scales) > 1:
        return None
    if grid.symmetric:
        return replace(grid, scales=(max(-low, high) / grid.codes[1],))
    return grid.spanning(low, high)
