"""The culprits, and the cause of each, established by probes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from qbisect import schema
from qbisect.diagnose.bisection import Bisection
from qbisect.diagnose.masks import masked_spans
from qbisect.diagnose.sources import RoundingErrors
from qbisect.diagnose.uncalibrated import causes_of
from qbisect.evaluate.evaluator import Evaluator
from qbisect.model.graphs import MOVING_OPS
from qbisect.model.quant_model import Quantizer, QuantizerGroup, QuantModel, Weight
from qbisect_workers.graph.edits import Clamp, Quantize, QuantParams
from qbisect_workers.tasks.probes import Simulated

MOST_CULPRITS = 10
LEAST_SHARE = 0.02
HARMFUL_LOSS = 3e-3  # 25 dB under the signal: a fault of its own, however small its share of a ruined model
NO_ERROR = 1e-9
RANGE_RATIO = 4.0  # between the widest and the narrowest operand, for a join to be worth a probe
CURED = 0.25  # a remedy explains an error if it leaves less than this share of it
UNSET_RATIO = 4.0  # between a range with a stand-in for a scale and its values, for that scale to be no chance
STAND_INS = (1.0, 2**-12, 0.01 / 255)  # scales that tools write for a tensor of zeros, besides tiny ones
TINY_SCALE = 1e-6
JOINS = ("Add", "Concat", "Sub", "Sum", "Where")
RESHAPING = ("Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")

Range = tuple[float, float]


@dataclass(frozen=True)
class Culprit:
    node: str
    tensor: str
    cause: str
    error: float  # as a share of the quantized model's
    tensor_id: str | None = None  # a tensor of the quantized model's graph to show a histogram of
    qparams: QuantParams | None = None
    seen: Range | None = None
    operands: dict[str, Range] = field(default_factory=dict)  # shared_scale: what shares it
    left_in_16_bits: float = 0.0  # of this culprit's error
    warnings: tuple[str, ...] = ()  # compiler: what it said about this node
    basis: schema.Basis = "simulated"


def find_culprits(
    evaluator: Evaluator, errors: RoundingErrors, floors: Bisection, by_weight: Bisection
) -> list[Culprit]:
    """Worst first."""
    quant = evaluator.quant
    kinds = (errors.bisection, floors, by_weight)
    least = min(LEAST_SHARE, HARMFUL_LOSS / (evaluator.metric.loss(evaluator.int8).mean() or 1))
    for bisection in kinds:
        # Whatever cannot make the list is not worth a probe.
        known = sorted((error for kind in kinds for error in kind.singles.values()), reverse=True)
        bisection.expose(max([least, *known[MOST_CULPRITS - 1 : MOST_CULPRITS]]), MOST_CULPRITS)
    rounding, floor, weights = (_worst(kind.singles, least / 2) for kind in kinds)
    if not (rounding or floor or weights):  # the error is spread thin, but some groups are still the worst
        errors.bisection.expose(NO_ERROR, 3)
        rounding = _worst(errors.bisection.singles, least=NO_ERROR)
    rounded = {errors.groups[index]: error for index, error in rounding.items()}
    floored = {quant.groups[index]: error for index, error in floor.items()}

    weighted = [_weight_culprit(quant.weights[index], error) for index, error in weights.items()]
    if not quant.calibrated:
        found = floored | rounded
        causes = causes_of(evaluator, found).items()
        named = [
            Culprit(s.head.node, s.head.tensor, c, found[s], s.head.tensor_id, seen=seen) for s, (c, seen) in causes
        ]
        return worst_first([*named, *weighted])

    operands = {group: _join_operands(quant, group) for group in (*rounded, *floored)}
    seen = _extremes(evaluator, [name for group, names in operands.items() for name in (*names, group.head.tensor_id)])
    clipped = dict(zip(floored, clipping_errors(evaluator, (group.quantizers for group in floored)), strict=True))
    masked = masked_spans(evaluator) if operands else {}
    faulty = {
        group: "mask" if group.head.tensor_id in masked else "bad_range"
        for group in operands
        if group.head.tensor_id in masked or is_unset(group.head.qparams, seen[group.head.tensor_id])
    }
    culprits = []
    for group, cause in faulty.items():
        head, error = group.head, max(rounded.pop(group, 0), floored.pop(group, 0))
        culprits.append(
            Culprit(head.node, head.tensor, cause, error, head.tensor_id, head.qparams, seen[head.tensor_id])
        )
    for group, error in floored.items():
        head = group.head
        if clipped[group] >= error / 2:
            culprits.append(
                Culprit(head.node, head.tensor, "clipping", error, head.tensor_id, head.qparams, seen[head.tensor_id])
            )
        else:
            rounded[group] = max(rounded.get(group, 0), error)
    shared = _shared_scales(evaluator, rounded, operands, seen)
    for group, error in rounded.items():
        head = group.head
        ranges = {_user_name(quant, name): seen[name] for name in operands[group]} if group in shared else {}
        frozen = any(quantizer.frozen for quantizer in group.quantizers)  # its floor is that of 8 bits
        left = (
            floored[group] / error if group in floored and clipped[group] < floored[group] / 2 and not frozen else 0.0
        )
        cause = "shared_scale" if ranges else "dynamic_range" if left > CURED else "rounding"
        culprits.append(
            Culprit(
                head.node, head.tensor, cause, error, head.tensor_id, head.qparams, seen[head.tensor_id], ranges, left
            )
        )
    return worst_first([*culprits, *weighted])


def _weight_culprit(weight: Weight, error: float) -> Culprit:
    cause = "bias_overflow" if weight.feeder else "weights"
    return Culprit(
        weight.node, weight.tensor, cause, error, weight.tensor_id, weight.qparams if weight.qparams.scales else None
    )


def clipping_errors(evaluator: Evaluator, groups: Iterable[Iterable[Quantizer]]) -> list[float]:
    """For each group, the error of its ranges alone, with no steps."""
    return evaluator.errors(
        [Simulated(tuple(Clamp(q.tensor_id, *_outer_bounds(q.qparams)) for q in group)) for group in groups]
    )


def is_unset(qparams: QuantParams, seen: Range) -> bool:
    """Whether calibration gave a tensor no real range."""
    width, span = qparams.step * 2**qparams.bits, seen[1] - seen[0]
    far_off = max(span, width) > UNSET_RATIO * min(span, width)
    return not 1e-3 * span < width < math.inf or (far_off and has_stand_in(qparams))


def has_stand_in(qparams: QuantParams) -> bool:
    """Whether the scale is one that a tool writes for a tensor that was all zeros, or not finite, in calibration."""
    usable = TINY_SCALE * 2 ** (8 - qparams.bits) < qparams.step < math.inf
    return not usable or any(math.isclose(qparams.step, scale, rel_tol=1e-6) for scale in STAND_INS)


def worst_first(culprits: Sequence[Culprit]) -> list[Culprit]:
    return sorted(culprits, key=lambda culprit: -culprit.error)[:MOST_CULPRITS]


def _worst(errors: dict[int, float], least: float) -> dict[int, float]:
    worst = sorted(errors, key=lambda index: -errors[index])[:MOST_CULPRITS]
    return {index: errors[index] for index in worst if errors[index] >= least}


def _outer_bounds(qparams: QuantParams) -> Range:
    """A value within a step of the range is lost to the step's size, not to the range's end."""
    (low, high), largest = qparams.bounds, float(np.finfo(np.float32).max)
    return float(np.fmax(low - qparams.step, -largest)), float(np.fmin(high + qparams.step, largest))


def _join_operands(quant: QuantModel, group: QuantizerGroup) -> list[str]:
    """The tensors that meet in the node whose output this group rounds; nested Concats count as one."""
    topology = quant.topology
    join = topology.producers.get(topology.origin(group.head.tensor_id, MOVING_OPS - {"Concat"}))
    if join is None or join.op_type not in JOINS:
        return []
    found, pending = [], list(join.input[1:] if join.op_type == "Where" else join.input)
    for name in pending:
        name = topology.origin(name, RESHAPING)
        node = topology.producers.get(name)
        if node and node.op_type == join.op_type == "Concat":
            pending += [other for other in node.input if other not in pending]
        else:
            found.append(name)
    return list(dict.fromkeys(found))


def _extremes(evaluator: Evaluator, tensors: Sequence[str]) -> dict[str, Range]:
    topology = evaluator.quant.topology
    constants = {name: topology.array(name) for name in tensors if name in topology.constants}
    seen = evaluator.extremes(set(tensors) - constants.keys(), evaluator.few())
    return seen | {
        name: (float(values.min(initial=0)), float(values.max(initial=0))) for name, values in constants.items()
    }


def _shared_scales(
    evaluator: Evaluator,
    errors: dict[QuantizerGroup, float],
    operands: dict[QuantizerGroup, list[str]],
    seen: dict[str, Range],
) -> set[QuantizerGroup]:
    """The groups whose error stays with the best single scale, and goes when each operand has its own."""

    def own_scale(name: str, group: QuantizerGroup) -> Quantize:
        return Quantize(name, QuantParams((1.0,), (0,), group.head.qparams.bits, False).spanning(*seen[name]))

    suspects = []
    for group in errors:
        widths = [max(-seen[name][0], seen[name][1]) for name in operands[group]]
        if widths and max(widths) >= RANGE_RATIO * min(widths) and np.isfinite(widths).all():
            suspects.append(group)
    producers = evaluator.quant.topology.producers
    single = [Simulated((own_scale(group.head.tensor_id, group),)) for group in suspects]
    apart = [
        Simulated(tuple(own_scale(name, group) for name in operands[group] if name in producers)) for group in suspects
    ]
    measured = evaluator.errors([*single, *apart])
    return {
        group
        for group, with_one, with_own in zip(suspects, measured, measured[len(suspects) :], strict=False)
        if with_one >= CURED * errors[group] and with_own < CURED * with_one
    }


def _user_name(quant: QuantModel, tensor: str) -> str:
    named = (q.tensor for q in quant.quantizers if quant.topology.origin(q.tensor_id) == tensor)
    return next(named, tensor.removesuffix("::float"))
