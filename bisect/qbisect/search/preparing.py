"""The free steps that keep the float function: equalising, and new ranges. Each stays only if it measures better."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from qbisect.backends.protocols import Backend
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.mixed import exact_values
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import WIDE, Format, Recipe, Span
from qbisect.remedies.equalising import equalised
from qbisect.remedies.least_error import Ranges
from qbisect.remedies.protocol import Move
from qbisect.remedies.refitting import Equalise, LeastError, Refit, Rounding

CAUTIONS = (1.0, 4.0, 16.0, 256.0)
LEFT_BY_A_FIT = 0.25  # of each weight's rounding error


@dataclass(frozen=True, eq=False)
class Prepared:
    evaluator: Evaluator
    steering: Evaluator  # on a stand-in for the fitted quantized model, which takes no time to make
    wide: Mapping[str, Span]  # the ranges for 16 bits, by tensor

    @property
    def loss(self) -> float:
        return float(self.steering.metric.loss(self.steering.int8).mean())

    def resolved(self, moves: Sequence[Move]) -> tuple[Move, ...]:
        """The moves with this model's ranges. A Conv that reads int16 may need one for an output that had none."""
        topology, tensor_ids, found = self.evaluator.quant.topology, self.evaluator.quant.by_id, []
        for move in moves:
            raised = [each for each in move.recipe.formats if each.bits == WIDE and each.tensor_id in tensor_ids]
            formats = set(move.recipe.formats)
            for each in (each for each in raised if not each.span and each.tensor_id in self.wide):
                alike = (
                    self.wide.get(o.tensor_id)
                    for o in raised
                    if tensor_ids[o.tensor_id].qparams == tensor_ids[each.tensor_id].qparams
                )
                lows, highs = zip(*filter(None, alike), strict=True)
                formats = formats - {each} | {replace(each, span=(min(lows), max(highs)))}
            outputs = (node.output[0] for each in raised for node, _ in topology.users(each.tensor_id))
            formats |= {Format(name, "int16", span=self.wide[name]) for name in outputs if name in self.wide}
            found.append(replace(move, recipe=Recipe.of(formats)))
        return tuple(found)


def prepare(evaluator: Evaluator, backend: Backend, remedies: Collection[str]) -> Prepared:
    def on(quant: QuantModel, wide: Mapping[str, Span]) -> Prepared:
        fits = Rounding.name in remedies or Refit.name in remedies
        return Prepared(
            replace(evaluator, quant=quant), replace(evaluator, quant=_as_if_fitted(quant) if fits else quant), wide
        )

    def with_ranges(quant: QuantModel) -> list[Prepared]:
        ranges = Ranges(replace(evaluator, quant=quant), backend.fixed_ranges(quant))
        cautions = CAUTIONS if LeastError.name in remedies else CAUTIONS[-1:]
        return [on(ranges.quant(caution), ranges.wide) for caution in cautions]

    level = equalised(evaluator) if Equalise.name in remedies else evaluator.quant
    if level is not evaluator.quant:  # its old ranges no longer hold
        best = min(with_ranges(level), key=lambda each: each.loss)
        if best.loss < on(evaluator.quant, {}).loss:
            return best
    if LeastError.name not in remedies:
        return on(evaluator.quant, Ranges(evaluator, backend.fixed_ranges(evaluator.quant)).wide)
    others = with_ranges(evaluator.quant)
    return min([on(evaluator.quant, others[0].wide), *others], key=lambda each: each.loss)


def _as_if_fitted(quant: QuantModel) -> QuantModel:
    exact = {weight.tensor_id: exact_values(quant, weight.tensor_id) for weight in quant.weights if not weight.feeder}
    nearer = {
        tensor_id: values + LEFT_BY_A_FIT * (quant.swaps[tensor_id] - values) for tensor_id, values in exact.items()
    }
    return replace(quant, swaps={**quant.swaps, **nearer})
