"""An investigation as the content of result.json. docs/results.md describes each key."""

from dataclasses import asdict
from typing import Any

import numpy as np

from qbisect import portraits
from qbisect.bisection import Window
from qbisect.horizon.config import MODEL, changed
from qbisect.horizon.proof import Measured
from qbisect.horizon.rewriting import REWRITTEN_MODEL
from qbisect.intervals import interval, resampled
from qbisect.investigation import Contest, Investigation
from qbisect.moves import plan_of
from qbisect.overrides import describe_overrides
from qbisect.premises import were_calibrated_on
from qbisect.twin import Plan
from qbisect.verdict import caveats, gap_closed, judge, remedy

FORMAT_VERSION = 1
WORST_SAMPLES = 8
CONCENTRATED = 0.5  # share of the error in the three worst culprits
Json = dict[str, Any]


def describe(found: Investigation) -> Json:
    case, study, job = found.case, found.study, found.case.job
    verdict, closed, budget = judge(found), gap_closed(found), _budget(found)
    overrides = describe_overrides(study.twin, found.plan, case.target)
    result = {
        "format_version": FORMAT_VERSION,
        "verdict": verdict.name,
        "summary": verdict.reason,
        "advice": list(verdict.advice),
        "notes": [*caveats(found), *found.notes, *_calibration_note(found)],
        "models": {
            "float": case.pair.float_path.name,
            "quantized": case.pair.quantized_path.name,
            "dialect": study.twin.dialect,
        },
        "alignment": asdict(study.twin.alignment),
        "target": case.target.name,
        "metric": {
            "name": job.metric.rpartition("/")[2],
            "unit": study.metric.unit,
            "goal": found.goal,
            "recover": job.recover if job.goal is None else None,
        },
        "verified": found.check.basis != "simulated",
        "scores": [*_scores(found, found.check, "holdout"), *_scores(found, found.search, "search")],
        "gap_closed": closed
        and {"value": closed[0], "interval": closed[1], "basis": found.check.basis, "samples": "holdout"},
        "parts": _parts(found),
        "culprits": _culprits(found),
        "budget": budget,
        "plan": _size(found, found.plan, sum(move.cost for move in found.moves)),
        "overrides": overrides,
        "frontier": _frontier(found),
        "builds": [_build(found, build) for build in _builds(found)],
        "hb_config": _hb_config(found),
        "layers": portraits.layers(found),
        "bisection": _trees(found),
        "worst_samples": _worst_samples(found),
    }
    work = study.lab.work
    counts = {"probes": len(work.probes), "inferences": work.inferences, "reused": work.reused}
    return result | {
        "work": counts | {"workers": study.lab.pool.size, "nodes": dict(work.nodes), "batches": work.batches}
    }


def _scores(found: Investigation, contest: Contest, samples: str) -> list[Json]:
    metric = found.study.metric
    # "best" is worth a line only where it is neither the plan nor all int16.
    repeats = contest.probes.get("best") in (contest.probes.get(role) for role in ("plan", "all_int16", "int8"))
    return [
        {
            "model": role,
            "value": metric.score(contest.rows[role]),
            "interval": interval(resampled(metric, [contest.rows[role]])),
            "basis": contest.basis,
            "samples": samples,
            "count": len(contest.rows[role]),
        }
        for role in ("int8", "plan", "all_int16", *([] if repeats else ["best"]))
        if role in contest.rows
    ]


def _parts(found: Investigation) -> list[Json]:
    by_role = {role: rows.parts_db.tolist() for role, rows in found.check.rows.items() if role in ("int8", "plan")}
    return [
        {"part": part.label} | {f"{role}_db": values[index] for role, values in by_role.items()}
        for index, part in enumerate(found.study.scorer.parts)
    ]


def _budget(found: Investigation) -> Json | None:
    errors = {source: kind.root.error for source, kind in found.bisections.items()}
    if not sum(errors.values()):
        return None
    # What 16 bits leave is clipping, but for the culprits whose probes said otherwise.
    too_coarse = min(sum(culprit.error * culprit.left_in_16_bits for culprit in found.culprits), errors["clipping"])
    errors |= {"clipping": errors["clipping"] - too_coarse, "rounding": max(errors["rounding"], too_coarse)}
    shares = {name: error / sum(errors.values()) for name, error in errors.items()}
    top_three = sum(culprit.error for culprit in found.culprits[:3]) / portraits.total_error(found)
    return {
        "shares": shares,
        "top_three_share": top_three,
        "spread": "concentrated" if top_three >= CONCENTRATED else "spread",
    }


def _culprits(found: Investigation) -> list[Json]:
    histograms = portraits.histograms(found)
    return [
        {
            "node": culprit.node,
            "tensor": culprit.tensor,
            "share": culprit.error / portraits.total_error(found),
            "cause": culprit.cause,
            "remedy": remedy(found, culprit),
            "basis": "compiled" if culprit.cause == "compiler" else "simulated",
            "in_plan": culprit.slot in {*found.plan.grids, *found.plan.weights},
            "bits": culprit.grid and culprit.grid.bits,
            "range": culprit.grid and list(culprit.grid.bounds),
            "operands": [{"tensor": name, "range": list(seen)} for name, seen in culprit.operands.items()],
            "warnings": list(culprit.warnings),
            "histogram": histograms.get(culprit.slot or ""),
        }
        for culprit in found.culprits
    ]


def _size(found: Investigation, plan: Plan, cost: float) -> Json:
    """`cost` is given as a share of what all that the target can raise would cost."""
    twin = found.study.twin
    return {
        "quantizers": sum(not twin.by_slot[slot].constant for slot in plan.grids),
        "of": sum(not quantizer.constant for quantizer in twin.quantizers),
        "constants": sum(twin.by_slot[slot].constant for slot in plan.grids),
        "weights": len(plan.weights),
        "cost": cost / (found.full_cost or 1),
    }


def _frontier(found: Investigation) -> list[Json]:
    points = sorted(found.planner.points.values(), key=lambda point: point.cost) if found.planner else []
    return [
        _size(found, plan_of(point.moves), point.cost)
        | {
            "value": point.score,
            "basis": "simulated",
            "samples": "search",
            "chosen": plan_of(point.moves) == found.plan,
        }
        for point in points
    ]


def _builds(found: Investigation) -> list[Measured]:
    tried = [build for build in found.prover.builds if build.trial.moves != ()] if found.prover else []
    return [found.own, *tried] if found.own else []


def _build(found: Investigation, build: Measured) -> Json:
    moves, speed = build.trial.moves, build.trial.speed
    chosen = bool(moves) and build is found.proven
    return {
        "model": "all_int16" if moves is None else "plan" if chosen else "candidate" if moves else "int8",
        "quantizers": None if moves is None else _size(found, plan_of(moves), 0)["quantizers"],
        "value": build.score if build.probe else None,
        "basis": "compiled",
        "samples": "search",
        "optimize_level": build.trial.level,
        "latency_us": speed and speed.latency_us,
        "fps": speed and speed.latency_us and 1e6 / speed.latency_us,
        "ddr_bytes": speed and speed.ddr_bytes,
        "bpu_subgraphs": speed and speed.bpu_subgraphs,
        "objection": build.objection,
        "refused": list(build.refused),
        "spread": list(build.spread),
        "compiler_faults": [{"node": culprit.node, "warnings": list(culprit.warnings)} for culprit in build.culprits],
    }


def _hb_config(found: Investigation) -> str | None:
    """The user's config as it holds from the output folder, before the plan is merged in."""
    config = found.case.config
    if config and found.case.rewrite(found.plan):
        return changed(config.portable(), {(MODEL, "onnx_model"): REWRITTEN_MODEL})
    return config.portable() if config else None


def _trees(found: Investigation) -> Json:
    sources, twin = found.sources, found.study.twin
    if sources is None:
        return {}

    def tree(window: Window, names: list[str]) -> Json:
        ends = {"first": names[window.items[0]], "last": names[window.items[-1]]}
        children = [tree(child, names) for child in window.children]
        return {
            "start": window.items.start,
            "stop": window.items.stop,
            **ends,
            "error": window.error,
            "children": children,
        }

    names = {
        "rounding": [site.head.node for site in sources.raisable],
        "clipping": [site.head.node for site in twin.sites],
        "weights": [weight.node for weight in twin.weights],
        "compiler": found.units,
    }
    return {source: tree(kind.root, names[source]) for source, kind in found.bisections.items() if names[source]}


def _worst_samples(found: Investigation) -> list[Json]:
    study, rows = found.study, found.search.rows
    scores = {role: study.metric.scores(rows[role]) for role in ("int8", "plan") if role in rows}
    worst = np.lexsort((-study.metric.loss(rows["int8"]), scores["int8"]))[:WORST_SAMPLES].tolist()
    return [
        {"sample": study.samples.names[study.samples.search[index]], "basis": found.search.basis}
        | {role: float(each[index]) for role, each in scores.items()}
        for index in worst
    ]


def _calibration_note(found: Investigation) -> list[str]:
    job = found.case.job
    from_config = not job.samples and not job.holdout
    if not found.objection and (from_config or were_calibrated_on(found.study, found.study.samples.holdout)):
        how = "were" if from_config else "pass no range's end, so they were probably"
        return [f"The held-out samples {how} used in calibration. That hides clipping; give fresh ones with --holdout."]
    return []
