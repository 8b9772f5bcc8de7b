"""Starting the workers of a job."""

import logging
import platform
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import onnxruntime
from threadpoolctl import threadpool_limits

import qbisect
import qbisect_workers
from qbisect.errors import InputError
from qbisect.evaluate.capacity import capacity
from qbisect.evaluate.cluster_checks import check_head, join_refused
from qbisect.job import log
from qbisect.job.options import Job
from qbisect.model.onnx_files import external_files
from qbisect_workers.pool.hosted import Order, cluster_pool, private_pool
from qbisect_workers.pool.inline import InlinePool
from qbisect_workers.pool.protocol import JoinError, Pool, PoolError, Workers
from qbisect_workers.pool.scratch import scratch_folder
from qbisect_workers.pool.settings import WORKER_ENVIRONMENT
from qbisect_workers.runtimes.cpus import TIMING
from qbisect_workers.runtimes.toolchains import ToolchainSpec
from qbisect_workers.tasks.blobs import Catalog

LOG = logging.getLogger(__name__)
OBJECT_STORE_BYTES = 256 * 2**20


@contextmanager
def workers_for(job: Job, catalog: Catalog, toolchains: Sequence[ToolchainSpec] = ()) -> Iterator[Pool]:
    """The run's log is kept for as long as the workers are there."""
    try:
        with log.kept_in(job.output), threadpool_limits(1):  # BLAS adds in another order on more threads
            LOG.info("Python %s, onnxruntime %s, %s", platform.python_version(), onnxruntime.__version__, sys.platform)
            LOG.info("Job: %s", job.model_dump_json(exclude_unset=True))
            with _pool(job, catalog, job.cache_mib * 2**20, toolchains) as pool:
                LOG.info("Workers: %d, on %s", pool.size, pool.kinds[TIMING])
                yield pool
    except JoinError as error:
        raise join_refused(str(job.address), error) from None
    except PoolError as error:
        raise InputError(f"{error}. Then run the same command: it resumes.") from None


def _pool(
    job: Job, catalog: Catalog, cache_bytes: int, toolchains: Sequence[ToolchainSpec]
) -> AbstractContextManager[Pool]:
    if joined := _callers_ray():
        if job.address not in (None, "auto", joined):
            raise InputError(
                f"address {job.address}: this process has joined the Ray at {joined}. "
                "Leave the address out to use that one, or call ray.shutdown() first."
            )
        from qbisect_workers.pool import actors  # it imports Ray, which the other pools keep out of this process

        return closing(actors.ActorPool(catalog.fetch, Workers.of(job.workers, cache_bytes, toolchains)))
    if job.address:
        check_head(job.address)
        # Our code is sent along, so that the cluster's workers run this very release.
        runtime = {"py_modules": [*qbisect.__path__, *qbisect_workers.__path__], "env_vars": WORKER_ENVIRONMENT}
        return cluster_pool(
            catalog, Order(Workers.of(job.workers, cache_bytes, toolchains), job.address, {"runtime_env": runtime})
        )
    here = [toolchain for toolchain in toolchains if toolchain.is_here()]
    build_bytes = max((toolchain.memory_bytes for toolchain in here if job.builds), default=0)
    count = job.workers or capacity().workers(_model_bytes(job), cache_bytes, build_bytes)
    if count == 1:
        return _inline_pool(catalog, cache_bytes, toolchains)
    options = {
        "num_cpus": count,
        "num_gpus": 0,
        "resources": {toolchain.resource: 1 for toolchain in here},
        "object_store_memory": OBJECT_STORE_BYTES,
        "include_dashboard": False,
    }
    return private_pool(catalog, Order(Workers.of(count, cache_bytes, toolchains), options=options))


@contextmanager
def _inline_pool(catalog: Catalog, cache_bytes: int, toolchains: Sequence[ToolchainSpec]) -> Iterator[Pool]:
    with scratch_folder(Path(tempfile.gettempdir())) as blob_cache:
        yield InlinePool(catalog, blob_cache, cache_bytes, toolchains)


def _callers_ray() -> str | None:
    """The address of the Ray that this process has joined already."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


def _model_bytes(job: Job) -> int:
    """With --hb-config, the toolchain takes far more memory than any model that fits a board."""
    if job.float_model is None:
        return 0
    return sum(file.stat().st_size for file in (job.float_model, *external_files(job.float_model)))
