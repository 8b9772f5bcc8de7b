"""What backends share whose toolchain builds and runs a model in one process."""

from qbisect.errors import InputError
from qbisect.evaluate.executor import CachedExecutor
from qbisect.job.options import Job
from qbisect_workers.runtimes.sessions import Arrays
from qbisect_workers.runtimes.toolchains import ExternalToolchain
from qbisect_workers.tasks.emulated import ERROR, Emulated


def require(toolchain: ExternalToolchain, job: Job, executor: CachedExecutor, how_to_install: str) -> None:
    name, package = toolchain.resource, toolchain.module
    if job.address and not executor.pool.offers(name):
        raise InputError(f"--target {name}: no node of the cluster offers the Ray resource {name}. {how_to_install}")
    if job.toolchain and not job.address and not toolchain.holds(str(job.toolchain)):
        raise InputError(f"--toolchain {job.toolchain}: that Python environment has no {package}. {how_to_install}")
    if not executor.pool.offers(name):
        raise InputError(f"--target {name}: its compiler is not installed. {how_to_install}")


def built(executor: CachedExecutor, model: Emulated, effort: int) -> tuple[Arrays, str | None]:
    """The toolchain's report, or its error in one line. That may be the machine's, so a resumed run tries again."""
    (report,) = executor.perform([model], effort, keep=lambda report: ERROR not in report)
    return report, " ".join(str(report[ERROR]).split())[-300:] if ERROR in report else None
