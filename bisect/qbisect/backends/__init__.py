"""Backends: where a model is deployed. A new one is a folder or a module here, and an entry below."""

from qbisect.backends.aimet import Aimet
from qbisect.backends.cpu.backend import Cpu
from qbisect.backends.horizon.backend import HbCompile, HbMapper
from qbisect.backends.ort import AnyNpu, Ort
from qbisect.backends.protocols import Backend
from qbisect.backends.qnn.backend import Qnn
from qbisect.backends.rknn.backend import Rknn
from qbisect.backends.source import Source
from qbisect.errors import InputError
from qbisect.job.options import Job
from qbisect_workers.runtimes.toolchains import ToolchainSpec

BACKENDS: dict[str, Backend] = {
    backend.name: backend
    for backend in (Ort(), Cpu(), AnyNpu(), Aimet("aimet"), Aimet("qairt"), HbMapper(), HbCompile(), Qnn(), Rknn())
}


def backend_named(name: str) -> Backend:
    if name not in BACKENDS:
        raise InputError(f"--target {name}: there is no such target. Give one of {', '.join(BACKENDS)}.")
    return BACKENDS[name]


def source_of(job: Job) -> Source:
    return next(filter(None, (backend.source(job) for backend in BACKENDS.values())), None) or Source(job)


def toolchains_for(job: Job) -> list[ToolchainSpec]:
    """Those that the job may need, before its models are read."""
    involved = (backend for backend in BACKENDS.values() if backend.name == job.target or backend.source(job))
    return list(filter(None, (backend.toolchain_spec(job) for backend in involved)))
