"""Rounds of search, each with more remedies, until one fixes the model."""

from dataclasses import replace

from qbisect.backends.cpu.backend import Timed
from qbisect.backends.protocols import Toolchain
from qbisect.diagnose.findings import Findings
from qbisect.inputs import Inputs
from qbisect.search.baseline import Baseline
from qbisect.search.cpu import search_cpu
from qbisect.search.making import make_plan
from qbisect.search.plan import Plan, no_plan
from qbisect.search.tried import tried_plan
from qbisect.search.verdict import Verdict, judge


def search(
    inputs: Inputs, baseline: Baseline, findings: Findings, toolchain: Toolchain
) -> tuple[Inputs, Plan, Verdict]:
    """The plan and its verdict, with the inputs of the round that found it."""
    if isinstance(toolchain, Timed):
        return inputs, *search_cpu(inputs, baseline, findings, toolchain)
    if inputs.user_moves and not baseline.objection:
        plan = tried_plan(inputs, findings.evaluator, toolchain, baseline.given)
        return inputs, plan, judge(inputs, replace(baseline, healthy=False), findings, plan)
    if baseline.needs_plan and inputs.remedies:
        plan = make_plan(inputs, findings, toolchain, baseline.given)
    else:
        plan = no_plan(findings.evaluator, toolchain, baseline.given)
    verdict = judge(inputs, baseline, findings, plan)
    if verdict.name != "out_of_reach" or baseline.doubt or not inputs.later_rounds:
        return inputs, plan, verdict
    stronger = inputs.next_round(builds_used=len(plan.builds[1:]))
    stronger, next_plan, next_verdict = search(
        stronger, baseline, findings, stronger.backend.toolchain(findings.evaluator, inputs.pair)
    )
    better = next_verdict.name == "fixed" or next_plan.roles["plan"].score >= plan.roles["plan"].score
    if next_plan.basis != plan.basis or not better:  # no build was left for it, or it gained nothing
        return inputs, plan, verdict
    return stronger, replace(next_plan, peeked=next_plan.peeked or plan.peeked or verdict.by_held_out), next_verdict
