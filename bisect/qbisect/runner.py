"""A job from start to end: inputs, workers, the search, the output folder."""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import qbisect_workers
from qbisect import outputs
from qbisect.case import Case, open_case
from qbisect.errors import InputError
from qbisect.horizon.config import MODEL
from qbisect.horizon.rewriting import REWRITTEN_MODEL
from qbisect.investigation import Investigation
from qbisect.job import Job
from qbisect.lab import Lab, Pool
from qbisect.mixed import mixed_model
from qbisect.progress import Progress
from qbisect.report import render_report
from qbisect.result import describe
from qbisect.service.connection import check_cluster
from qbisect.study import Study
from qbisect_workers.connection import joined_ray, private_ray, usable_cpus
from qbisect_workers.runtime import ModelError
from qbisect_workers.toolchain import RESOURCE, find_hb_mapper


def run_job(job: Job, progress: Progress) -> dict[str, Any]:
    case = open_case(job)
    built_from = [case.config.path, *case.config.paths(MODEL, "onnx_model")] if case.config else []
    outputs.check_not_overwritten(job.output, [*filter(None, (job.float_model, job.quantized_model)), *built_from])
    if job.toolchain and case.build and not job.address and not find_hb_mapper(str(job.toolchain)):
        raise InputError(
            f"--toolchain {job.toolchain}: it has no bin/hb_mapper. Give the Python environment that holds hb_mapper."
        )
    try:
        with outputs.claimed(job.output) as state, _workers(case) as pool:
            return run_case(case, pool, state, progress)
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"{job.output}: {error}. Make room or mend that, then run the same command: it resumes. "
            f"If {outputs.STATE}/ there is damaged, delete it."
        ) from None
    except ModelError as error:
        raise InputError(f"{case.pair.quantized_path}: the run stopped. {error}.") from None


def run_case(case: Case, pool: Pool, state: Path, progress: Progress) -> dict[str, Any]:
    with closing(Lab(pool, state / "measurements.sqlite", progress)) as lab:
        found = Investigation(
            case, Study(lab, case.catalog, case.pair.twin, case.samples, case.metric), pool.has_toolchain
        )
        found.run()
        result = describe(found)
    files = {case.target.file: case.target.config(result).encode()}
    if case.pair.twin.dialect == "qdq":
        files[outputs.MIXED] = mixed_model(case.pair.twin, found.plan).SerializeToString()
    if rewritten := case.rewritten_model(found.plan):
        files[REWRITTEN_MODEL] = rewritten
    result["files"] = [*files, outputs.REPORT]
    files[outputs.REPORT] = render_report(result, case.target.file, files[case.target.file].decode()).encode(
        errors="replace"
    )
    outputs.write_run(case.job.output, result, files)
    return result


@contextmanager
def _workers(case: Case) -> Iterator[Pool]:
    job = case.job
    toolchain = str(job.toolchain.absolute()) if job.toolchain else None
    with ExitStack() as stack:
        if job.address:
            check_cluster(job.address)
            stack.enter_context(joined_ray(job.address, [Path(__file__).parent, Path(qbisect_workers.__file__).parent]))
        else:
            stack.enter_context(
                private_ray(job.workers or usable_cpus(), {RESOURCE: 1} if find_hb_mapper(toolchain) else {})
            )
        from qbisect_workers.pool import Pool as RayPool  # it imports Ray, which must come after Ray's settings

        yield stack.enter_context(closing(RayPool(case.catalog, job.workers, job.cache_mib * 2**20, toolchain)))
