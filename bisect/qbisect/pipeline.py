"""A job from start to end: the stages in order."""

import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from qbisect import schema
from qbisect.diagnose.findings import Findings, diagnose
from qbisect.errors import InputError
from qbisect.evaluate.accuracy import with_true_scores
from qbisect.evaluate.evaluator import Evaluator
from qbisect.evaluate.executor import CachedExecutor, Pool
from qbisect.evaluate.workers import workers_for
from qbisect.inputs import Inputs, open_inputs
from qbisect.inputs.models import shared_weights
from qbisect.job import output_folder, progress
from qbisect.job.options import Job
from qbisect.job.stored import store_job
from qbisect.remedies.user_overrides import UserOverrides
from qbisect.report import render_report
from qbisect.report.cpu import restated
from qbisect.report.result import describe
from qbisect.report.worst_samples import SampleView, view_worst_samples
from qbisect.search.baseline import measure_baseline
from qbisect.search.plan import model_files
from qbisect.search.search import search
from qbisect.search.speed import timed
from qbisect.wording import speaking
from qbisect_workers.runtimes.sessions import ModelError


def run_job(job: Job, shown: progress.Progress, user_overrides: UserOverrides | None = None) -> schema.Result:
    with speaking(job.lang), shared_weights(job):
        return _run(open_inputs(job, user_overrides), shown)


def _run(inputs: Inputs, shown: progress.Progress) -> schema.Result:
    job = inputs.job
    try:
        with output_folder.claimed(job.output) as state, workers_for(job, inputs.catalog) as pool:
            return run_on(pool, inputs, state, shown)
    except (OSError, sqlite3.Error) as error:
        raise InputError(
            f"{job.output}: {error}. Free some disk space or correct that, then run the same command: it resumes. "
            f"If {output_folder.STATE}/ there is damaged, delete it."
        ) from None
    except ModelError as error:
        raise InputError(f"{inputs.pair.quantized_path}: the run stopped. {error}.") from None


def run_on(pool: Pool, inputs: Inputs, state: Path, shown: progress.Progress) -> schema.Result:
    with (
        speaking(inputs.job.lang),
        closing(CachedExecutor(pool, state / output_folder.MEASUREMENTS, shown)) as executor,
    ):
        result, files, views = run_stages(inputs, executor)
    config = inputs.backend.config(result)
    page = render_report(result, inputs.backend.file, config, views)
    texts = {inputs.backend.file: config, output_folder.REPORT: page}
    files |= {name: text.encode(errors="replace") for name, text in texts.items()}
    output_folder.write_run(inputs.job.output, result, files, inputs.user_files)
    store_job(inputs.job, state)
    return result


def run_stages(inputs: Inputs, executor: CachedExecutor) -> tuple[schema.Result, dict[str, bytes], list[SampleView]]:
    """The result, the model files of its plan, and the worst samples for the page."""
    backend, quant, samples = inputs.backend, inputs.pair.quant, inputs.samples
    evaluator = Evaluator(executor, inputs.catalog, quant, samples, inputs.metric)
    toolchain = backend.toolchain(evaluator, inputs.pair)
    executor.progress.schedule(len(quant.groups), len(samples.search), toolchain.budget * toolchain.effort)

    executor.progress.enter(progress.MEASURING)
    baseline, findings = measure_baseline(inputs, evaluator, toolchain), Findings(evaluator)
    if baseline.needs_plan:
        executor.progress.enter(progress.DIAGNOSING)
        faults = baseline.given.faults
        findings = diagnose(evaluator, backend.all_int16(quant)).adding(faults.culprits, faults.trees)
    inputs, plan, verdict = search(inputs, baseline, findings, toolchain)

    executor.progress.enter(progress.REPORTING)
    plan = timed(inputs, evaluator, toolchain, plan)
    models = model_files(inputs, plan)
    result = restated(describe(inputs, baseline, findings, plan, verdict, list(models)), plan)
    if inputs.truth:
        probes = {role: trial.artefact.probe for role, trial in plan.roles.items()}
        result = with_true_scores(
            result, replace(evaluator, quant=plan.quant), inputs.truth, toolchain.reference, probes
        )
    return result, models, view_worst_samples(inputs, evaluator, plan, toolchain.reference, result)
