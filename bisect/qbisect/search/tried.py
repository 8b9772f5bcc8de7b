"""The user's own plan: built and measured as it is, with no search."""

from dataclasses import replace

from qbisect.backends.protocols import Toolchain
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import Evaluator
from qbisect.inputs import Inputs
from qbisect.search.builds import Builds
from qbisect.search.plan import Plan, checked
from qbisect.search.trials import Trial, simulating


def tried_plan(inputs: Inputs, evaluator: Evaluator, toolchain: Toolchain, given: Trial) -> Plan:
    if not toolchain.budget:
        toolchain, given = simulating(evaluator, inputs.backend)
    builds = Builds(evaluator, toolchain, inputs.backend, given, inputs.user_moves)
    builds.add([inputs.user_moves, *[()] * toolchain.repeats_given])
    trial = builds.trials[0]
    if not trial.rows:
        raise InputError(f"This plan cannot be measured: {trial.artefact.objection}. Try other nodes.")
    plan = checked(evaluator, toolchain, {"int8": builds.given, "plan": trial})
    return replace(plan, builds=(builds.given, trial) * (toolchain.basis == "compiled"))
