"""One story for each culprit: what is wrong, and what the plan does about it or why it does not."""

import numpy as np

from qbisect.diagnose.causes import Culprit
from qbisect.diagnose.uncalibrated import fault_in_words
from qbisect.errors import listing
from qbisect.inputs import Inputs
from qbisect.remedies import REMEDIES
from qbisect.search.plan import Plan
from qbisect.wording import span, tr

DOMINANT = 0.5
OVERSIZED = 4.0


def advise(inputs: Inputs, plan: Plan, culprit: Culprit) -> str:
    by_node = not plan.quant.calibrated and culprit.cause != "saturation"
    fault = fault_in_words(plan.quant.dialect, culprit.cause, culprit.seen) if by_node else _fault(culprit)
    if plan.remade:
        return f"{fault} " + tr("The plan starts again from the float model, without this quantizer.")
    refused = culprit.tensor in plan.roles.get("plan", plan.roles["int8"]).artefact.refused
    done = [] if refused else [words_for(name) for name in _used(plan, culprit)]
    if by_node:
        return " ".join([fault, *(done or [tr("It is not in the plan.")])])
    if not done:
        return " ".join([fault, _why_not(inputs, plan, culprit), _by_hand(culprit)]).strip()
    rest = (
        [] if is_cured(plan, culprit) else [tr("That does not cure it."), _unused(inputs, culprit), _by_hand(culprit)]
    )
    return " ".join(filter(None, [fault, *done, *rest]))


def is_cured(plan: Plan, culprit: Culprit) -> bool:
    """Whether the plan does something to a culprit that meets its cause."""
    used = _used(plan, culprit)
    if "float" in used or culprit.cause in ("fusion", "saturation"):
        return bool(used)
    if culprit.cause in REMEDIES["int16"].cures:  # int16 at other groups may serve as well
        return culprit.left_in_16_bits <= DOMINANT
    return any(culprit.cause in REMEDIES[name].cures for name in used if name in REMEDIES)


def words_for(remedy: str) -> str:
    match remedy:
        case "cpu":
            return tr("The plan runs its nodes on the CPU.")
        case "unfuse":
            return tr("The plan keeps ONNX Runtime from fusing or merging these nodes.")
        case "unsigned":
            return tr("The plan stores the same weights as uint8, which does not saturate.")
    return REMEDIES[remedy].done()


def _used(plan: Plan, culprit: Culprit) -> list[str]:
    """A fault of the compiler has no tensor id."""
    return plan.changes.remedies(culprit.tensor_id) if culprit.tensor_id else []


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


def _why_not(inputs: Inputs, plan: Plan, culprit: Culprit) -> str:
    quantizer = plan.quant.by_id.get(culprit.tensor_id or "")
    if (
        quantizer
        and culprit.cause in REMEDIES["int16"].cures
        and (refusal := inputs.backend.refusal(plan.quant, quantizer))
    ):
        return tr("It cannot be set to int16: {reason}.", reason=refusal)
    if culprit.tensor_id in plan.banned.tensor_ids:
        return tr("It is not in the plan: the compiler refused that change, or the build got worse with it.")
    if inputs.user_moves:
        return tr("It is not in the plan.")
    if not inputs.remedies:
        return tr("Run without --remedies none to get a plan.")
    if culprit.cause in ("fusion", "saturation"):
        return tr("It is not in the plan: no way of writing the model avoided it.")
    if any(culprit.tensor_id in move.recipe.tensor_ids for point in plan.frontier for move in point.moves):
        return tr("It is not in the plan: other changes gain more for their cost.")
    if unused := _unused(inputs, culprit):
        return tr("It is not in the plan.") + " " + unused
    return tr("It is not in the plan: no remedy for this target changes it.")


def _unused(inputs: Inputs, culprit: Culprit) -> str:
    """A remedy for it that this run was not allowed to use."""
    cause = "dynamic_range" if culprit.left_in_16_bits > DOMINANT else culprit.cause
    used = {remedy.name for remedy in inputs.remedies}
    missing = [remedy.name for remedy in REMEDIES.values() if cause in remedy.cures and remedy.name not in used]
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
