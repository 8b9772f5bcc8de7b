"""The plan for a CPU: a rung of the ladder, the user's own model, or float. And the verdict on it."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from qbisect import schema
from qbisect.backends.cpu.backend import Timed
from qbisect.backends.cpu.builder import Builder
from qbisect.backends.cpu.choices import Choice, Rung
from qbisect.backends.cpu.source import Source
from qbisect.backends.cpu.stopwatch import Stopwatch
from qbisect.backends.protocols import Artefact
from qbisect.diagnose.findings import Findings
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.timing import FASTER, NOISE, Timing
from qbisect.inputs import Inputs
from qbisect.job.progress import BUILDING, PLANNING
from qbisect.model.onnx_files import load_as_given
from qbisect.remedies import ALL, AUTO
from qbisect.search.baseline import Baseline
from qbisect.search.goal import Goal
from qbisect.search.plan import Plan, checked, lack_of, level_of, no_plan
from qbisect.search.speed import speeds
from qbisect.search.trials import Trial, measure_trials
from qbisect.search.verdict import NO_GAIN, Verdict, judge
from qbisect.wording import figure, tr
from qbisect_workers.graph.cpu_layers import Layer
from qbisect_workers.graph.cpu_weights import Fit


@dataclass(frozen=True, eq=False, kw_only=True)
class CpuPlan(Plan):
    """A plan whose model is made from the float one, and has none of the quantized model's quantizers."""

    rung: Rung
    fits: Mapping[Layer, Fit]
    cost: float  # the share of the fastest model's saving that it gives up
    one_token: list[str]  # the nodes that no longer compute the tokens which nothing reads


def search_cpu(inputs: Inputs, baseline: Baseline, findings: Findings, clock: Timed) -> tuple[Plan, Verdict]:
    if inputs.user_moves:
        raise InputError(
            "qbisect try changes a twin's quantizers, and a plan for a CPU has none. Run with --target ort."
        )
    evaluator, given, goal = findings.evaluator, baseline.given, Goal(inputs.job, findings.evaluator)
    if baseline.lucky and inputs.remedies:
        plan, found = _Search(inputs, goal, given, clock).run()
        if found.name == "fixed" and not _may_be_luck(goal, plan):
            why = tr(
                "Your model's score may be luck, as the samples are few. The plan's error is small enough to trust."
            )
            return plan, replace(found, reason=f"{found.reason} {why}")
    if baseline.needs_plan and inputs.remedies:
        plan, verdict = _Search(inputs, goal, given, clock).run()
    elif baseline.needs_plan and given.artefact.objection:
        advice = tr("Run without --remedies none to get a plan.")
        plan, verdict = (
            _unchanged(evaluator, clock, given),
            Verdict("out_of_reach", given.artefact.objection, (advice,)),
        )
    else:
        plan, verdict = _unchanged(evaluator, clock, given), None
    return plan, verdict if verdict and not baseline.doubt else judge(inputs, baseline, findings, plan)


def _may_be_luck(goal: Goal, plan: Plan) -> bool:
    return bool(goal.luck(plan.searched["plan"], plan.held_out["plan"]))


def _unchanged(evaluator: Evaluator, clock: Timed, given: Trial) -> Plan:
    return replace(no_plan(evaluator, clock, given), speed=speeds(clock.of_given.float_us, given.artefact.price, None))


class _Search:
    def __init__(self, inputs: Inputs, goal: Goal, given: Trial, clock: Timed) -> None:
        self._inputs, self._goal, self._given, self._clock, self._evaluator = inputs, goal, given, clock, goal.evaluator
        fitted = inputs.job.asked_remedies in ({AUTO}, {ALL}) or any(r.changes_weights for r in inputs.remedies)
        self._builder = Builder(self._evaluator, clock.reference, Source(inputs.pair), fitted)
        self._trial = cache(self._measure)

    def run(self) -> tuple[Plan, Verdict]:
        self._evaluator.executor.progress.enter(PLANNING)
        rungs = self._builder.rungs
        self._evaluator.executor.progress.enter(BUILDING)
        if not rungs:
            return self._given_or_float(tr("This model has no layer that a plan could make faster in int8."))
        if found := self._fast_enough():
            index, plan = found
            reason = self._shortfall(plan)
        elif (fastest := self._fastest_of_use()) is not None:
            index, plan = fastest, self._checked(fastest)
            reason = tr("No plan is within --max-latency {limit}.", limit=self._inputs.job.max_latency)
        else:
            return self._given_or_float(tr("No useful plan in int8 is faster than float on this CPU."))
        scores = {role: self._evaluator.metric.score(rows) for role, rows in plan.held_out.items()}
        beats_given = self._given.artefact.objection or scores["plan"] > scores["int8"]
        if reason and not (beats_given and self._beats_float(scores["plan"])):
            return self._given_or_float(reason)
        plan = self._made(plan, rungs[index], self._watch.timing(index))
        if not reason and self._watch.ratio(index) > self._clock.asked - NOISE:
            note = tr("The plan's time is so close to --max-latency that another measurement may be over it.")
            plan = replace(plan, notes=(*plan.notes, note))
        gained = tr(
            "The plan takes the {metric} score from {int8} to {plan}, in {ratio} times the float model's time.",
            metric=self._evaluator.metric.name,
            int8=self._shown(plan, "int8"),
            plan=self._shown(plan, "plan"),
            ratio=f"{self._watch.ratio(index):.2f}",
        )
        return plan, _too_little_time(f"{reason} {gained}") if reason else Verdict("fixed", gained)

    def _fast_enough(self) -> tuple[int, Plan] | None:
        """The fastest rung that meets the goal. If that is too slow, or there is no goal, the slowest that is not."""
        job, count = self._inputs.job, len(self._builder.rungs)
        if not job.max_latency or job.goal is not None or self._goal.has_share:
            index, plan = self._accurate_enough(count - 1)
            if self._watch.ratio(index) <= self._clock.allowed:
                return index, plan
            count = index
        slowest = self._watch.slowest(count)
        return None if slowest is None else (slowest, self._checked(slowest))

    def _accurate_enough(self, top: int) -> tuple[int, Plan]:
        """No clock has a say here, so this is the same in every run."""
        goal, given, best = self._goal, self._given.rows, self._trial(top).score
        assert given
        aim = goal.level(given, best) + goal.margin(given, best)
        index = start = bisect_left(range(top), True, key=lambda index: self._trial(index).score >= aim)
        while index < top and lack_of(goal, self._checked(index, top).held_out):
            index += 1
        peeked = index > start
        while index < top and _may_be_luck(goal, self._checked(index, top)):
            index += 1
        return index, replace(self._checked(index, top), peeked=peeked)

    def _fastest_of_use(self) -> int | None:
        for index in range(len(self._builder.rungs) * (self._clock.asked < FASTER)):
            if self._watch.ratio(index) > FASTER:
                break
            if self._trial(index).score >= self._evaluator.metric.broken:
                return index
        return None

    def _shortfall(self, plan: Plan) -> str | None:
        goal, job, metric, held = self._goal, self._inputs.job, self._evaluator.metric, plan.held_out
        if lack_of(goal, held) or (job.goal is not None and lack_of(goal, plan.searched)):
            level = figure(level_of(goal, held), metric.unit)
            return tr("No plan in int8 that is fast enough reaches the goal of {goal}.", goal=level)
        if job.goal is not None or goal.suffices(held["plan"]):
            return None
        shown = self._shown(plan, "plan")
        if metric.score(held["plan"]) < metric.broken:
            return tr("The best plan in int8 that is fast enough is plainly broken, at {plan}.", plan=shown)
        time_alone = job.max_latency and self._given.artefact.objection  # a plan may then trade accuracy for time
        if metric.loss(held["plan"]).sum() > NO_GAIN * metric.loss(held["int8"]).sum() and not time_alone:
            return tr("No plan in int8 that is fast enough is clearly more accurate than your model.")
        return None

    def _beats_float(self, score: float) -> bool:
        """Of a model that falls short. Float meets every goal, so only a limit that float misses speaks for it."""
        return self._clock.asked < 1 and score >= self._evaluator.metric.broken

    def _given_or_float(self, reason: str) -> tuple[Plan, Verdict]:
        evaluator, clock, given = self._evaluator, self._clock, self._given
        if not given.artefact.objection and self._beats_float(given.score):
            kept = tr("No plan within --max-latency is more accurate than your model, so mixed.onnx is a copy of it.")
            return _unchanged(evaluator, clock, given), _too_little_time(kept)
        (trial,) = measure_trials(evaluator, clock, [((), Artefact(clock.reference))])
        plan = checked(evaluator, clock, {"int8": given, "plan": trial})
        rung = tuple(Choice(layer, None) for layer in self._builder.layers)
        answer = tr("Float is the answer: mixed.onnx is the float model.")
        timing = replace(clock.of_given, ratios=(1.0,))
        return self._made(plan, rung, timing), Verdict("out_of_reach", f"{reason} {answer}")

    def _made(self, plan: Plan, rung: Rung, timing: Timing) -> CpuPlan:
        fits, source, path = self._builder.fits(rung), self._builder.source, self._inputs.pair.float_path
        model = source.shipped(fits) if fits else load_as_given(path).SerializeToString()
        plan = replace(plan, remade=model, speed=speeds(timing.float_us, self._given.artefact.price, *timing.ratios))
        cost = 1 - sum(choice.saving for choice in rung) / (self._builder.most_saving or 1)
        return CpuPlan(**vars(plan), rung=rung, fits=fits, cost=cost, one_token=source.one_token if fits else [])

    def _checked(self, index: int, best: int | None = None) -> Plan:
        roles: dict[schema.Role, Trial] = {"int8": self._given, "plan": self._trial(index)}
        return checked(self._evaluator, self._clock, roles if best is None else {**roles, "best": self._trial(best)})

    def _measure(self, index: int) -> Trial:
        artefact = Artefact(self._builder.probe(self._builder.rungs[index]))
        return measure_trials(self._evaluator, self._clock, [((), artefact)])[0]

    @cached_property
    def _watch(self) -> Stopwatch:
        rungs = self._builder.rungs

        def time(index: int, lines: Sequence[float]) -> Timing:
            return self._clock.time(self._builder.probe(rungs[index], quick=True), lines)

        return Stopwatch([sum(choice.saving for choice in rung) for rung in rungs], self._clock.allowed, time)

    def _shown(self, plan: Plan, role: schema.Role) -> str:
        return figure(self._evaluator.metric.score(plan.held_out[role]), self._evaluator.metric.unit)


def _too_little_time(reason: str) -> Verdict:
    return Verdict("out_of_reach", reason, (tr("Allow more time with --max-latency, or ship the float model."),))
