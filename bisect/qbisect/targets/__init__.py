"""Targets: what a toolchain can raise, at what cost, and in what file."""

from qbisect.errors import InputError
from qbisect.targets.aimet import Aimet
from qbisect.targets.bpu import HbCompile, HbMapper
from qbisect.targets.ort import Ort
from qbisect.targets.protocol import Target

TARGETS: dict[str, Target] = {
    target.name: target for target in (Ort(), Aimet("aimet"), Aimet("qairt"), HbMapper(), HbCompile())
}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise InputError(f"--target {name}: there is no such target. Give one of {', '.join(TARGETS)}.")
    return TARGETS[name]
