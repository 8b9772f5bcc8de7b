"""From findings to a plan: propose, simulate, build, and check on held-out samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from qbisect import schema
from qbisect.diagnose.findings import Findings
from qbisect.inputs import Inputs
from qbisect.job.output_folder import FITTED, INT8, MIXED
from qbisect.job.progress import BUILDING, PLANNING
from qbisect.measure.meter import Meter
from qbisect.metrics.scoring import Rows
from qbisect.plan.choose import Planner, Point
from qbisect.plan.climb import Climber
from qbisect.plan.goal import Goal
from qbisect.plan.ladder import Ladder
from qbisect.plan.prove import Prover
from qbisect.plan.repair import repair
from qbisect.plan.trials import Trial, held_out_rows, measure_trials
from qbisect.remedies.protocol import Move, recipe_of
from qbisect.remedies.refitting import Refitting
from qbisect.remedies.settings import Settings
from qbisect.targets.protocols import Toolchain
from qbisect.targets.simulation import Simulation
from qbisect.twin.fitted import fitted_float
from qbisect.twin.onnx_files import stand_alone
from qbisect.twin.recipe import Recipe
from qbisect.twin.twin import Twin
from qbisect.wording import tr

NEAR_MISS = 0.1  # of the gap
GROWTH = 1.5  # of the step from one try to the next
TRIES = 5  # at a plan that meets the goal when it is built, and on held-out samples. The last aims at the best.


@dataclass(frozen=True, eq=False)
class Plan:
    twin: Twin  # that its moves change
    basis: schema.Basis
    roles: Mapping[schema.Role, Trial]
    held_out: Mapping[schema.Role, Rows]
    frontier: tuple[Point, ...] = ()
    builds: tuple[Trial, ...] = ()  # of a compiler. The user's own comes first.
    banned: Recipe = field(default_factory=Recipe)  # what the toolchain refused or spoiled
    peeked: bool = False  # whether a score on the held-out samples changed it
    notes: tuple[str, ...] = ()
    speed: tuple[schema.Speed, ...] = ()  # on this CPU
    remade: bytes = b""  # the model to ship, if it was made again from the float one
    fitted: bytes = b""  # the user's float model with its weights, for a QDQ twin

    @property
    def moves(self) -> tuple[Move, ...]:
        return self.roles["plan"].moves or () if "plan" in self.roles else ()

    @property
    def recipe(self) -> Recipe:
        return Recipe.union([recipe_of(self.moves), self.roles.get("plan", self.roles["int8"]).guards])

    @property
    def changes(self) -> Recipe:
        """All that differs from the user's model."""
        return Recipe.union([self.twin.applied, self.recipe])

    @property
    def searched(self) -> dict[schema.Role, Rows]:
        return {role: trial.rows for role, trial in _with_guarded(self.roles).items() if trial.rows}


def no_plan(meter: Meter, toolchain: Toolchain, given: Trial) -> Plan:
    return replace(checked(meter, toolchain, {"int8": given}), builds=(given,) * (toolchain.basis == "compiled"))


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
    builds: tuple[Trial, ...] = (given,) * (toolchain.basis == "compiled")
    if first and not toolchain.budget:
        toolchain = Simulation(unrepaired, target)
        (given,) = measure_trials(meter, toolchain, [((), toolchain.given())])
    prover = Prover(inputs.job, planner, toolchain, given, target)
    plan = _proven(goal, planner, prover, toolchain, first)
    if toolchain.basis == "compiled":
        builds = (prover.given, *(trial for trial in prover.trials if trial.moves != () or meter.twin.applied))
    frontier = tuple(sorted(planner.points.values(), key=lambda point: point.cost))
    plan = replace(plan, frontier=frontier, builds=builds, banned=recipe_of(prover.banned))
    if inputs.job.goal is None and 0 < len(prover.trials) == toolchain.budget < 3:
        note = tr("Too few builds were allowed to learn the best that int16 can do, so the goal may be too low.")
        plan = replace(plan, notes=(note,))
    return _never_worse(unrepaired, plan)


def _with_new_weights(inputs: Inputs, findings: Findings, meter: Meter, toolchain: Toolchain, given: Trial) -> Plan:
    if not toolchain.budget:
        toolchain = Simulation(meter, inputs.target)
        (given,) = measure_trials(meter, toolchain, [((), toolchain.given())])
    ladder = Ladder(inputs, findings, meter)
    climber = Climber(inputs, meter, ladder, toolchain, given)

    def prove(aim_for: Callable[[float], float]) -> dict[schema.Role, Trial]:
        return {"plan": climber.prove(aim_for), "int8": climber.given, "best": climber.best}

    plan = _aiming_higher(Goal(inputs.job, meter), toolchain, given, prove, knows_best=lambda: climber.knows_best)
    points = (Point(rung.moves, meter.metric.score(rung.rows)) for rung in ladder.rungs.values())
    plan = replace(
        plan,
        twin=plan.roles["plan"].twin or meter.twin,
        frontier=tuple(sorted(points, key=lambda point: point.cost)),
        builds=(climber.given, *climber.trials) * (toolchain.basis == "compiled"),
        banned=recipe_of(ladder.banned),
    )
    plan = _never_worse(meter, plan)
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


def checked(meter: Meter, toolchain: Toolchain, roles: Mapping[schema.Role, Trial]) -> Plan:
    trials = _with_guarded(roles)
    held_out = held_out_rows(meter, toolchain, list(trials.values()))
    return Plan(meter.twin, toolchain.basis, roles, dict(zip(trials, held_out, strict=True)))


def _with_guarded(roles: Mapping[schema.Role, Trial]) -> Mapping[schema.Role, Trial]:
    return {**roles, "guarded": guarded} if (guarded := roles["int8"].guarded) else roles


def level_of(goal: Goal, rows: Mapping[schema.Role, Rows]) -> float | None:
    """The score that the plan must reach on these samples. What guards gain is free, and no part of the gap."""
    if "best" not in rows:
        return goal.job.goal
    return goal.level(
        rows.get("guarded", rows["int8"]), max(map(goal.meter.metric.score, (rows["best"], rows["plan"])))
    )


def lack_of(goal: Goal, rows: Mapping[schema.Role, Rows], role: schema.Role = "plan") -> float:
    """How far a model is under that."""
    level = level_of(goal, rows)
    return 0.0 if level is None else max(level - goal.meter.metric.score(rows[role]), 0.0)


def misses_in_search(goal: Goal, plan: Plan) -> bool:
    """A build rounds otherwise than its simulation. Without --goal, held-out samples judge such a near miss."""
    rows, score = plan.searched, goal.meter.metric.score
    relative = goal.job.goal is None and plan.basis == "onnxruntime"
    gap = score(rows["best"]) - score(rows.get("guarded", rows["int8"])) if relative else 0
    return lack_of(goal, rows) > NEAR_MISS * max(gap, 0)


def model_files(inputs: Inputs, plan: Plan) -> dict[str, bytes]:
    """Where nothing is changed, the model to ship is the very one that was measured."""
    models = {MIXED: plan.remade} if plan.remade else inputs.target.models(plan.twin, plan.recipe)
    if MIXED in models and not (plan.changes or plan.remade) and not inputs.target.as_written:
        models[MIXED] = inputs.pair.given.SerializeToString()
    if plan.fitted:
        models[FITTED] = plan.fitted
    if inputs.job.quantizes_first:
        models[INT8] = inputs.pair.quantized_path.read_bytes()
    return {name: content for model in models.items() for name, content in stand_alone(*model).items()}


def _proven(goal: Goal, planner: Planner, prover: Prover, toolchain: Toolchain, first: tuple[Move, ...]) -> Plan:
    def prove(aim_for: Callable[[float], float]) -> dict[schema.Role, Trial]:
        proven = prover.prove(first, aim_for)
        roles: dict[schema.Role, Trial] = {"int8": prover.given, "plan": proven, "best": prover.best}
        if (all_int16 := prover.built(None)) and all_int16.rows:
            roles["all_int16"] = all_int16
        return roles

    def lengthen(more: float) -> None:
        nonlocal first
        if toolchain.faithful:
            first = planner.extended(first, more).moves

    return _aiming_higher(goal, toolchain, prover.given, prove, lengthen)


def _aiming_higher(
    goal: Goal,
    toolchain: Toolchain,
    given: Trial,
    prove: Callable[[Callable[[float], float]], dict[schema.Role, Trial]],
    lengthen: Callable[[float], None] | None = None,
    knows_best: Callable[[], bool] = lambda: True,
) -> Plan:
    """Where the plan falls short and a longer one could meet the goal, aim higher."""
    start, least, peeked = (given.guarded or given).rows, -float("inf"), False
    assert start

    def aim_for(best: float) -> float:
        return min(max(goal.aim(start, best), least), best)

    for attempt in range(TRIES):
        roles = prove(aim_for)
        proven, best = roles["plan"].score, roles["best"].score
        plan = replace(checked(goal.meter, toolchain, roles), peeked=peeked)
        rows = plan.searched if misses_in_search(goal, plan) else plan.held_out
        if not lack_of(goal, rows) or (knows_best() and (lack_of(goal, rows, "best") or proven >= best)):
            break
        more = GROWTH**attempt * (lack_of(goal, rows) + goal.margin(start, best))
        if best > proven:  # the last steps toward the best cost by far the most
            more = min(more, (best - proven) / 2) if attempt < TRIES - 2 else best - proven
        least, peeked = proven + more, peeked or rows is plan.held_out
        if lengthen:
            lengthen(more)
    return plan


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
