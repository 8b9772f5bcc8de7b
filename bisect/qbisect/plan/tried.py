"""The user's own plan: built and measured as it is, with no search."""

from dataclasses import replace

from qbisect.errors import InputError
from qbisect.inputs import Inputs
from qbisect.measure.meter import Meter
from qbisect.plan.builds import Builds
from qbisect.plan.plan import Plan, checked
from qbisect.plan.trials import Trial, simulating
from qbisect.targets.protocols import Toolchain


def tried_plan(inputs: Inputs, meter: Meter, toolchain: Toolchain, given: Trial) -> Plan:
    if not toolchain.budget:
        toolchain, given = simulating(meter, inputs.target)
    builds = Builds(meter, toolchain, inputs.target, given, inputs.wished)
    builds.add([inputs.wished, *[()] * toolchain.repeats_given])
    trial = builds.trials[0]
    if not trial.rows:
        raise InputError(f"This plan cannot be measured: {trial.artefact.objection}. Try other nodes.")
    plan = checked(meter, toolchain, {"int8": builds.given, "plan": trial})
    return replace(plan, builds=(builds.given, trial) * (toolchain.basis == "compiled"))
