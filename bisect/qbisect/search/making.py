"""From findings to a plan: propose, simulate, build, and check on held-out samples."""

from collections.abc import Callable
from dataclasses import replace

from qbisect import schema
from qbisect.backends.protocols import Toolchain
from qbisect.diagnose.findings import Findings
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.job.output_folder import FITTED
from qbisect.job.progress import BUILDING, PLANNING
from qbisect.model.fitted import fitted_float
from qbisect.remedies.protocol import Move, recipe_of
from qbisect.remedies.refitting import Refitting
from qbisect.remedies.settings import Settings
from qbisect.search.aiming import aiming_higher
from qbisect.search.builds import Builds
from qbisect.search.choose import Planner, Point
from qbisect.search.climb import Climber
from qbisect.search.goal import Goal
from qbisect.search.ladder import Ladder
from qbisect.search.plan import Plan
from qbisect.search.prove import Prover
from qbisect.search.repair import repair
from qbisect.search.trials import Trial, simulating
from qbisect.wording import tr


def make_plan(inputs: Inputs, findings: Findings, toolchain: Toolchain, given: Trial) -> Plan:
    unrepaired, backend, progress = findings.evaluator, inputs.backend, findings.evaluator.executor.progress
    progress.enter(PLANNING)
    findings = repair(inputs, findings, toolchain)
    if any(isinstance(r, Refitting) for r in inputs.remedies) and backend.takes_new_weights(findings.evaluator.quant):
        plan = _with_new_weights(inputs, findings, unrepaired, toolchain, given)
        tried = plan.builds[1:]
        if not tried or any(trial.rows for trial in tried) or len(tried) >= toolchain.budget:
            return plan
        toolchain.budget -= len(tried)  # it builds no model with new weights, but may build the user's with int16
    if any(isinstance(remedy, Settings) for remedy in inputs.remedies):
        findings = replace(
            findings, evaluator=replace(findings.evaluator, quant=toolchain.recalibrated(findings.evaluator.quant))
        )
    evaluator, goal = findings.evaluator, Goal(inputs.job, findings.evaluator)
    moves = [move for remedy in inputs.remedies for move in remedy.propose(findings, backend)]
    planner = Planner(evaluator, moves, backend.most_groups)
    start = (toolchain.faithful and (given.guarded or given).rows) or unrepaired.int8
    first = planner.cheapest(goal.aim(start, planner.ceiling.score)).moves

    progress.enter(BUILDING)
    shown: tuple[Trial, ...] = (given,) * (toolchain.basis == "compiled")
    if first and not toolchain.budget:
        toolchain, given = simulating(unrepaired, backend)
    builds = Builds(evaluator, toolchain, backend, given, planner.moves)
    plan = _proven(goal, planner, builds, first)
    if toolchain.basis == "compiled":
        shown = (builds.given, *(trial for trial in builds.trials if trial.moves != () or evaluator.quant.applied))
    frontier = tuple(sorted(planner.points.values(), key=lambda point: point.cost))
    plan = replace(plan, frontier=frontier, builds=shown, banned=recipe_of(builds.banned))
    if inputs.job.goal is None and 0 < len(builds.trials) == toolchain.budget < 3:
        note = tr("Too few builds were allowed to learn the best that int16 can do, so the goal may be too low.")
        plan = replace(plan, notes=(note,))
    return _never_worse(unrepaired, plan)


def _with_new_weights(
    inputs: Inputs, findings: Findings, evaluator: Evaluator, toolchain: Toolchain, given: Trial
) -> Plan:
    if not toolchain.budget:
        toolchain, given = simulating(evaluator, inputs.backend)
    ladder = Ladder(inputs, findings, evaluator)
    climber = Climber(inputs, evaluator, ladder, toolchain, given)

    def prove(aim_for: Callable[[float], float]) -> dict[schema.Role, Trial]:
        return {"plan": climber.prove(aim_for), "int8": climber.given, "best": climber.best}

    plan = aiming_higher(Goal(inputs.job, evaluator), toolchain, given, prove, knows_best=lambda: climber.knows_best)
    points = (Point(rung.moves, evaluator.metric.score(rung.rows)) for rung in ladder.rungs.values())
    plan = replace(
        plan,
        quant=plan.roles["plan"].quant or evaluator.quant,
        frontier=tuple(sorted(points, key=lambda point: point.cost)),
        builds=(climber.given, *climber.trials) * (toolchain.basis == "compiled"),
        banned=recipe_of(ladder.banned),
    )
    return _with_float_model(inputs, _never_worse(evaluator, plan))


def _with_float_model(inputs: Inputs, plan: Plan) -> Plan:
    if not (plan.quant.is_qdq and any(each.is_record for each in plan.quant.applied.formats)):
        return plan
    if fitted := fitted_float(inputs.pair, plan.quant):
        note = tr(
            "The plan changes weights or ranges. So {file} is for {model}, and not for your own float model.",
            file=inputs.backend.file,
            model=FITTED,
        )
        return replace(plan, fitted=fitted.SerializeToString(), notes=(*plan.notes, note))
    note = tr(
        "The plan changes weights or ranges that only mixed.onnx holds. Ship that file: quantizing again with "
        "{file} does not give it.",
        file=inputs.backend.file,
    )
    return replace(plan, notes=(*plan.notes, note))


def _proven(goal: Goal, planner: Planner, builds: Builds, first: tuple[Move, ...]) -> Plan:
    prover, toolchain = Prover(goal.job, planner, builds), builds.toolchain

    def prove(aim_for: Callable[[float], float]) -> dict[schema.Role, Trial]:
        proven = prover.prove(first, aim_for)
        roles: dict[schema.Role, Trial] = {"int8": builds.given, "plan": proven, "best": prover.best}
        if (all_int16 := builds.of(None)) and all_int16.rows:
            roles["all_int16"] = all_int16
        return roles

    def lengthen(short: float, more: float) -> None:
        nonlocal first
        if toolchain.faithful:
            first = planner.extended(first, short, more)

    return aiming_higher(goal, toolchain, builds.given, prove, lengthen)


def _never_worse(unrepaired: Evaluator, plan: Plan) -> Plan:
    score, notes = unrepaired.metric.score, plan.notes
    if score(plan.held_out["plan"]) < score(plan.held_out["int8"]):
        notes += (
            tr("The best plan measured worse than your model on the held-out samples, so it is not recommended."),
        )
    elif plan.roles["plan"].artefact.probe != plan.roles["int8"].artefact.probe:
        return plan
    roles, held_out = {**plan.roles, "plan": plan.roles["int8"]}, {**plan.held_out, "plan": plan.held_out["int8"]}
    return replace(plan, quant=unrepaired.quant, roles=roles, held_out=held_out, notes=notes)
