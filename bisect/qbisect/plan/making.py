"""From findings to a plan: propose, simulate, build, and check on held-out samples."""

from collections.abc import Callable
from dataclasses import replace

from qbisect import schema
from qbisect.diagnose.findings import Findings
from qbisect.inputs import Inputs
from qbisect.job.output_folder import FITTED
from qbisect.job.progress import BUILDING, PLANNING
from qbisect.measure.meter import Meter
from qbisect.plan.aiming import aiming_higher
from qbisect.plan.builds import Builds
from qbisect.plan.choose import Planner, Point
from qbisect.plan.climb import Climber
from qbisect.plan.goal import Goal
from qbisect.plan.ladder import Ladder
from qbisect.plan.plan import Plan
from qbisect.plan.prove import Prover
from qbisect.plan.repair import repair
from qbisect.plan.trials import Trial, simulating
from qbisect.remedies.protocol import Move, recipe_of
from qbisect.remedies.refitting import Refitting
from qbisect.remedies.settings import Settings
from qbisect.targets.protocols import Toolchain
from qbisect.twin.fitted import fitted_float
from qbisect.wording import tr


def make_plan(inputs: Inputs, findings: Findings, toolchain: Toolchain, given: Trial) -> Plan:
    unrepaired, target, progress = findings.meter, inputs.target, findings.meter.gate.progress
    progress.enter(PLANNING)
    findings = repair(inputs, findings, toolchain)
    if any(isinstance(r, Refitting) for r in inputs.remedies) and target.takes_new_weights(findings.meter.twin):
        plan = _with_new_weights(inputs, findings, unrepaired, toolchain, given)
        tried = plan.builds[1:]
        if not tried or any(trial.rows for trial in tried) or len(tried) >= toolchain.budget:
            return plan
        toolchain.budget -= len(tried)  # it builds no model with new weights, but may build the user's with int16
    if any(isinstance(remedy, Settings) for remedy in inputs.remedies):
        findings = replace(findings, meter=replace(findings.meter, twin=toolchain.recalibrated(findings.meter.twin)))
    meter, goal = findings.meter, Goal(inputs.job, findings.meter)
    moves = [move for remedy in inputs.remedies for move in remedy.propose(findings, target)]
    planner = Planner(meter, moves, target.most_groups)
    start = (toolchain.faithful and (given.guarded or given).rows) or unrepaired.int8
    first = planner.cheapest(goal.aim(start, planner.ceiling.score)).moves

    progress.enter(BUILDING)
    shown: tuple[Trial, ...] = (given,) * (toolchain.basis == "compiled")
    if first and not toolchain.budget:
        toolchain, given = simulating(unrepaired, target)
    builds = Builds(meter, toolchain, target, given, planner.moves)
    plan = _proven(goal, planner, builds, first)
    if toolchain.basis == "compiled":
        shown = (builds.given, *(trial for trial in builds.trials if trial.moves != () or meter.twin.applied))
    frontier = tuple(sorted(planner.points.values(), key=lambda point: point.cost))
    plan = replace(plan, frontier=frontier, builds=shown, banned=recipe_of(builds.banned))
    if inputs.job.goal is None and 0 < len(builds.trials) == toolchain.budget < 3:
        note = tr("Too few builds were allowed to learn the best that int16 can do, so the goal may be too low.")
        plan = replace(plan, notes=(note,))
    return _never_worse(unrepaired, plan)


def _with_new_weights(inputs: Inputs, findings: Findings, meter: Meter, toolchain: Toolchain, given: Trial) -> Plan:
    if not toolchain.budget:
        toolchain, given = simulating(meter, inputs.target)
    ladder = Ladder(inputs, findings, meter)
    climber = Climber(inputs, meter, ladder, toolchain, given)

    def prove(aim_for: Callable[[float], float]) -> dict[schema.Role, Trial]:
        return {"plan": climber.prove(aim_for), "int8": climber.given, "best": climber.best}

    plan = aiming_higher(Goal(inputs.job, meter), toolchain, given, prove, knows_best=lambda: climber.knows_best)
    points = (Point(rung.moves, meter.metric.score(rung.rows)) for rung in ladder.rungs.values())
    plan = replace(
        plan,
        twin=plan.roles["plan"].twin or meter.twin,
        frontier=tuple(sorted(points, key=lambda point: point.cost)),
        builds=(climber.given, *climber.trials) * (toolchain.basis == "compiled"),
        banned=recipe_of(ladder.banned),
    )
    return _with_float_model(inputs, _never_worse(meter, plan))


def _with_float_model(inputs: Inputs, plan: Plan) -> Plan:
    if not (plan.twin.is_qdq and any(each.is_record for each in plan.twin.applied.formats)):
        return plan
    if fitted := fitted_float(inputs.pair, plan.twin):
        note = tr(
            "The plan changes weights or ranges. So {file} is for {model}, and not for your own float model.",
            file=inputs.target.file,
            model=FITTED,
        )
        return replace(plan, fitted=fitted.SerializeToString(), notes=(*plan.notes, note))
    note = tr(
        "The plan changes weights or ranges that only mixed.onnx holds. Ship that file: quantizing again with "
        "{file} does not give it.",
        file=inputs.target.file,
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


def _never_worse(unrepaired: Meter, plan: Plan) -> Plan:
    score, notes = unrepaired.metric.score, plan.notes
    if score(plan.held_out["plan"]) < score(plan.held_out["int8"]):
        notes += (
            tr("The best plan measured worse than your model on the held-out samples, so it is not recommended."),
        )
    elif plan.roles["plan"].artefact.probe != plan.roles["int8"].artefact.probe:
        return plan
    roles, held_out = {**plan.roles, "plan": plan.roles["int8"]}, {**plan.held_out, "plan": plan.held_out["int8"]}
    return replace(plan, twin=unrepaired.twin, roles=roles, held_out=held_out, notes=notes)
