"""A plan, as it was measured on the search's samples and on held-out ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from qbisect import schema
from qbisect.backends.protocols import Toolchain
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.job.output_folder import FITTED, INT8, MIXED
from qbisect.metrics.scoring import Rows
from qbisect.model.onnx_files import stand_alone
from qbisect.model.quant_model import QuantModel
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import Move, recipe_of
from qbisect.search.choose import Point
from qbisect.search.goal import Goal
from qbisect.search.trials import Trial, held_out_rows

NEAR_MISS = 0.1  # of the gap


@dataclass(frozen=True, eq=False)
class Plan:
    quant: QuantModel  # that its moves change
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
    fitted: bytes = b""  # the user's float model with its weights, for a QDQ model

    @property
    def moves(self) -> tuple[Move, ...]:
        return self.roles["plan"].moves or () if "plan" in self.roles else ()

    @property
    def recipe(self) -> Recipe:
        return Recipe.union([recipe_of(self.moves), self.roles.get("plan", self.roles["int8"]).guards])

    @property
    def changes(self) -> Recipe:
        """All that differs from the user's model."""
        return Recipe.union([self.quant.applied, self.recipe])

    @property
    def searched(self) -> dict[schema.Role, Rows]:
        return {role: trial.rows for role, trial in _with_guarded(self.roles).items() if trial.rows}


def no_plan(evaluator: Evaluator, toolchain: Toolchain, given: Trial) -> Plan:
    return replace(checked(evaluator, toolchain, {"int8": given}), builds=(given,) * (toolchain.basis == "compiled"))


def checked(
    evaluator: Evaluator, toolchain: Toolchain, roles: Mapping[schema.Role, Trial], guarded: bool = True
) -> Plan:
    """Without `guarded`, the gap on the held-out samples starts from the user's model as it runs."""
    trials = _with_guarded(roles) if guarded else roles
    held_out = held_out_rows(evaluator, toolchain, list(trials.values()))
    return Plan(evaluator.quant, toolchain.basis, roles, dict(zip(trials, held_out, strict=True)))


def _with_guarded(roles: Mapping[schema.Role, Trial]) -> Mapping[schema.Role, Trial]:
    return {**roles, "guarded": guarded} if (guarded := roles["int8"].guarded) else roles


def level_of(goal: Goal, rows: Mapping[schema.Role, Rows]) -> float | None:
    """The score that the plan must reach on these samples. What guards gain is free, and no part of the gap."""
    if "best" not in rows:
        return goal.job.goal
    return goal.level(
        rows.get("guarded", rows["int8"]), max(map(goal.evaluator.metric.score, (rows["best"], rows["plan"])))
    )


def lack_of(goal: Goal, rows: Mapping[schema.Role, Rows], role: schema.Role = "plan") -> float:
    """How far a model is under that."""
    level = level_of(goal, rows)
    return 0.0 if level is None else max(level - goal.evaluator.metric.score(rows[role]), 0.0)


def misses_in_search(goal: Goal, plan: Plan) -> bool:
    """A build rounds otherwise than its simulation. Without --goal, held-out samples judge such a near miss."""
    rows, score = plan.searched, goal.evaluator.metric.score
    relative = goal.job.goal is None and plan.basis == "onnxruntime"
    gap = score(rows["best"]) - score(rows.get("guarded", rows["int8"])) if relative else 0
    return lack_of(goal, rows) > NEAR_MISS * max(gap, 0)


def model_files(inputs: Inputs, plan: Plan) -> dict[str, bytes]:
    """Where nothing is changed, the model to ship is the very one that was measured."""
    models = {MIXED: plan.remade} if plan.remade else inputs.backend.models(plan.quant, plan.recipe)
    if MIXED in models and not (plan.changes or plan.remade) and not inputs.backend.as_written:
        models[MIXED] = inputs.pair.given.SerializeToString()
    if plan.fitted:
        models[FITTED] = plan.fitted
    if inputs.job.quantizes_first:
        models[INT8] = inputs.pair.quantized_path.read_bytes()
    return {name: content for model in models.items() for name, content in stand_alone(*model).items()}
