"""The free repairs, which come before the search: a fault that ruins a model hides the errors that are left to rank."""

from dataclasses import replace

from qbisect.backends.protocols import Toolchain
from qbisect.diagnose.findings import Findings
from qbisect.inputs import Inputs

ROUNDS = 3
REVEALING = 0.5  # after a round that leaves less of the error than this, smaller faults may show


def repair(inputs: Inputs, findings: Findings, toolchain: Toolchain) -> Findings:
    """The same findings, with an evaluator on the repaired quantized model."""
    for _ in range(ROUNDS):
        before = findings.evaluator
        for remedy in inputs.remedies:
            if recipe := remedy.repair(findings, inputs.backend):
                quant = toolchain.repaired(findings.evaluator.quant, recipe)
                findings = replace(findings, evaluator=replace(findings.evaluator, quant=quant))
        if findings.evaluator is before or before.share(findings.evaluator.int8) > REVEALING:
            break
    return findings
