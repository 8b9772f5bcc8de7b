"""The job of a run, kept in its output folder, so that `try` can go on from there."""

import json
import shutil
from pathlib import Path

from qbisect import schema
from qbisect.errors import InputError
from qbisect.job import output_folder
from qbisect.job.functions import CALLABLE
from qbisect.job.options import FUNCTIONS, GOALS, Job, make_job
from qbisect.job.output_folder import JOB, MEASUREMENTS, STATE
from qbisect.wording import speaking


def store_job(job: Job, state: Path) -> None:
    (state / JOB).write_text(json.dumps(job.as_options()))


def job_after(folder: Path, output: Path, goal: str | None) -> Job:
    """The job of a finished run, for another folder, which starts with that run's plan and measurements."""
    result = output_folder.read_result(folder)
    with speaking(result.lang):
        return _job_after(folder, result, output, goal)


def _job_after(folder: Path, result: schema.Result, output: Path, goal: str | None) -> Job:
    if output.resolve() == folder.resolve():
        raise InputError(f"-o {output}: that would replace the run itself. Give another folder.")
    try:
        options = json.loads((folder / STATE / JOB).read_bytes())
    except (OSError, ValueError):
        raise InputError(
            f"{folder}: it does not say which models and samples were run. "
            "Run the same job into that folder on this machine, and try again."
        ) from None
    if callables := [name for name in FUNCTIONS if options.get(name, "").startswith(f"{CALLABLE}:")]:
        raise InputError(
            f"{folder}: its {callables[0]} was a function in Python, which is not stored. "
            "Run the job again with that as FILE.py:function."
        )
    if goal is not None:
        options |= dict.fromkeys(GOALS) | {"goal": goal}
    elif "recover" in options and result.verdict == "fixed":  # the score that this share of the gap came to
        options |= {"recover": None, "goal": result.metric.goal}
    job = make_job(options | {"output": output, "start_from": folder})
    try:
        with output_folder.claimed(folder) as theirs, output_folder.claimed(output) as ours:
            if (theirs / MEASUREMENTS).is_file() and not (ours / MEASUREMENTS).exists():
                shutil.copyfile(theirs / MEASUREMENTS, ours / MEASUREMENTS)
    except OSError as error:
        raise InputError(f"{output}: {error}. Correct that, or give another folder with -o.") from None
    return job
