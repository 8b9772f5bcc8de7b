"""What the stages found, as the content of result.json."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from qbisect import schema
from qbisect.backends.overrides import describe_overrides, describe_ranges
from qbisect.diagnose.findings import Findings
from qbisect.diagnose.premises import were_calibrated_on
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.intervals import score_interval
from qbisect.inputs import Inputs
from qbisect.job.output_folder import REPORT
from qbisect.metrics.scoring import Rows
from qbisect.model.quant_model import Quantizer, QuantModel, Weight
from qbisect.remedies.protocol import Move, cost_of, recipe_of
from qbisect.report import layer_statistics
from qbisect.search.advice import advise, words_for
from qbisect.search.baseline import Baseline
from qbisect.search.goal import Goal
from qbisect.search.plan import Plan, level_of
from qbisect.search.trials import Trial
from qbisect.search.verdict import Verdict, caveats, gap_closed
from qbisect.wording import tr

WORST_SAMPLES = 8
CONCENTRATED = 0.5  # share of the error in the three worst culprits


def describe(
    inputs: Inputs, baseline: Baseline, findings: Findings, plan: Plan, verdict: Verdict, models: Sequence[str]
) -> schema.Result:
    job, pair, backend, evaluator = inputs.job, inputs.pair, inputs.backend, findings.evaluator
    full_cost = sum(group.cost for group in backend.int16_options(plan.quant)) or 1
    notes = [*caveats(inputs, evaluator, plan), *inputs.notes, *evaluator.notes, *baseline.notes]
    return schema.Result(
        format_version=schema.FORMAT_VERSION,
        verdict=verdict.name,
        summary=verdict.reason,
        advice=list(verdict.advice),
        notes=notes + ([] if baseline.objection else _calibration_note(inputs, evaluator)),
        models=schema.Models(
            float=pair.float_path.name, quantized=pair.quantized_path.name, dialect=pair.quant.dialect
        ),
        alignment=schema.Alignment(**asdict(pair.quant.alignment)),
        target=backend.name,
        lang=job.lang,
        metric=schema.Metric(
            name=job.metric.rpartition("/")[2],
            unit=evaluator.metric.unit,
            goal=level_of(Goal(job, evaluator), plan.held_out),
            recover=job.recover if job.goal is None else None,
            max_latency=job.max_latency,
        ),
        verified=plan.basis != "simulated",
        scores=[
            *_scores(evaluator, plan, plan.held_out, "holdout"),
            *_scores(evaluator, plan, plan.searched, "search"),
        ],
        gap_closed=gap_closed(evaluator, plan),
        parts=_parts(evaluator, plan),
        culprits=_culprits(inputs, findings, plan),
        budget=_budget(findings),
        plan=_size(plan.quant, plan.moves, full_cost),
        overrides=describe_overrides(plan.quant, plan.recipe),
        ranges=describe_ranges(plan.quant, plan.recipe) if plan.fitted else [],
        changes=_changes(plan),
        frontier=_frontier(plan, full_cost),
        builds=[_build(plan, trial) for trial in plan.builds],
        hb_config=backend.hb_config(plan.quant, plan.recipe) or (inputs.config.portable() if inputs.config else None),
        layers=layer_statistics.layers(findings, plan.recipe),
        bisection=dict(findings.trees),
        worst_samples=_worst_samples(evaluator, plan),
        work=_work(evaluator.executor),
        speed=list(plan.speed),
        files=[backend.file, *models, REPORT],
    )


def _scores(
    evaluator: Evaluator, plan: Plan, rows: Mapping[schema.Role, Rows], samples: schema.SampleSet
) -> list[schema.Score]:
    probes = {role: trial.artefact.probe for role, trial in plan.roles.items()}
    # "best" is worth a line only where it is none of the others.
    repeats = list(probes.values()).count(probes.get("best")) > 1
    order: list[schema.Role] = ["int8", "plan", "all_int16", "best"]
    return [
        schema.Score(
            model=role,
            value=evaluator.metric.score(rows[role]),
            interval=score_interval(evaluator.metric, rows[role]),
            basis=plan.basis,
            samples=samples,
            count=len(rows[role]),
        )
        for role in order[: -1 if repeats else None]
        if role in rows
    ]


def _parts(evaluator: Evaluator, plan: Plan) -> list[schema.Part]:
    by_role = {role: rows.parts_db.tolist() for role, rows in plan.held_out.items() if role in ("int8", "plan")}
    return [
        schema.Part(part=part.label, **{f"{role}_db": values[index] for role, values in by_role.items()})
        for index, part in enumerate(evaluator.scorer.parts)
    ]


def _budget(findings: Findings) -> schema.Budget | None:
    errors = dict.fromkeys(("rounding", "clipping", "weights"), 0.0)
    errors |= {source: tree.error for source, tree in findings.trees.items()}
    if not sum(errors.values()):
        return None
    # What 16 bits leave is clipping, but for the culprits whose probes said otherwise.
    too_coarse = min(sum(culprit.error * culprit.left_in_16_bits for culprit in findings.culprits), errors["clipping"])
    errors |= {"clipping": errors["clipping"] - too_coarse, "rounding": max(errors["rounding"], too_coarse)}
    top_three = sum(culprit.error for culprit in findings.culprits[:3]) / findings.total_error
    return schema.Budget(
        shares={name: error / sum(errors.values()) for name, error in errors.items()},
        top_three_share=top_three,
        spread="concentrated" if top_three >= CONCENTRATED else "spread",
    )


def _culprits(inputs: Inputs, findings: Findings, plan: Plan) -> list[schema.Culprit]:
    histograms, refused = (
        layer_statistics.histograms(findings),
        plan.roles.get("plan", plan.roles["int8"]).artefact.refused,
    )
    return [
        schema.Culprit(
            node=culprit.node,
            tensor=culprit.tensor,
            share=culprit.error / findings.total_error,
            cause=culprit.cause,
            remedy=advise(inputs, plan, culprit),
            basis=culprit.basis,
            in_plan=culprit.tensor_id in plan.changes.tensor_ids and culprit.tensor not in refused,
            bits=culprit.qparams.bits if culprit.qparams else None,
            range=culprit.qparams.bounds if culprit.qparams and np.isfinite(culprit.qparams.bounds).all() else None,
            operands=[schema.Operand(tensor=name, range=seen) for name, seen in culprit.operands.items()],
            warnings=list(culprit.warnings),
            histogram=histograms.get(culprit.tensor_id or "") if culprit.qparams else None,
        )
        for culprit in findings.culprits
    ]


def _changes(plan: Plan) -> list[schema.Change]:
    nodes: dict[str, dict[str, None]] = {}
    tensors: list[Quantizer | Weight] = [*plan.quant.quantizers, *plan.quant.weights, *plan.quant.mended]
    changes = plan.changes
    for each in tensors:
        for remedy in changes.remedies(each.tensor_id):
            nodes.setdefault(remedy, {})[each.node] = None
    return [schema.Change(remedy=r, nodes=list(names), text=words_for(r)) for r, names in nodes.items() if r != "int16"]


def _size(quant: QuantModel, moves: Sequence[Move], full_cost: float) -> schema.Size:
    raised = recipe_of(moves).bits
    return schema.Size(
        quantizers=sum(q.tensor_id in raised and not q.constant for q in quant.quantizers),
        of=sum(not quantizer.constant for quantizer in quant.quantizers),
        constants=sum(q.tensor_id in raised and q.constant for q in quant.quantizers),
        weights=sum(weight.tensor_id in raised for weight in quant.weights),
        cost=cost_of(moves) / full_cost,
    )


def _frontier(plan: Plan, full_cost: float) -> list[schema.FrontierPoint]:
    return [
        schema.FrontierPoint(
            **dict(_size(plan.quant, point.moves, full_cost)),
            value=point.score,
            basis="simulated",
            samples="search",
            chosen=set(point.moves) == set(plan.moves),
        )
        for point in plan.frontier
    ]


def _build(plan: Plan, trial: Trial) -> schema.Build:
    moves, artefact, speed = trial.moves, trial.artefact, trial.artefact.speed
    changed = trial is not plan.builds[0]
    chosen = changed and trial is plan.roles.get("plan")
    return schema.Build(
        model="all_int16" if moves is None else "plan" if chosen else "candidate" if changed else "int8",
        quantizers=None if moves is None else _size(plan.quant, moves, 1).quantizers,
        value=trial.score if trial.rows else None,
        basis="compiled",
        samples="search",
        optimize_level=speed.level if speed else None,
        latency_us=speed.latency_us if speed else None,
        fps=speed.latency_us and 1e6 / speed.latency_us if speed else None,
        ddr_bytes=speed.ddr_bytes if speed else None,
        bpu_subgraphs=speed.subgraphs if speed else None,
        objection=artefact.objection,
        refused=list(artefact.refused),
        spread=list(artefact.spread),
        compiler_faults=[schema.CompilerFault(node=c.node, warnings=list(c.warnings)) for c in trial.faults.culprits],
    )


def _worst_samples(evaluator: Evaluator, plan: Plan) -> list[schema.WorstSample]:
    rows, samples = plan.searched, evaluator.samples
    scores = {str(role): evaluator.metric.scores(each) for role, each in rows.items() if role in ("int8", "plan")}
    worst = np.lexsort((-evaluator.metric.loss(rows["int8"]), scores["int8"]))[:WORST_SAMPLES].tolist()
    return [
        schema.WorstSample(
            sample=samples.names[samples.search[index]],
            basis=plan.basis,
            **{role: float(each[index]) for role, each in scores.items()},
        )
        for index in worst
    ]


def _work(executor: CachedExecutor) -> schema.Work:
    work = executor.work
    return schema.Work(
        probes=len(work.probes),
        inferences=work.inferences,
        reused=work.reused,
        workers=executor.pool.size,
        nodes=dict(work.nodes),
        batches=[schema.Batch(**batch) for batch in work.batches],
    )


def _calibration_note(inputs: Inputs, evaluator: Evaluator) -> list[str]:
    remedy = tr("That hides clipping; give fresh ones with --holdout.")
    if not inputs.job.samples and not inputs.job.holdout:
        return [tr("The held-out samples were used in calibration. {remedy}", remedy=remedy)]
    if were_calibrated_on(evaluator, evaluator.samples.holdout):
        return [tr("No held-out sample is clipped, so they were probably used in calibration. {remedy}", remedy=remedy)]
    return []
