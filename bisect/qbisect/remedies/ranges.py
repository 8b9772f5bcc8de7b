"""A new range for an activation that clips, or that calibration left without one."""

import math
from collections.abc import Mapping, Set
from typing import TYPE_CHECKING

from qbisect.diagnose.causes import is_unset
from qbisect.diagnose.findings import Findings
from qbisect.diagnose.sources import bisect_floors
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.guards import leaks
from qbisect.model.quant_model import Quantizer, QuantizerGroup, QuantModel
from qbisect.model.recipe import WIDE, Format, Recipe, Span
from qbisect.remedies.protocol import NOTICEABLE, Move, Remedy
from qbisect.wording import tr
from qbisect_workers.graph.edits import Quantize
from qbisect_workers.tasks.probes import Simulated

if TYPE_CHECKING:
    from qbisect.backends.protocols import Backend

HEADROOM = 1.25  # over the values seen
MOST = 16
CLEAR_GAIN = 0.5  # of a group's error, for the most that a repair may leave


class Ranges(Remedy):
    """A wider range has coarser steps. It is free where those do less harm than the clipping; else it takes int16."""

    name, cures = "range", ("clipping", "bad_range")

    def repair(self, findings: Findings, backend: "Backend") -> Recipe:
        if not backend.sets_ranges:
            return Recipe()
        evaluator, blamed = findings.evaluator, {c.tensor_id for c in findings.culprits if c.cause in self.cures}
        spans = _new_spans(
            evaluator,
            [*_loud(evaluator), *(group for group in evaluator.quant.groups if group.head.tensor_id in blamed)],
        )
        before = evaluator.errors(
            [Simulated(tuple(Quantize(q.tensor_id, q.qparams) for q in group.quantizers)) for group in spans]
        )
        after = evaluator.errors(
            [
                Simulated(tuple(Quantize(q.tensor_id, q.qparams.holding(*span)) for q in group.quantizers))
                for group, span in spans.items()
            ]
        )
        better = (
            group
            for group, old, new in zip(spans, before, after, strict=True)
            if new < CLEAR_GAIN * old or not 0 < group.head.qparams.step < math.inf
        )
        recipe = Recipe.union(self._recipe(group, spans[group]) for group in better)
        return Recipe.union([recipe, self._clamped(evaluator.quant, blamed, recipe)])

    def propose(self, findings: Findings, backend: "Backend") -> list[Move]:
        if not backend.sets_ranges:
            return []
        evaluator, loud, moves = findings.evaluator, _loud(findings.evaluator), []
        costs = {group.quantizers[0].tensor_id: group.cost for group in backend.int16_options(evaluator.quant)}
        for group, span in _new_spans(evaluator, list(loud)).items():
            if group.head.tensor_id not in evaluator.quant.applied.spans:
                recipe = self._recipe(group, span, WIDE)
                moves.append(
                    Move(recipe, sum(costs.get(tensor_id, 0) for tensor_id in recipe.tensor_ids) or 1, loud[group])
                )
        return moves

    def done(self, name: str) -> str:
        return tr("The plan gives it a new range.")

    def _clamped(self, quant: QuantModel, blamed: Set[str | None], repaired: Recipe) -> Recipe:
        """Ranges that do the work of a deleted Relu or Clip. Where one is blamed, the others that fail at it follow."""
        done = repaired.spans.keys() | quant.applied.spans.keys()
        leaky = [q for q in quant.quantizers if leaks(q, q.qparams)]
        return Recipe.of(
            Format(
                q.tensor_id,
                self.name,
                span=(max(q.qparams.bounds[0], q.clamp[0]), min(q.qparams.bounds[1], q.clamp[1])),
            )
            for q in (leaky if any(q.tensor_id in blamed for q in leaky) else ())
            if q.tensor_id not in done and all(map(math.isfinite, q.qparams.bounds))
        )

    def _recipe(self, group: QuantizerGroup, span: Span, bits: int | None = None) -> Recipe:
        return Recipe.of(Format(quantizer.tensor_id, self.name, bits, span) for quantizer in group.quantizers)


def _loud(evaluator: Evaluator) -> Mapping[QuantizerGroup, float]:
    """The groups with error that 16 bits leave."""
    floors = bisect_floors(evaluator)
    floors.expose(NOTICEABLE, MOST)
    return {evaluator.quant.groups[index]: error for index, error in floors.singles.items() if error >= NOTICEABLE}


def _new_spans(evaluator: Evaluator, groups: list[QuantizerGroup]) -> dict[QuantizerGroup, Span]:
    """A mask's ranges cut values on purpose."""
    applied = evaluator.quant.applied
    groups = [group for group in groups if "mask" not in applied.remedies(group.head.tensor_id)]
    seen, spans = (
        evaluator.extremes((q.tensor_id for group in groups for q in group.quantizers), evaluator.samples.search),
        {},
    )
    for group in groups:
        lows, highs = zip(*(seen[quantizer.tensor_id] for quantizer in group.quantizers), strict=True)
        if (span := _span(group.head, min(lows), max(highs))) and all(map(math.isfinite, span)):
            spans[group] = span
    return spans


def _span(quantizer: Quantizer, low: float, high: float) -> Span | None:
    qparams, (was_low, was_high) = quantizer.qparams, quantizer.qparams.bounds
    # The range may stand in for a deleted Relu or Clip, and must not grow past that.
    roomy = max(low * HEADROOM, quantizer.clamp[0]), min(high * HEADROOM, quantizer.clamp[1])
    if len(qparams.scales) > 1:
        return None
    if is_unset(qparams, (low, high)):
        return roomy
    span = (
        roomy[0] if low < was_low - qparams.step else was_low,
        roomy[1] if high > was_high + qparams.step else was_high,
    )
    return None if span == (was_low, was_high) else span
