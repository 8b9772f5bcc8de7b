"""One story for each culprit: what is wrong, and what the plan does about it or why it does not."""

import numpy as np

from qbisect.diagnose.causes import Culprit
from qbisect.diagnose.uncalibrated import fault_in_words
from qbisect.errors import listing
from qbisect.model.recipe import FLOAT
from qbisect.search.plan import Plan
from qbisect.wording import span, tr
from qbisect_workers.graph.edits import Nv12Params

DOMINANT = 0.5
OVERSIZED = 4.0
ROUNDING = ("rounding", "shared_scale")  # the causes that more bits cure


def advise(plan: Plan, culprit: Culprit) -> str:
    quant, words = plan.trial.quant, plan.inputs.backend.words
    by_node = not quant.calibrated and culprit.cause != "saturation"
    fault = fault_in_words(quant.dialect, culprit.cause, culprit.seen) if by_node else _fault(culprit)
    if plan.delivery.description:
        return f"{fault} " + tr("The plan starts again from the float model, without this quantizer.")
    refused = culprit.tensor in plan.trial.artefact.refused
    done = [] if refused else [words[name] for name in _used(plan, culprit)]
    if by_node:
        return " ".join([fault, *(done or [tr("It is not in the plan.")])])
    if not done:
        return " ".join([fault, _why_not(plan, culprit), _by_hand(culprit)]).strip()
    rest = [tr("That does not cure it."), _unused(plan, culprit), _by_hand(culprit)]
    return " ".join(filter(None, [fault, *done, *([] if _is_cured(plan, culprit) else rest)]))


def _is_cured(plan: Plan, culprit: Culprit) -> bool:
    """Whether the plan does something to a culprit that meets its cause."""
    used = _used(plan, culprit)
    if plan.trial.formats.bits.get(culprit.tensor_id or "") == FLOAT or culprit.cause in ("fusion", "saturation"):
        return bool(used)
    if culprit.cause in ROUNDING:  # more bits for other groups may serve as well
        return culprit.left_in_16_bits <= DOMINANT
    return any(culprit.cause in remedy.cures and {*remedy.names} & {*used} for remedy in plan.inputs.remedies)


def _used(plan: Plan, culprit: Culprit) -> list[str]:
    """A fault of the compiler has no tensor id."""
    return plan.trial.changes.remedies(culprit.tensor_id) if culprit.tensor_id else []


def _fault(culprit: Culprit) -> str:
    match culprit.cause:
        case "compiler":
            return tr("The integer model does not compute what the calibrated model does here.")
        case "weights":
            return tr("Its weights are rounded too coarsely, and int16 activations do not help.")
        case "bias_overflow":
            return tr("Its bias does not fit in int32 at the scale that the input and the weights give it.")
        case "fusion":
            return tr("A default ONNX Runtime session fuses or merges nodes here, and then computes other values.")
        case "saturation":
            return tr("Its int8 kernel saturates on this CPU, as on every x86 CPU without VNNI.")
    assert culprit.qparams and culprit.seen
    ranges = {"range": span(culprit.qparams.bounds), "seen": span(culprit.seen)}
    if culprit.cause == "clipping":
        return tr("Values of {seen} are cut to {range}, and int16 does not help.", **ranges)
    if culprit.cause == "mask":
        return tr("The huge constant of an attention mask sets its range of {range}, so the logits are lost.", **ranges)
    if culprit.cause == "bad_range":
        return tr("Calibration gave it no real range: it has {range}, for values of {seen}.", **ranges)
    if culprit.cause == "dynamic_range" and isinstance(culprit.qparams, Nv12Params):
        return tr("nv12 has one colour for four pixels, and the model needs more. Feed it as yuv444, rgb or bgr.")
    if culprit.cause == "dynamic_range":
        return tr("Its small values matter as much as its large ones, and even 16 bits cannot hold both.")
    coarse = " " + tr("Even 16 bits are too few here.") if culprit.left_in_16_bits > DOMINANT else ""
    if culprit.cause == "shared_scale":
        widest = sorted(culprit.operands, key=lambda name: -np.ptp(culprit.operands[name]))
        shared = listing((f"{name} ({span(culprit.operands[name])})" for name in (widest[0], *reversed(widest[1:]))), 4)
        return tr("One scale serves {tensors}.", tensors=shared) + coarse
    if np.ptp(culprit.qparams.bounds) > OVERSIZED * np.ptp(culprit.seen):
        return tr("Its range is {range}, for values of {seen}.", **ranges) + coarse
    return tr("Its {bits}-bit steps are too coarse.", bits=culprit.qparams.bits) + coarse


def _why_not(plan: Plan, culprit: Culprit) -> str:
    inputs, quant, rankings = plan.inputs, plan.trial.quant, plan.search.rankings.values()
    quantizer = quant.by_id.get(culprit.tensor_id or "")
    if quantizer and culprit.cause in ROUNDING and (refusal := inputs.backend.refusal(quant, quantizer)):
        return tr("It cannot be set to int16: {reason}.", reason=refusal)
    if any(culprit.tensor_id in move.recipe.tensor_ids for ranking in rankings for move in ranking.banned):
        return tr("It is not in the plan: the compiler refused that change, or the build got worse with it.")
    if inputs.user_moves or not inputs.rounds or plan.search.out_of_time:
        return tr("It is not in the plan.")
    if culprit.cause in ("fusion", "saturation"):
        return tr("It is not in the plan: no way of writing the model avoided it.")
    if culprit.cause not in ROUNDING and (unused := _unused(plan, culprit)):
        return tr("It is not in the plan.") + " " + unused
    if not rankings:
        return tr("It is not in the plan: the goal is met without it.")
    if any(culprit.tensor_id in move.recipe.tensor_ids for each in rankings for move in (*each.whole, *each.too_slow)):
        return tr("It is not in the plan: other changes gain more for their cost.")
    if unused := _unused(plan, culprit):
        return tr("It is not in the plan.") + " " + unused
    return tr("It is not in the plan: no remedy for this target changes it.")


def _unused(plan: Plan, culprit: Culprit) -> str:
    """A remedy for it that this run was not allowed to use."""
    cause = "dynamic_range" if culprit.left_in_16_bits > DOMINANT else culprit.cause
    allowed = frozenset[str]().union(*plan.inputs.rounds)
    missing = [name for r in plan.inputs.remedies for name in r.names if cause in r.cures and name not in allowed]
    return tr("You can add {remedy} to --remedies, or give --remedies all.", remedy=missing[0]) if missing else ""


def _by_hand(culprit: Culprit) -> str:
    match culprit.cause:
        case "compiler":
            return tr("Do not ask for int16 around it.")
        case "weights" if culprit.qparams and len(culprit.qparams.scales) == 1:
            return tr("You can quantize these weights by channel.")
        case "clipping":
            return tr("You can calibrate on more samples, or with a higher percentile.")
        case "mask":
            return tr("You can set the mask's constant to about -30 in the float model, and quantize again.")
        case "bad_range":
            return tr("You can calibrate again, on samples in which this tensor is not zero.")
        case "shared_scale":
            return tr("You can cut the graph before this node, and join its inputs in float.")
    return ""
