"""What the stages found, as the content of result.json."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from qbisect import schema
from qbisect.backends.emit import omissions
from qbisect.backends.overrides import describe_overrides, describe_ranges, describe_weights
from qbisect.backends.protocols import Description
from qbisect.diagnose.findings import Findings
from qbisect.evaluate.accuracy import with_true_scores
from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.intervals import interval, resampled, score_interval
from qbisect.job.output_folder import FITTED, REPORT
from qbisect.metrics.scoring import Rows
from qbisect.model.quant_model import Quantizer, Weight
from qbisect.remedies.protocol import cost_of, recipe_of
from qbisect.report import layer_statistics
from qbisect.search.advice import advise
from qbisect.search.alternatives import alternatives
from qbisect.search.drops import deciding
from qbisect.search.objective import ShareGoal
from qbisect.search.plan import Plan
from qbisect.search.trials import Moves, Trial
from qbisect.search.verdict import Verdict

WORST_SAMPLES = 8
CONCENTRATED = 0.5  # share of the error in the three worst culprits


def describe(plan: Plan, verdict: Verdict, files: Sequence[str]) -> schema.Result:
    inputs, evaluator, trial, delivery = plan.inputs, plan.evaluator, plan.trial, plan.delivery
    job, pair, backend, findings = inputs.job, inputs.pair, inputs.backend, plan.search.findings
    described = delivery.description or Description(
        describe_overrides(trial.quant, trial.formats), _changes(plan), _size(plan, trial.moves)
    )
    config = delivery.config or backend.base_config(trial.quant, trial.formats) or inputs.source.base_config
    omitted = omissions(backend, schema.Prescription(overrides=described.overrides, hb_config=config))
    searched = {role: each.rows for role, each in plan.roles.items() if each.rows}
    is_share = isinstance(plan.search.standings.objective, ShareGoal)
    result = schema.Result(
        format_version=schema.FORMAT_VERSION,
        verdict=verdict.name,
        ship=verdict.ship,
        summary=verdict.reason,
        advice=list(verdict.advice),
        actions=list(delivery.actions),
        notes=[
            *omitted,
            *backend.caveats(trial.quant, trial.formats),
            *delivery.notes,
            *inputs.notes,
            *evaluator.notes,
            *plan.baseline.notes,
        ],
        models=schema.Models(
            float=pair.float_path.name, quantized=pair.quantized_path.name, dialect=pair.quant.dialect
        ),
        alignment=schema.Alignment(**asdict(pair.quant.alignment)),
        target=backend.name,
        lang=job.lang,
        metric=schema.Metric(
            name=job.metric.rpartition("/")[2],
            unit=evaluator.metric.unit,
            task=evaluator.metric.task,
            goal=(goal := plan.examination.goal(plan.roles)) and evaluator.metric.sign * goal,
            recover=job.recover if is_share else None,
            max_drop=job.max_drop if job.goal_is_drop else None,
            max_latency=job.max_latency,
            max_latency_us=plan.search.limit.limit_us,
        ),
        verified=plan.toolchain.proves,
        measured_on=plan.toolchain.what_ran(),
        drops=[] if plan.baseline.objection else _drops(plan),
        alternatives=alternatives(plan) if verdict.falls_short and "best" in plan.roles else [],
        scores=[*_scores(plan, plan.held_out, "holdout"), *_scores(plan, searched, "search")],
        gap_closed=_gap_closed(plan)
        if plan.search.standings.objective.needs_best or "all_int16" in plan.roles
        else None,
        parts=_parts(plan),
        culprits=_culprits(plan),
        budget=_budget(findings),
        plan=described.size,
        overrides=described.overrides,
        ranges=describe_ranges(trial.quant, trial.formats) if FITTED in files and trial.quant.is_qdq else [],
        weights=describe_weights(trial.quant),
        changes=described.changes,
        steps=[
            schema.Step(remedy=r, choice=c)
            for r, c in sorted((s.remedy, s.choice) for s in trial.recipe.steps if not s.formats)
        ],
        frontier=_frontier(plan),
        builds=_builds(plan),
        hb_config=config,
        config_is_whole=delivery.config_is_whole and not omitted,
        layers=layer_statistics.layers(findings, trial.formats),
        bisection=dict(findings.trees),
        worst_samples=_worst_samples(plan, searched),
        work=_work(evaluator.executor),
        speed=list(delivery.speed),
        files=[*dict.fromkeys([backend.file, *files, REPORT])],
        ship_files=list(delivery.ship),
    )
    if not inputs.truth:
        return result
    probes = {role: each.artefact.probe for role, each in plan.roles.items()}
    return with_true_scores(result, evaluator, inputs.truth, plan.toolchain.reference, probes)


def _drops(plan: Plan) -> list[schema.Drop]:
    """The model to ship has the figures that its verdict rests on. The user's model has the same samples beside it."""
    samples, described = plan.examination.tested_on(plan.trial), []
    roles: list[schema.Role] = ["int8", "plan"] if plan.trial.changes else ["int8"]
    tested: schema.TestSet = "search_and_holdout" if plan.trial.changes else "all"
    for role in roles:
        estimate, truth = plan.examination.judge.drops(plan.roles[role], samples)
        described += [
            schema.Drop(
                model=role,
                value=drop.value,
                interval=(drop.low, drop.high),
                source=drop.source,
                limited_by=plan.evaluator.metric.limiting(plan.held_out[role]) if drop is estimate else "",
                decides=drop is deciding(estimate, truth, plan.inputs.job.max_drop),
                count=drop.count,
                samples="holdout" if samples == plan.evaluator.samples.holdout else tested,
                basis=plan.toolchain.basis,
            )
            for drop in filter(None, (estimate, truth))
        ]
    return described


def _scores(plan: Plan, rows: Mapping[schema.Role, Rows], samples: schema.SampleSet) -> list[schema.Score]:
    probes, metric = {role: trial.artefact.probe for role, trial in plan.roles.items()}, plan.evaluator.metric
    # "best" is worth a line only where it is none of the others.
    repeats = list(probes.values()).count(probes.get("best")) > 1
    order: list[schema.Role] = ["int8", "plan", "all_int16", "best"]
    split = plan.evaluator.samples
    scenes = [split.scenes[sample] for sample in (split.holdout if samples == "holdout" else split.search)]
    return [
        schema.Score(
            model=role,
            value=metric.sign * metric.score(rows[role]),
            interval=_signed(metric.sign, *score_interval(metric, rows[role], scenes)),
            basis=plan.toolchain.basis,
            samples=samples,
            count=len(rows[role]),
        )
        for role in order[: -1 if repeats else None]
        if role in rows
    ]


def _signed(sign: int, low: float, high: float) -> schema.Bounds:
    return (low, high) if sign > 0 else (-high, -low)


def _gap_closed(plan: Plan) -> schema.Estimate | None:
    """On the held-out samples. It says nothing where the plan is the only one that was measured."""
    if "best" not in plan.roles or any(trial.artefact.error for trial in plan.search.trials.made):
        return None
    models, metric = [plan.held_out["int8"], plan.held_out["plan"], plan.held_out["best"]], plan.evaluator.metric
    int8, planned, best = map(metric.score, models)
    draws = resampled(metric, models)
    draws = draws[:, draws[2] > draws[0]]
    if best <= int8 or not draws.size or plan.inputs.job.wants_best:
        return None
    spread, basis = interval((draws[1] - draws[0]) / (draws[2] - draws[0])), plan.toolchain.basis
    return schema.Estimate(value=(planned - int8) / (best - int8), interval=spread, basis=basis, samples="holdout")


def _parts(plan: Plan) -> list[schema.Part]:
    by_role = {role: rows.parts_db.tolist() for role, rows in plan.held_out.items() if role in ("int8", "plan")}
    return [
        schema.Part(part=part.label, **{f"{role}_db": values[index] for role, values in by_role.items()})
        for index, part in enumerate(plan.evaluator.scorer.parts)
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


def _culprits(plan: Plan) -> list[schema.Culprit]:
    findings, trial = plan.search.findings, plan.trial
    histograms, changed = layer_statistics.histograms(findings), trial.changes.tensor_ids
    return [
        schema.Culprit(
            node=culprit.node,
            tensor=culprit.tensor,
            share=culprit.error / findings.total_error,
            cause=culprit.cause,
            remedy=advise(plan, culprit),
            basis=culprit.basis,
            in_plan=bool(plan.delivery.description)
            or (culprit.tensor_id in changed and culprit.tensor not in trial.artefact.refused),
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
    quant, changes, words = plan.trial.quant, plan.trial.changes, plan.inputs.backend.words
    tensors: list[Quantizer | Weight] = [*quant.quantizers, *quant.weights, *quant.mended]
    for each in tensors:
        for remedy in changes.remedies(each.tensor_id):
            nodes.setdefault(remedy, {})[each.node] = None
    return [schema.Change(remedy=r, nodes=list(names), text=words[r]) for r, names in nodes.items() if r != "int16"]


def _size(plan: Plan, moves: Moves) -> schema.Size:
    quant, raised = plan.trial.quant, recipe_of(moves).bits
    return schema.Size(
        quantizers=sum(q.tensor_id in raised and not q.constant for q in quant.quantizers),
        of=sum(not quantizer.constant for quantizer in quant.quantizers),
        constants=sum(q.tensor_id in raised and q.constant for q in quant.quantizers),
        weights=sum(weight.tensor_id in raised for weight in quant.weights),
        cost=cost_of(moves) / plan.inputs.backend.full_cost(quant),
    )


def _frontier(plan: Plan) -> list[schema.FrontierPoint]:
    """The plans that were estimated beside the chosen one."""
    ranking = plan.search.rankings.get(plan.trial.base) or next(reversed(plan.search.rankings.values()), None)
    points = sorted(ranking.points.values(), key=lambda point: cost_of(point[0])) if ranking else []
    return [
        schema.FrontierPoint(
            **dict(_size(plan, moves)),
            value=plan.evaluator.metric.sign * plan.evaluator.metric.score(rows),
            basis="simulated",
            samples="search",
            chosen=set(moves) == set(plan.trial.moves),
        )
        for moves, rows in points
        if plan.toolchain.simulates
    ]


def _builds(plan: Plan) -> list[schema.Build]:
    """Of a compiler. The user's own comes first."""
    trials = plan.search.trials
    made = filter(None, (trials.given, *trials.made, trials.all_int16))
    return [_build(plan, trial) for trial in made] if plan.toolchain.basis == "compiled" else []


def _build(plan: Plan, trial: Trial) -> schema.Build:
    artefact, speed, trials = trial.artefact, trial.artefact.speed, plan.search.trials
    is_all = trial is trials.all_int16
    return schema.Build(
        model="all_int16"
        if is_all
        else "int8"
        if trial is trials.given
        else "plan"
        if trial is plan.trial
        else "candidate",
        quantizers=None if is_all else _size(plan, trial.moves).quantizers,
        value=plan.evaluator.metric.sign * plan.evaluator.metric.score(trial.rows) if trial.rows else None,
        drop=plan.search.standings.drop(trial),
        basis="compiled",
        samples="search",
        optimize_level=speed.level if speed else None,
        latency_us=speed.latency_us if speed else None,
        fps=speed.latency_us and 1e6 / speed.latency_us if speed else None,
        ddr_bytes=speed.ddr_bytes if speed else None,
        bpu_subgraphs=speed.subgraphs if speed else None,
        objection=artefact.objection,
        error=artefact.error,
        refused=list(artefact.refused),
        spread=list(artefact.spread),
        compiler_faults=[schema.CompilerFault(node=c.node, warnings=list(c.warnings)) for c in trial.faults.culprits],
    )


def _worst_samples(plan: Plan, rows: Mapping[schema.Role, Rows]) -> list[schema.WorstSample]:
    metric, samples = plan.evaluator.metric, plan.evaluator.samples
    scores = {str(role): metric.scores(each) for role, each in rows.items() if role in ("int8", "plan")}
    worst = np.lexsort((-metric.loss(rows["int8"]), scores["int8"]))[:WORST_SAMPLES].tolist()
    return [
        schema.WorstSample(
            sample=samples.names[samples.search[index]],
            basis=plan.toolchain.basis,
            **{role: metric.sign * float(each[index]) for role, each in scores.items()},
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
