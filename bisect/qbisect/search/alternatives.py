"""For a user who got no "Yes": a few plans from int8 to the best, each with the option that gets it."""

import math
from dataclasses import dataclass

import numpy as np

from qbisect import schema
from qbisect.metrics.scoring import Rows
from qbisect.remedies.protocol import cost_of
from qbisect.search.drops import estimated_drop
from qbisect.search.objective import DropGoal, ScoreGoal
from qbisect.search.plan import Plan
from qbisect.search.trials import Moves, Trial

MOST = 5


@dataclass(frozen=True, eq=False)
class _Known:
    moves: Moves
    rows: Rows
    value: float
    cost: float
    trial: Trial | None = None  # if it was built or timed


def alternatives(plan: Plan) -> list[schema.Alternative]:
    """Each is more accurate than every cheaper one. All figures are from the search's samples."""
    known, front = sorted(_known(plan), key=lambda each: (each.cost, -each.value)), list[_Known]()
    given = next(each for each in known if each.trial is plan.roles["int8"])
    for each in (given, *known):
        if not front or each.value > front[-1].value or (each.trial is plan.trial and each not in front):
            front.append(each)
    spread = {front[round(at)] for at in np.linspace(0, len(front) - 1, MOST - 1)}
    return [_described(plan, each) for each in front if each in spread or each.trial is plan.trial]


def _known(plan: Plan) -> list[_Known]:
    search, standings = plan.search, plan.search.standings
    full, known = plan.inputs.backend.full_cost(plan.trial.quant), []
    for trial in (plan.roles["int8"], *search.trials.made):
        if trial.rows and not (trial.artefact.objection and trial.changes):
            known.append(_Known(trial.moves, trial.rows, standings.value(trial), cost_of(trial.moves) / full, trial))
    if (ranking := search.rankings.get(plan.trial.base)) is None or search.out_of_time or not plan.trial.rows:
        return known
    timed = [
        t for t in search.trials.made if t.base == plan.trial.base and t.artefact.speed and not t.artefact.objection
    ]
    nearest = sorted((t for t in timed if not t.rows), key=lambda t: abs(cost_of(t.moves) - cost_of(plan.trial.moves)))
    shorter = [plan.trial.moves[: len(plan.trial.moves) // part] for part in (16, 4, 2)]
    others: dict[Moves, Trial | None] = {t.moves: t for t in nearest[: MOST - 2]} if timed else dict.fromkeys(shorter)
    own, *estimated = ranking.rows(plan.trial.moves, *others)
    offset = standings.value(plan.trial) - standings.objective.value(own)
    for (moves, other), rows in zip(others.items(), estimated, strict=True):
        if all(each.moves != moves or not each.trial or each.trial.base != plan.trial.base for each in known):
            known.append(_Known(moves, rows, standings.objective.value(rows) + offset, cost_of(moves) / full, other))
    return known


def _described(plan: Plan, known: _Known) -> schema.Alternative:
    job, evaluator, objective, trial = plan.inputs.job, plan.evaluator, plan.search.standings.objective, known.trial
    shift = known.value - objective.value(known.rows)
    drop = estimated_drop(evaluator, known.rows, evaluator.samples.search).value
    usual, ratio = plan.roles["int8"].artefact.speed, plan.search.limit.ratio(trial) if trial else None
    latency_us = ratio * usual.latency_us if ratio and usual else None
    options = []
    if latency_us and job.max_latency and trial and trial.changes:
        options.append(f"--max-latency {plan.search.limit.needed_for(trial):g}x")
    safe = known.value - objective.margin(known.rows, known.rows)
    if isinstance(objective, DropGoal):
        drop *= 10 ** (-shift / 10)
        limit = max(10 ** (-safe / 10), job.max_drop)
        if trial is plan.trial:  # it may have passed the search, and missed only the test
            limit = max(limit, plan.examination.drop(plan.trial).high)
        options += [f"--max-drop {_rounded_up(100 * limit):g}%"] if limit < 1 else []
    elif isinstance(objective, ScoreGoal):
        options.append(f"--goal {-evaluator.metric.sign * _rounded_up(-safe, 3):g}")
    return schema.Alternative(
        model="int8" if trial is plan.roles["int8"] else "plan" if trial is plan.trial else "candidate",
        drop=drop,
        value=evaluator.metric.sign * (evaluator.metric.score(known.rows) + (0 if job.goal_is_drop else shift)),
        basis=plan.toolchain.basis if trial and trial.rows else "simulated",
        latency_us=latency_us,
        cost=known.cost,
        quantizers=len({name for move in known.moves for name in move.recipe.bits}),
        option=" ".join(options),
    )


def _rounded_up(number: float, digits: int = 2) -> float:
    unit = 10.0 ** (math.floor(math.log10(abs(number) or 1)) - digits + 1)
    return math.ceil(number / unit) * unit
