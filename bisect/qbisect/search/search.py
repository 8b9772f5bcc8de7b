"""The one search: rounds with more and more remedies, until a build meets the objective."""

from collections.abc import Sequence

from qbisect import schema
from qbisect.diagnose.findings import Findings, diagnose
from qbisect.errors import InputError
from qbisect.evaluate.executor import OutOfTime
from qbisect.inputs import Inputs
from qbisect.job.progress import DIAGNOSING, PLANNING
from qbisect.model.recipe import Recipe
from qbisect.remedies import round_of
from qbisect.remedies.protocol import Remedy, Stage, fit_samples
from qbisect.search import start
from qbisect.search.latency import Limit
from qbisect.search.objective import ShareGoal
from qbisect.search.rank import Ranking
from qbisect.search.round import Round
from qbisect.search.standings import Standings
from qbisect.search.trials import Moves, Trial, Trials


class Search:
    def __init__(self, inputs: Inputs, trials: Trials, standings: Standings, limit: Limit) -> None:
        self._inputs, self.trials, self.standings, self.limit = inputs, trials, standings, limit
        self.findings, self.out_of_time = Findings(trials.evaluator), False
        self._kept, self._builds = inputs.kept_in_float, trials.toolchain.budget
        may_remake = inputs.backend.takes_new_weights(inputs.pair.quant)
        self._remedies = [round_of(names, inputs.remedies, may_remake) for names in inputs.rounds]
        self._rounds: list[Round] = []

    @property
    def rankings(self) -> dict[Recipe, Ranking]:
        """By the recipe that their moves add to."""
        return {each.base: each.ranking for each in self._rounds if each.ranking}

    def run(self, deadline: float | None) -> None:
        """What was built by then, on the monotonic clock, is all that counts."""
        executor = self.trials.evaluator.executor
        executor.deadline = deadline
        fitted = len(fit_samples(self.trials.evaluator.samples))
        executor.progress.expect_rounds([fitted if any(r.remakes for r in each) else 0 for each in self._remedies])
        try:
            self._run()
        except OutOfTime:
            self.out_of_time = True
        finally:
            executor.deadline = None
            executor.drop_ahead()

    def try_plan(self, moves: Moves) -> Trial:
        """The user's own moves, with no search. They add to an earlier plan that has new weights."""
        self._diagnose()
        earlier = self._inputs.earlier
        base, more = self._again(earlier) if earlier and earlier.steps else (self._kept, ())
        trial = self.trials.built(base, (*more, *moves))
        if not (trial and trial.rows):
            cause = trial.artefact.error if trial else "no build is left"
            raise InputError(f"This plan cannot be measured: {cause}. Try other nodes.")
        return trial

    def _run(self) -> None:
        inputs, standings = self._inputs, self.standings
        if self._remedies and inputs.earlier:
            # It was not chosen on these samples, so it needs less of a margin.
            trial = self.trials.built(*self._again(inputs.earlier))
            if trial and standings.meets(trial, margin=0.5) and not isinstance(standings.objective, ShareGoal):
                return
        if self._remedies and inputs.job.time_limit:
            self._quick_gains(self._remedies[-1])
        if self.limit.limit_us:
            self.trials.evaluator.executor.ahead(lambda: self.trials.quick_given)
        self._diagnose()
        for at, remedies in enumerate(self._remedies, 1):
            self._round(remedies, is_last=at == len(self._remedies))
            if standings.meets(standings.chosen) and not inputs.job.wants_best:
                return
        best, remade = standings.best, any(remedy.remakes for remedies in self._remedies for remedy in remedies)
        if remade and (best is self.trials.given or any(each.reach > standings.value(best) for each in self._rounds)):
            self._round(round_of(inputs.rounds[-1], inputs.remedies, False), True)  # new weights did not help

    def _diagnose(self) -> None:
        trials, evaluator = self.trials, self.trials.evaluator
        if self._inputs.job.quantizes_first and not trials.toolchain.simulates:
            return  # neither the user nor any plan has those quantizers
        evaluator.executor.progress.enter(DIAGNOSING)
        findings = diagnose(evaluator, self._inputs.backend.all_int16(evaluator.quant))
        self.findings = findings.adding(trials.given.faults.culprits, trials.given.faults.trees)

    def _round(self, remedies: Sequence[Remedy], is_last: bool) -> None:
        trials, executor = self.trials, self.trials.evaluator.executor
        executor.progress.enter(PLANNING)
        if "builds" not in self._inputs.job.model_fields_set and len(self._remedies) > 1:
            trials.toolchain.budget = self._builds  # a number that the user gave is for all rounds together
        repaired = start.with_repairs(trials, self._kept, remedies, self.findings)
        base = start.with_best_choices(trials, repaired, remedies, self.findings)
        self._rounds.append(Round(trials, self.standings, self.limit, base, remedies, self.findings))
        self._rounds[-1].run(is_last)

    def _again(self, earlier: schema.Result) -> tuple[Recipe, Moves]:
        return start.earlier_plan(self.trials, self._kept, self._inputs.remedies, self.findings, earlier)

    def _quick_gains(self, remedies: Sequence[Remedy]) -> None:
        """What needs no bisection, each step as soon as it can be measured."""
        base = start.with_first_choices(self._kept, remedies)
        for recipe in dict.fromkeys((self.trials.drafts.before(Stage.FIT, base), base)):
            self.trials.built(recipe, ())
