"""The user's own plan: built and measured as it is, with no search."""

from copy import copy
from dataclasses import replace

from qbisect.errors import InputError
from qbisect.inputs import Inputs
from qbisect.measure.meter import Meter
from qbisect.plan.choose import Planner
from qbisect.plan.plan import Plan, checked
from qbisect.plan.prove import Prover
from qbisect.plan.trials import Trial, simulating
from qbisect.targets.protocols import Toolchain


def tried_plan(inputs: Inputs, meter: Meter, toolchain: Toolchain, given: Trial) -> Plan:
    if not toolchain.budget:
        toolchain, given = simulating(meter, inputs.target)
    toolchain = copy(toolchain)
    toolchain.budget = 1 + toolchain.repeats_given
    prover = Prover(inputs.job, Planner(meter, inputs.wished), toolchain, given, inputs.target)
    prover.prove(inputs.wished, lambda best: best)
    trial = prover.built(inputs.wished)
    assert trial
    if not trial.rows:
        raise InputError(f"This plan cannot be measured: {trial.artefact.objection}. Try other nodes.")
    plan = checked(meter, toolchain, {"int8": prover.given, "plan": trial})
    return replace(plan, builds=(prover.given, trial) * (toolchain.basis == "compiled"))
