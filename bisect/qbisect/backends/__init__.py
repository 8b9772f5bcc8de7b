"""Targets: where a model is deployed. A new one is a module here, and an entry below."""

from qbisect.backends.aimet import Aimet
from qbisect.backends.cpu.backend import Cpu
from qbisect.backends.horizon.backend import HbCompile, HbMapper
from qbisect.backends.ort import Ort
from qbisect.backends.protocols import Backend
from qbisect.errors import InputError

BACKENDS: dict[str, Backend] = {
    backend.name: backend for backend in (Ort(), Cpu(), Aimet("aimet"), Aimet("qairt"), HbMapper(), HbCompile())
}


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"--target {name}: there is no such target. Give one of {', '.join(BACKENDS)}.")
    return BACKENDS[name]
