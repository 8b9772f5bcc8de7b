"""A job from start to end: the stages in order."""

import sqlite3
import time
from contextlib import closing

from qbisect import schema
from qbisect.backends import toolchains_for
from qbisect.errors import InputError
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.executor import CachedExecutor
from qbisect.evaluate.workers import workers_for
from qbisect.inputs import Inputs, open_inputs
from qbisect.inputs.models import shared_weights
from qbisect.job import output_folder
from qbisect.job.options import Job
from qbisect.job.progress import Progress
from qbisect.job.stored import store_job
from qbisect.model.onnx_files import stand_alone
from qbisect.remedies.user_overrides import UserOverrides
from qbisect.report import render_report
from qbisect.report.result import describe
from qbisect.report.worst_samples import view_worst_samples
from qbisect.search.plan import make_plan
from qbisect.search.verdict import judge
from qbisect.wording import speaking
from qbisect_workers.runtimes.sessions import ModelError
from qbisect_workers.tasks.blobs import Catalog


def run_job(job: Job, shown: Progress, user_overrides: UserOverrides | None = None) -> schema.Result:
    started, catalog = time.monotonic(), Catalog()
    with speaking(job.lang), shared_weights():
        try:
            with (
                output_folder.claimed(job.output) as state,
                workers_for(job, catalog, toolchains_for(job)) as pool,
                closing(CachedExecutor(pool, state / output_folder.MEASUREMENTS, shown)) as executor,
            ):
                result = run_stages(open_inputs(job, user_overrides, catalog, executor), executor, started)
                store_job(job, state)
                return result
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"{job.output}: {error}. Free some disk space or correct that, then run the same command: it resumes. "
                f"If {output_folder.STATE}/ there is damaged, delete it."
            ) from None
        except ModelError as error:
            raise InputError(
                f"{job.quantized_model or job.float_model or job.output}: the run stopped. {error}."
            ) from None


def run_stages(inputs: Inputs, executor: CachedExecutor, started: float) -> schema.Result:
    job, backend = inputs.job, inputs.backend
    plan = make_plan(
        inputs, Evaluator(executor, inputs.catalog, inputs.pair.quant, inputs.samples, inputs.metric), started
    )
    files = dict(plan.delivery.files)
    if job.quantizes_first and inputs.pair.quant.is_qdq:
        files[output_folder.INT8] = inputs.pair.quantized_path.read_bytes()
    for name in [name for name in files if name in (output_folder.MIXED, output_folder.FITTED, output_folder.INT8)]:
        files |= stand_alone(name, files[name])
    result = describe(plan, judge(plan), list(files))
    report = render_report(result, backend, view_worst_samples(plan, result))
    files |= {backend.file: backend.config(result).encode(errors="replace"), **report}
    result = result.model_copy(update={"files": list(dict.fromkeys([*result.files, *report]))})
    return output_folder.write_run(job.output, result, files, inputs.source.user_files)
