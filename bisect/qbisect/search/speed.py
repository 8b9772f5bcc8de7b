"""The time that a plan takes on this CPU, for a user who runs it on ONNX Runtime."""

from dataclasses import replace

from qbisect import schema
from qbisect.backends.protocols import Toolchain
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.timing import FASTER, time_beside
from qbisect.inputs import Inputs
from qbisect.search.plan import Plan
from qbisect.wording import tr


def timed(inputs: Inputs, evaluator: Evaluator, toolchain: Toolchain, plan: Plan) -> Plan:
    """The plan with its speed. No decision rests on that, so a few rounds are enough."""
    if plan.speed or plan.basis != "onnxruntime" or inputs.backend.as_written:
        return plan
    probes = {role: plan.roles[role].artefact.probe for role in ("int8", "plan") if role in plan.roles}
    distinct = [probe for probe in dict.fromkeys(probes.values()) if probe]
    timing = time_beside(evaluator, toolchain.reference, distinct)
    ratios = {role: timing.ratios[distinct.index(probe)] for role, probe in probes.items() if probe}
    shipped, notes = ratios.get("plan", ratios["int8"]), plan.notes
    if shipped > 1 / FASTER:
        notes += (
            tr(
                "On this CPU, mixed.onnx takes {ratio} times the float model's time. "
                "If you will run it on a CPU, run again with --target cpu.",
                ratio=f"{shipped:.2f}",
            ),
        )
    return replace(plan, speed=speeds(timing.float_us, ratios["int8"], ratios.get("plan")), notes=notes)


def speeds(float_us: float, int8: float, plan: float | None) -> tuple[schema.Speed, ...]:
    """From times over the float model's."""
    return (
        schema.Speed(model="float", latency_us=float_us),
        schema.Speed(model="int8", latency_us=float_us * int8),
        *(() if plan is None else (schema.Speed(model="plan", latency_us=float_us * plan),)),
    )
