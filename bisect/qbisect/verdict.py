"""The verdict on an investigation, and what to do about each culprit."""

from dataclasses import dataclass

import numpy as np

from qbisect.diagnosis import Culprit
from qbisect.errors import listing
from qbisect.horizon.rewriting import REWRITTEN_MODEL
from qbisect.intervals import interval, resampled
from qbisect.investigation import Investigation
from qbisect.wording import figure, span

NO_GAIN = 0.8  # of the loss left: under 1 dB
DOMINANT = 0.5
CLEAR_MISS = 0.15  # of the gap. The interval covers the choice of samples, and not the luck of rounding.
CLEARLY_WORSE_DB = 6.0
OVERSIZED = 4.0


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str
    advice: tuple[str, ...] = ()


def judge(found: Investigation) -> Verdict:
    if found.objection:
        return Verdict("not_quantization", found.objection.finding, (found.objection.remedy,))
    int8, metric = _shown(found, "int8"), found.study.metric.name
    if found.healthy and _worse_held_out(found):
        advice = "Run again with the held-out samples as --samples: they bring out what the others do not."
        return Verdict(
            "out_of_reach", f"The model is sound on the search's samples, but scores {int8} held out.", (advice,)
        )
    if found.healthy:
        elsewhere = [
            "If accuracy is lost on the device, the loss lies outside these files. Compare the device's input "
            "with a sample: colour order, layout, resize, mean and scale. Then check how its outputs are decoded.",
            "Run again with samples on which the device fails, and with a metric of the task.",
        ]
        uncompiled = ["Run again with --toolchain: only the calibrated model was measured."] if _unproven(found) else []
        return Verdict(
            "healthy", f"The {metric} score is {int8}. There is nothing to raise.", (*elsewhere, *uncompiled)
        )
    if reason := _shortfall(found):
        return Verdict("out_of_reach", reason, tuple(f"{c.node}: {remedy(found, c)}" for c in found.culprits[:2]))
    return Verdict("fixed", f"The plan takes the {metric} score from {int8} to {_shown(found, 'plan')}.")


def gap_closed(found: Investigation) -> tuple[float, list[float]] | None:
    """On the held-out samples, with its interval."""
    metric, rows = found.study.metric, found.check.rows
    if "best" not in rows:
        return None
    models = [rows[role] for role in ("int8", "plan", "best")]
    int8, plan, best = map(metric.score, models)
    draws = resampled(metric, models)
    draws = draws[:, draws[2] > draws[0]]
    if best <= int8 or not draws.size:
        return None
    return (plan - int8) / (best - int8), interval((draws[1] - draws[0]) / (draws[2] - draws[0]))


def caveats(found: Investigation) -> list[str]:
    notes, rows = [], found.check.rows.get("plan", found.check.rows["int8"])
    if found.moves and _unproven(found):
        need = "--hb-config" if found.compiles else "--hb-config and --toolchain"
        notes.append(
            "This plan is UNVERIFIED: it was simulated, never compiled. With int16 the integer model can come out far "
            f"worse than simulated, even worse than int8, and the build log does not show it. Run again with {need}."
        )
    if found.study.metric.name in ("sqnr", "cosine") and rows.parts_db.min() < 6 < np.ptp(rows.parts_db):
        part = found.study.scorer.parts[int(rows.parts_db.argmin())]
        notes.append(
            f"This metric hides a ruined part: {part.label} has {rows.parts_db.min():.1f} dB. Try --metric auto."
        )
    if found.moves and found.case.target.remedy == "cpu":
        notes.append(
            "The X3 has no int16, so the plan runs nodes on the CPU. They are many times slower there, and each splits "
            "the BPU's work and adds two conversions. The compiler's latency leaves all that out: time it on the board."
        )
    if rewrite := found.case.rewrite(found.plan):
        kinds = (("split in two", rewrite.split), ("made dense", rewrite.dense))
        changes = "; ".join(f"{kind}: {listing(nodes)}" for kind, nodes in kinds if nodes)
        notes.append(
            f"The config builds {REWRITTEN_MODEL}, which computes what your float model does. Convs {changes}."
        )
    if found.prover and found.case.job.goal is None and len(found.prover.builds) == found.case.job.builds < 3:
        notes.append("Too few builds were allowed to learn the best that int16 can do, so the goal may be too low.")
    if _holdout_miss(found, tolerance=0):
        notes.append(
            "On the held-out samples the plan falls short of the goal. More samples, or a higher goal, would help."
        )
    return notes


def remedy(found: Investigation, culprit: Culprit) -> str:
    twin, target = found.study.twin, found.case.target
    if culprit.cause == "compiler":
        said = f' The compiler warned: "{culprit.warnings[0]}"' if culprit.warnings else ""
        return (
            f"The integer model computes this otherwise than the calibrated one. Do not ask for int16 around it.{said}"
        )
    if culprit.cause == "weights":
        return f"int16 activations do not help. {_weights_remedy(found, culprit)}."
    assert culprit.grid and culprit.seen and culprit.slot
    bounds, seen = span(culprit.grid.bounds), span(culprit.seen)
    if culprit.cause == "clipping":
        how = "Widen the range" if "range" in found.case.job.remedies else "Run with --remedies int16,range"
        how = how if target.sets_ranges else "Use calibration_type max with a higher max_percentile"
        return f"Values of {seen} are cut to {bounds}, and int16 does not help. {how}, or calibrate on more samples."
    refusal = target.refusal(twin, twin.by_slot[culprit.slot])
    if refusal:
        raised = f"It cannot be raised: {refusal}"
    elif culprit.left_in_16_bits > DOMINANT or culprit.grid.bits == 16:
        raised = "Even 16 bits are too few here. Shrink the large values; a mask of -30 does what -1e9 does"
    else:
        raised = "Run its nodes on the CPU" if target.remedy == "cpu" else "Raise it to int16"
    if culprit.cause == "shared_scale":
        widest = sorted(culprit.operands, key=lambda name: -np.ptp(culprit.operands[name]))
        shared = listing((f"{name} ({span(culprit.operands[name])})" for name in (widest[0], *reversed(widest[1:]))), 4)
        return f"One scale serves {shared}. {raised}, or cut the graph before this node and join them in float."
    if np.ptp(culprit.grid.bounds) > OVERSIZED * np.ptp(culprit.seen):
        return f"{raised}, or calibrate it again: its range is {bounds}, for values of {seen}."
    return f"{raised}."


def _weights_remedy(found: Investigation, culprit: Culprit) -> str:
    case = found.case
    if culprit.slot in found.plan.weights:
        return "The plan makes these weights finer"
    first = "Quantize these weights by channel, or" if culprit.grid and len(culprit.grid.scales) == 1 else "You can"
    if "weights" not in case.job.remedies and (case.target.sets_ranges or (case.config and case.config.has_int16)):
        return f"{first} run with --remedies int16,weights"
    return f"{first} fine-tune the model with quantization in the loop"


def _shortfall(found: Investigation) -> str | None:
    study, rows, goal = found.study, found.search.rows, found.goal
    assert goal is not None
    plan, best = (study.metric.score(rows[role]) for role in ("plan", "best"))
    if plan < goal:
        if best >= goal and found.prover:
            fallback = " All int16 does." if study.metric.score(rows.get("all_int16", rows["int8"])) >= goal else ""
            return f"No plan that can be recommended met the goal of {_figure(found, goal)} within --builds.{fallback}"
        return f"The goal of {_figure(found, goal)} is beyond what can be raised: the most is {_figure(found, best)}."
    if _holdout_miss(found, CLEAR_MISS):
        return f"The plan meets the goal in the search, but clearly not on held-out samples: {_shown(found, 'plan')}."
    if found.case.job.goal is not None or (found.moves and found.suffices(rows["plan"])):
        return None
    left = study.share(rows["best"]) / (study.share(rows["int8"]) or 1)
    if not found.moves or left > NO_GAIN or (left > DOMINANT and _worst_is_uncured(found)):
        given, most = _shown(found, "int8"), _shown(found, "best")
        return f"Raising bits is not the cure: the model scores {given}, and at most {most} with them raised."
    if plan < study.metric.broken:
        return f"Even with the plan the model is plainly broken, at {_shown(found, 'plan')}."
    return None


def _worse_held_out(found: Investigation) -> bool:
    searched, held = found.search.rows["int8"], found.check.rows["int8"]
    return not found.suffices(held) and held.parts_db.min() < searched.parts_db.min() - CLEARLY_WORSE_DB


def _worst_is_uncured(found: Investigation) -> bool:
    if not found.culprits or found.culprits[0].error < DOMINANT:
        return False
    worst = found.culprits[0]
    return worst.cause in ("clipping", "weights", "compiler") or worst.left_in_16_bits > DOMINANT


def _holdout_miss(found: Investigation, tolerance: float) -> bool:
    """Whether the whole interval lies under the goal, by more than this share of the gap."""
    closed, metric = gap_closed(found), found.study.metric
    if closed is None or not found.moves or found.suffices(found.check.rows["plan"]):
        return False
    if found.case.job.goal is None:
        return closed[1][1] < found.case.job.recover - tolerance
    gap = metric.score(found.check.rows["best"]) - metric.score(found.check.rows["int8"])
    return interval(resampled(metric, [found.check.rows["plan"]]))[1] < found.case.job.goal - tolerance * gap


def _unproven(found: Investigation) -> bool:
    return found.study.twin.dialect == "hz_calibration" and found.search.basis != "compiled"


def _shown(found: Investigation, role: str) -> str:
    return _figure(found, found.study.metric.score(found.check.rows[role]))


def _figure(found: Investigation, value: float) -> str:
    return figure(value, found.study.metric.unit)
