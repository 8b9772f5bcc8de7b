"""The submitter's side of a job: sending it, and reading what its driver leaves."""

import io
import json
import secrets
import tempfile
import zipfile
from pathlib import Path

import qbisect
import qbisect_workers
from qbisect import schema
from qbisect.cluster import driver
from qbisect.cluster.client import Client, Details, package_uri
from qbisect.cluster.parcel import Files, Parcel, write_archive
from qbisect.errors import NO_RESULT, InputError
from qbisect.job import output_folder
from qbisect.report import terminal
from qbisect_workers.pool.settings import WORKER_ENVIRONMENT

PIECE_BYTES = 64 * 2**20  # Ray takes packages of up to 100 MiB
LABEL = "qbisect"  # the key in a job's metadata that marks it as ours, and names its model
JOB_ENVIRONMENT = {
    "RAY_JOB_STOP_WAIT_TIME_S": "15",  # for the driver to clear the nodes, before Ray kills it
    "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",  # so that the driver can leave the inputs out of its workers' environment
}
# The `python` on a node's PATH need not be Ray's. Ray's own runs this when it starts the process that starts the job.
NAME_PYTHON = b"import os, sys\nos.environ['QBISECT_PYTHON'] = sys.executable\n"


def send(client: Client, parcel: Parcel) -> str:
    """The inputs travel as packages of the job's runtime environment, which Ray unpacks on the head."""
    job, job_id = parcel.job, f"qb-{secrets.token_hex(5)}"

    def upload(files: Files) -> str:
        stream = io.BytesIO()
        write_archive(stream, files)
        return package_uri(client.upload(stream.getvalue()))

    with tempfile.TemporaryFile() as archive:
        write_archive(archive, parcel.files)
        archive.seek(0)
        contents = iter(lambda: archive.read(PIECE_BYTES), b"")
        pieces = [upload({Path(driver.piece_name(job_id, n)): piece}) for n, piece in enumerate(contents)]
    code = upload(_our_code())
    options = job.as_options()
    order = json.dumps({"options": options, "pieces": len(pieces), "code": code}).encode()
    start = upload({Path(driver.order_name(job_id)): order, Path("sitecustomize.py"): NAME_PYTHON})
    environment = {"py_modules": [code, start, *pieces], "env_vars": WORKER_ENVIRONMENT | JOB_ENVIRONMENT}
    client.submit(
        {
            "submission_id": job_id,
            # A shell reads this, so it holds no text of the user's.
            "entrypoint": f'exec "$QBISECT_PYTHON" -m {driver.__name__} {job_id}',
            "runtime_env": environment,
            "metadata": {LABEL: str(job.hb_config or job.quantized_model or job.float_model)},
        }
    )
    return job_id


def state_of(job: Details) -> str:
    return "finished" if job["status"] == "SUCCEEDED" else job["status"].lower()


def news_of(job: Details, log: str) -> str:
    """The verdict, the reason for the failure, or how far the job is."""
    if job["status"] == "FAILED":
        if job["driver_exit_code"] == NO_RESULT:
            return log.rpartition(f"\n{driver.ERROR_MARK}")[2].strip()
        first, *rest = (job["message"] or "").strip().split("\n")
        reason = "\n".join([first.partition(", last available logs")[0], *rest[-1:]])
        return f"{reason}\nSubmitting the job again resumes it."
    marks = (terminal.PROGRESS_MARK, driver.VERDICT_MARK)
    return next((line for line in reversed(log.split("\n")) if line.startswith(marks)), "")


def receive(client: Client, job: Details, folder: Path) -> schema.Result:
    """Write a finished job's output folder, and return its result."""
    job_id = job["submission_id"]
    if LABEL not in (job["metadata"] or {}):
        raise InputError(f"{job_id} is no qbisect job. `qbisect jobs` lists those.")
    if job["status"] == "FAILED":
        raise InputError(f"Job {job_id} failed. {news_of(job, client.log(job))}\n`qbisect logs` shows its log.")
    if job["status"] != "SUCCEEDED":
        remedy = "Submit it again: it resumes." if job["status"] == "STOPPED" else "Add --wait to wait for it."
        raise InputError(f"Job {job_id} is {state_of(job)}, and has no result. {remedy}")
    try:
        with zipfile.ZipFile(io.BytesIO(client.download(job, driver.archive_name(job_id)))) as archive:
            files = {name: archive.read(name) for name in archive.namelist() if output_folder.is_own_name(name)}
        result = schema.Result.model_validate_json(files.pop(output_folder.RESULT))
    except (zipfile.BadZipFile, KeyError, ValueError):
        raise InputError(f"Job {job_id}: its result came back damaged. Fetch it again.") from None
    output_folder.check_not_overwritten(folder, files, [Path(job["metadata"][LABEL])])
    with output_folder.claimed(folder):
        return output_folder.write_run(folder, result, files)


def _our_code() -> Files:
    """So that the cluster needs only the dependencies, and runs the submitter's release."""
    folders = [Path(package.__path__[0]) for package in (qbisect, qbisect_workers)]
    return {
        file.relative_to(folder.parent): file
        for folder in folders
        for file in folder.rglob("*")
        if file.is_file() and "__pycache__" not in file.parts
    }
