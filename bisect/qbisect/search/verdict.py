"""The verdict on a plan, and what to do about it."""

from collections.abc import Iterator
from dataclasses import dataclass

from qbisect import schema
from qbisect.search.advice import advise
from qbisect.search.examination import Shortfall, in_words, shown
from qbisect.search.objective import ShareGoal
from qbisect.search.plan import Plan
from qbisect.wording import tr

TOLD = 2  # culprits, in the advice


@dataclass(frozen=True)
class Verdict:
    name: schema.Verdict
    ship: schema.Ship
    reason: str
    advice: tuple[str, ...] = ()
    falls_short: bool = False  # of the goal, as measured


def judge(plan: Plan) -> Verdict:
    baseline, job, backend = plan.baseline, plan.inputs.job, plan.inputs.backend
    if baseline.objection:
        return Verdict("not_quantization", "no", baseline.objection.finding, (baseline.objection.remedy,))
    if baseline.doubt:
        lack = tr("This run cannot show that a model is good. {finding}", finding=baseline.doubt.finding)
        return Verdict("out_of_reach", "not_yet", lack, (baseline.doubt.remedy,))
    worst = plan.search.findings.culprits[:TOLD]
    stories = {culprit.tensor_id: f"{culprit.node}: {advise(plan, culprit)}" for culprit in worst}
    if shortfall := None if plan.healthy else _shortfall(plan):
        reason = " ".join([_subject(plan, shortfall), shortfall.reason, *_about_the_search(plan)])
        advice = (*filter(None, [shortfall.remedy]), *_ways_on(plan), *stories.values())
        return Verdict("out_of_reach", "not_yet" if shortfall.is_open else "no", reason, advice, falls_short=True)

    name: schema.Verdict = "fixed" if plan.trial.changes else "healthy"
    reason = " ".join([_success(plan), plan.toolchain.what_ran(), *_failed_builds(plan)])
    left_out = tuple(story for tensor_id, story in stories.items() if tensor_id not in plan.trial.changes.tensor_ids)
    if plan.toolchain.proves:
        return Verdict(name, "yes", reason, left_out if name == "fixed" else _elsewhere())
    # It stays a success only for a user who asked for no more than a simulation.
    return Verdict(name if job.builds == 0 else "out_of_reach", "not_yet", reason, (backend.how_to_prove(), *left_out))


def _shortfall(plan: Plan) -> Shortfall | None:
    trial, job, standings = plan.trial, plan.inputs.job, plan.search.standings
    if trial.artefact.is_fallback:
        return Shortfall(trial.artefact.objection or "")
    if plan.search.limit.is_too_slow(trial) and job.max_latency:
        return Shortfall(tr("No build is within --max-latency {limit}.", limit=job.max_latency))
    if trial.artefact.objection:
        return Shortfall(tr("It cannot be recommended: {reason}.", reason=trial.artefact.objection))
    if plan.inputs.kept_in_float and not trial.changes:
        return Shortfall(tr("It quantizes nodes that --keep-float names."))
    if isinstance(standings.objective, ShareGoal) and (short := _of_a_share(plan)):
        return short
    return plan.examination.shortfall(trial, plan.roles)


def _of_a_share(plan: Plan) -> Shortfall | None:
    """A share of the gap means something only beside a best plan that was built, and is of use."""
    if "best" not in plan.roles:
        return Shortfall(tr("It scores {score}, which is not healthy.", score=_score(plan, "plan")))
    if plan.search.standings.gains_too_little or not plan.trial.changes:
        scores = {"int8": _score(plan, "int8"), "most": _score(plan, "best")}
        return Shortfall(
            tr("The remedies do not fix this model: it scores {int8}, and at most {most} with them.", **scores)
        )
    if plan.search.out_of_time or any(trial.artefact.error for trial in plan.search.trials.made):
        return Shortfall(tr("The most accurate plan was not measured, so the gap is not known."), is_open=True)
    return None


def _subject(plan: Plan, shortfall: Shortfall) -> str:
    if plan.trial.artefact.is_fallback:
        return tr("Float is the answer: mixed.onnx is the float model.")
    if shortfall.is_open:
        return tr("The plan is not proven.") if plan.trial.changes else tr("Your model is not proven.")
    if plan.inputs.user_moves:
        return tr("Your plan falls short.")
    if plan.trial.changes:
        return tr("The best plan falls short.")
    if "plan" not in plan.roles:
        return tr("Your model falls short, and no remedy was tried.")
    return tr("Your model falls short, and no plan is better.")


def _about_the_search(plan: Plan) -> Iterator[str]:
    yield from _failed_builds(plan)
    if plan.search.out_of_time:
        yield tr("The time ran out before the search ended.")
    slower = (trial for trial in plan.search.trials.made if plan.search.limit.is_too_slow(trial))
    if plan.inputs.job.max_latency and (limits := [plan.search.limit.needed_for(trial) for trial in slower]):
        yield tr("The next plan needs --max-latency {limit:g}x.", limit=min(limits))


def _failed_builds(plan: Plan) -> Iterator[str]:
    made = plan.search.trials.made
    if errors := [trial.artefact.error for trial in made if trial.artefact.error]:
        yield tr(
            "{failed} of {count} builds failed: {error}",
            failed=len(errors),
            count=len(made),
            error=errors[0].rstrip(".") + ".",
        )


def _ways_on(plan: Plan) -> Iterator[str]:
    search = plan.search
    if any(trial.artefact.error for trial in search.trials.made):
        yield tr("A failed build is most likely a fault of qbisect. Please report it, with result.json.")
    if search.out_of_time:
        yield tr("Run the same command with a longer --time-limit. It goes on from here.")
    elif plan.toolchain.budget < 1 and search.trials.made:
        yield tr("Run the same command with more --builds. It goes on from here.")
    if not plan.inputs.rounds:
        yield tr("Run without --remedies none to get a plan.")


def _success(plan: Plan) -> str:
    trial, job, metric = plan.trial, plan.inputs.job, plan.evaluator.metric
    if job.goal_is_drop:
        drop = in_words(plan.examination.drop(trial))
        return f"{tr('The plan meets the goal.') if trial.changes else tr('The model needs no change.')} {drop}"
    if not trial.changes:
        return tr(
            "The {metric} score is {int8}. The model needs no change.", metric=metric.name, int8=_score(plan, "int8")
        )
    scores = {"metric": metric.name, "int8": _score(plan, "int8"), "plan": _score(plan, "plan")}
    return tr("The plan takes the {metric} score from {int8} to {plan}.", **scores)


def _elsewhere() -> tuple[str, ...]:
    return (
        tr(
            "If accuracy is lost on the device, the loss lies outside these files. Compare the device's input "
            "with a sample: colour order, layout, resize, mean and scale. Then check how its outputs are decoded."
        ),
        tr("Run again with samples on which the device fails."),
    )


def _score(plan: Plan, role: schema.Role) -> str:
    metric = plan.evaluator.metric
    return shown(metric, metric.score(plan.held_out.get(role, plan.held_out["int8"])))
