"""The verdict on a plan."""

from dataclasses import dataclass

import numpy as np

from qbisect import schema
from qbisect.backends.overrides import describe_overrides
from qbisect.diagnose.findings import Findings
from qbisect.errors import listing
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.intervals import interval, resampled
from qbisect.inputs import Inputs
from qbisect.search.advice import DOMINANT, advise, is_cured
from qbisect.search.baseline import Baseline
from qbisect.search.goal import Goal
from qbisect.search.plan import Plan, lack_of, level_of, misses_in_search
from qbisect.search.trials import is_too_slow
from qbisect.wording import figure, tr

NO_GAIN = 0.8  # of the loss left: under 1 dB
TOLD = 2  # culprits, in the advice


@dataclass(frozen=True)
class Verdict:
    name: schema.Verdict
    reason: str
    advice: tuple[str, ...] = ()
    by_held_out: bool = False  # whether the plan failed on the held-out samples alone


def judge(inputs: Inputs, baseline: Baseline, findings: Findings, plan: Plan) -> Verdict:
    evaluator, worst, goal = findings.evaluator, findings.culprits[:TOLD], Goal(inputs.job, findings.evaluator)
    if baseline.objection:
        return Verdict("not_quantization", baseline.objection.finding, (baseline.objection.remedy,))
    if baseline.doubt:
        lack = tr("This run cannot show that a model is good. {finding}", finding=baseline.doubt.finding)
        return Verdict("out_of_reach", lack, (baseline.doubt.remedy,))
    if baseline.healthy:
        return _healthy(evaluator, plan)
    stories = {culprit.tensor_id: f"{culprit.node}: {advise(inputs, plan, culprit)}" for culprit in worst}
    if any(rows.get("plan", rows["int8"]).ruined.any() for rows in (plan.searched, plan.held_out)):
        ruin = tr("For some samples the model gives NaN, infinity or an output of the wrong shape.")
        return Verdict("out_of_reach", ruin, (*stories.values(),))
    if reason := _shortfall(inputs, findings, plan):
        return Verdict("out_of_reach", reason, (*stories.values(),))
    if reason := _held_out_shortfall(goal, plan):
        more = tr("Run again with more samples, and with some like the held-out ones among --samples.")
        return Verdict("out_of_reach", reason, (more, *stories.values()), by_held_out=True)
    scores = {
        "metric": evaluator.metric.name,
        "int8": _shown(evaluator, plan, "int8"),
        "plan": _shown(evaluator, plan, "plan"),
    }
    reason = tr("The plan takes the {metric} score from {int8} to {plan}.", **scores)
    if not lack_of(goal, plan.held_out, "int8") and lack_of(goal, plan.searched, "int8"):
        lowest = figure(evaluator.metric.score(plan.searched["int8"]), evaluator.metric.unit)
        reason += " " + tr("Your model missed the goal on the search's samples, at {score}.", score=lowest)
    left_out = tuple(story for tensor_id, story in stories.items() if tensor_id not in plan.changes.tensor_ids)
    return Verdict("fixed", _qualified(reason, plan), left_out)


def gap_closed(evaluator: Evaluator, plan: Plan) -> schema.Estimate | None:
    """On the held-out samples."""
    if "best" not in plan.held_out:
        return None
    models = [plan.held_out["int8"], plan.held_out["plan"], plan.held_out["best"]]
    int8, planned, best = map(evaluator.metric.score, models)
    draws = resampled(evaluator.metric, models)
    draws = draws[:, draws[2] > draws[0]]
    if best <= int8 or not draws.size:
        return None
    spread = interval((draws[1] - draws[0]) / (draws[2] - draws[0]))
    return schema.Estimate(value=(planned - int8) / (best - int8), interval=spread, basis=plan.basis, samples="holdout")


def caveats(inputs: Inputs, evaluator: Evaluator, plan: Plan) -> list[str]:
    notes, rows, backend = [], plan.held_out.get("plan", plan.held_out["int8"]), inputs.backend
    if plan.changes and plan.basis == "simulated":
        notes.append(
            tr(
                "This plan is UNVERIFIED: it was simulated, never compiled. With int16 the integer model can come out "
                "far worse than simulated, even worse than int8, and the build log does not show it. Run again with "
                "--hb-config and --toolchain."
            )
        )
    if evaluator.metric.name in ("sqnr", "cosine") and rows.parts_db.min() < 6 < np.ptp(rows.parts_db):
        part, db = evaluator.scorer.parts[int(rows.parts_db.argmin())].label, figure(rows.parts_db.min(), "dB")
        notes.append(tr("This metric hides a ruined part: {part} has {db}. Try --metric auto.", part=part, db=db))
    if "plan" in plan.searched and (luck := Goal(inputs.job, evaluator).luck(plan.searched["plan"], rows)):
        notes.append(f"{luck.finding} {luck.remedy}")
    if plan.peeked and plan.changes:
        notes.append(
            tr(
                "An earlier plan missed the goal on the held-out samples, and this one was made after that. So its "
                "score is no longer held out. For a clean check, run again with other samples as --holdout."
            )
        )
    hb_config = backend.hb_config(plan.quant, plan.recipe)
    if omitted := backend.omits(
        schema.Prescription(overrides=describe_overrides(plan.quant, plan.recipe), hb_config=hb_config)
    ):
        names = listing((f"{override.tensor} ({override.remedy})" for override in omitted), 4)
        notes.append(tr("{file} cannot express this part of the plan: {names}.", file=backend.file, names=names))
    return [*notes, *backend.caveats(plan.quant, plan.recipe), *plan.notes]


def _healthy(evaluator: Evaluator, plan: Plan) -> Verdict:
    advice = [
        tr(
            "If accuracy is lost on the device, the loss lies outside these files. Compare the device's input "
            "with a sample: colour order, layout, resize, mean and scale. Then check how its outputs are decoded."
        ),
        tr("Run again with samples on which the device fails, and with a metric of the task."),
    ]
    if plan.basis == "simulated":
        advice.append(tr("Run again with --toolchain: only the calibrated model was measured."))
    score = {"metric": evaluator.metric.name, "int8": _shown(evaluator, plan, "int8")}
    reason = tr("The {metric} score is {int8}. The model needs no change.", **score)
    return Verdict("healthy", _qualified(reason, plan), tuple(advice))


def _qualified(reason: str, plan: Plan) -> str:
    return (
        tr("{reason} That is simulated: nothing was compiled.", reason=reason) if plan.basis == "simulated" else reason
    )


def _shortfall(inputs: Inputs, findings: Findings, plan: Plan) -> str | None:
    """Why the plan is no fix, by the search's samples."""
    evaluator, rows, job = findings.evaluator, plan.searched, inputs.job
    goal, int8, unit = Goal(job, evaluator), _shown(evaluator, plan, "int8"), evaluator.metric.unit
    trial = plan.roles.get("plan", plan.roles["int8"])
    if is_too_slow(job, trial, plan.roles["int8"]):
        return tr("No build is within --max-latency {limit}.", limit=job.max_latency)
    if "plan" not in rows:
        worst = figure(min(map(evaluator.metric.score, (rows["int8"], plan.held_out["int8"]))), unit)
        if job.goal is None:
            return tr("The model scores {score}, which is not healthy. No remedy was tried.", score=worst)
        return tr(
            "The model scores {score}, under the goal of {goal}. No remedy was tried.",
            score=worst,
            goal=figure(job.goal, unit),
        )
    level = figure(level_of(goal, rows), unit)
    if inputs.user_moves and trial.artefact.objection:
        return tr("Your plan cannot be recommended: {reason}.", reason=trial.artefact.objection)
    if inputs.user_moves:
        return _own_shortfall(goal, plan)
    if lack_of(goal, rows, "best") and lack_of(goal, rows):
        most = figure(plan.roles["best"].score, unit)
        return tr("The remedies cannot reach the goal of {goal}: the most is {most}.", goal=level, most=most)
    if misses_in_search(goal, plan):
        return tr("No plan that can be recommended met the goal of {goal} within --builds.", goal=level)
    if job.goal is not None or goal.suffices(rows["plan"]):
        return None
    left = evaluator.share(rows["best"]) / (evaluator.share(rows["int8"]) or 1)
    uncured = any(c.error >= DOMINANT and not is_cured(plan, c) for c in findings.culprits[:1])
    if not plan.changes or left > NO_GAIN or (left > DOMINANT and uncured):
        most = _shown(evaluator, plan, "best")
        return tr(
            "The remedies do not fix this model: it scores {int8}, and at most {most} with them.", int8=int8, most=most
        )
    if trial.score < evaluator.metric.broken:
        return tr("Even with the plan the model is plainly broken, at {plan}.", plan=_shown(evaluator, plan, "plan"))
    return None


def _own_shortfall(goal: Goal, plan: Plan) -> str | None:
    """No search found the best there is, so a plan must meet a given goal, or else be healthy."""
    metric, both = goal.evaluator.metric, (plan.searched["plan"], plan.held_out["plan"])
    if all(map(goal.suffices, both)):
        return None
    score = figure(min(map(metric.score, both)), metric.unit)
    if goal.job.goal is None:
        return tr("Your plan scores {score}, which is not healthy.", score=score)
    return tr(
        "Your plan scores {score}, under the goal of {goal}.", score=score, goal=figure(goal.job.goal, metric.unit)
    )


def _held_out_shortfall(goal: Goal, plan: Plan) -> str | None:
    evaluator, rows = goal.evaluator, plan.held_out
    if plan.changes and goal.suffices(rows["plan"]):
        return None
    score, shown = evaluator.metric.score(rows["plan"]), _shown(evaluator, plan, "plan")
    if not plan.changes:
        return tr("The model is sound on the search's samples, but scores {score} held out.", score=shown)
    no_gain = evaluator.metric.loss(rows["plan"]).sum() > evaluator.metric.loss(rows["int8"]).sum()
    if lack_of(goal, rows) or no_gain:
        return tr("The plan meets the goal in the search, but not on held-out samples: {score}.", score=shown)
    if score < evaluator.metric.broken:
        return tr("Even with the plan the model is plainly broken, at {plan}.", plan=shown)
    return None


def _shown(evaluator: Evaluator, plan: Plan, role: schema.Role) -> str:
    return figure(evaluator.metric.score(plan.held_out[role]), evaluator.metric.unit)
