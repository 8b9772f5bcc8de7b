"""From the user's model to a plan, and its verdict."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from qbisect import schema
from qbisect.backends.protocols import Delivery, Toolchain
from qbisect.backends.simulation import Simulation
from qbisect.diagnose.evidence import naming_unsound_samples
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.job.progress import MEASURING, REPORTING
from qbisect.metrics.scoring import Rows
from qbisect.model.recipe import Recipe
from qbisect.remedies.protocol import Draft
from qbisect.search.baseline import (
    Baseline,
    measure_baseline,
    measure_given,
)
from qbisect.search.drafts import Drafts
from qbisect.search.drops import Judge
from qbisect.search.examination import Examination
from qbisect.search.latency import Limit
from qbisect.search.objective import ShareGoal, objective_of
from qbisect.search.search import Search
from qbisect.search.standings import Standings
from qbisect.search.trials import Trial, Trials
from qbisect_workers.runtimes.cache import cached_property

RESERVE = 0.1  # of a limit on time, for the test and the report, beside half of what the baseline took


@dataclass(frozen=True, eq=False)
class Plan:
    inputs: Inputs
    baseline: Baseline
    search: Search
    examination: Examination
    healthy: bool
    roles: Mapping[schema.Role, Trial]  # "plan" is there if a search ran

    @property
    def evaluator(self) -> Evaluator:
        return self.search.trials.evaluator

    @property
    def toolchain(self) -> Toolchain:
        return self.search.trials.toolchain

    @property
    def trial(self) -> Trial:
        """The one to ship."""
        return self.roles.get("plan", self.roles["int8"])

    @cached_property
    def held_out(self) -> dict[schema.Role, Rows]:
        return dict(zip(self.roles, self.examination.held_out(*self.roles.values()), strict=True))

    @cached_property
    def delivery(self) -> Delivery:
        trial = self.trial
        models = self.inputs.backend.models(trial.quant, trial.formats)
        built = self.toolchain.delivery(trial.artefact, self.roles["int8"].artefact)
        return replace(built, files=models | built.files)


def make_plan(inputs: Inputs, evaluator: Evaluator, started: float) -> Plan:
    """`started` is when the job did, on the monotonic clock."""
    time_limit, progress, measuring = inputs.job.time_limit, evaluator.executor.progress, time.monotonic()
    progress.enter(MEASURING)
    with naming_unsound_samples(evaluator):
        baseline = measure_baseline(inputs, evaluator)
    evaluator, roles = baseline.evaluator, {}
    search, examination = _prepared(inputs, baseline.toolchain, evaluator, baseline.given)
    may_stay = not (baseline.objection or search.standings.must_change or inputs.user_moves)
    healthy = may_stay and examination.is_healthy(search.trials.given)
    if not (baseline.objection or healthy):
        evaluator.executor.ahead(partial(examination.judge.hidden_clipping, Recipe()))  # for the report
        search.trials.find_faults_of_given()
        if not baseline.toolchain.budget:  # it could only measure the user's own build
            simulation = Simulation(evaluator)
            given = replace(measure_given(evaluator, simulation), faults=search.trials.given.faults)
            search, examination = _prepared(inputs, simulation, evaluator, given)
        end = started - (time.monotonic() - measuring) / 2
        roles = _searched(inputs, search, end + (1 - RESERVE) * time_limit.total_seconds() if time_limit else None)
    progress.enter(REPORTING)
    return Plan(inputs, baseline, search, examination, healthy, {"int8": search.trials.given, **roles})


def _prepared(inputs: Inputs, toolchain: Toolchain, evaluator: Evaluator, given: Trial) -> tuple[Search, Examination]:
    job, judge = inputs.job, Judge(evaluator, toolchain.reference, inputs.truth)
    trials = Trials(Drafts(Draft(evaluator, inputs.backend, toolchain), inputs.remedies), given)
    if job.max_latency and toolchain.budget:
        trials.time_given()
    limit = Limit(trials, toolchain.limit_us(job.latency_limit, trials.given.artefact))
    if job.max_latency and not limit.limit_us:
        raise InputError(f"--max-latency needs the compiler's latency. {inputs.backend.how_to_prove()}")
    must_change = bool(given.artefact.objection or limit.is_too_slow(trials.given) or inputs.kept_in_float)
    assert given.rows
    standings = Standings(trials, objective_of(job, evaluator, given.rows), limit, judge, must_change)
    return Search(inputs, trials, standings, limit), Examination(job, judge, standings)


def _searched(inputs: Inputs, search: Search, deadline: float | None) -> dict[schema.Role, Trial]:
    trials, standings = search.trials, search.standings
    roles: dict[schema.Role, Trial] = {}
    if inputs.user_moves:
        return {"plan": search.try_plan(inputs.user_moves)}
    if isinstance(standings.objective, ShareGoal) and trials.given.faults.guards:
        guarded = trials.built(inputs.kept_in_float, ())
        if guarded and guarded.rows:  # what guards gain is free, and no part of the gap
            roles["guarded"], standings.objective = guarded, replace(standings.objective, start=guarded.rows)
    search.run(deadline)
    if not inputs.rounds:
        return {}
    chosen = standings.chosen
    if not standings.meets(chosen, margin=0):
        chosen = trials.fallback(chosen) or chosen
    roles |= {"plan": chosen, "best": standings.best}
    return roles | ({"all_int16": trials.all_int16} if trials.all_int16 and trials.all_int16.rows else {})
