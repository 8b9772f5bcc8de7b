"""The cluster's side of a submitted job: unpack the inputs, run, and leave the outputs where Ray serves them."""

import hashlib
import json
import logging
import os
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from qbisect.cluster.parcel import write_archive
from qbisect.errors import NO_RESULT, InputError
from qbisect.job import log, output_folder
from qbisect.job.options import FUNCTIONS, make_job
from qbisect.pipeline import run_job
from qbisect.report import terminal
from qbisect_workers.pool.settings import DRIVER_ENVIRONMENT

ERROR_MARK, VERDICT_MARK = "Error: ", "verdict: "  # they start the last line of the log


def archive_name(job_id: str) -> str:
    return f"qbisect-{job_id}.zip"


def order_name(job_id: str) -> str:
    return f"qbisect-{job_id}.json"


def piece_name(job_id: str, number: int) -> str:
    return f"qbisect-{job_id}.{number}"


def drive(job_id: str) -> None:
    order = json.loads(_delivered(order_name(job_id)).read_bytes())
    pieces = [_delivered(piece_name(job_id, number)) for number in range(order["pieces"])]
    session = _join(order["code"])
    with _work_folder(session, _digest_of(pieces)) as work, _unpacked(pieces, work) as mirror:
        options = order["options"] | {"address": "auto", "output": work / "output", "mirror": mirror}
        options |= {name: f"{mirror}{options[name]}" for name in FUNCTIONS if ":" in options.get(name, "")}
        try:
            with terminal.showing_progress() as progress:
                result = run_job(make_job(options), progress)
        except InputError as error:
            raise InputError(str(error).replace(str(mirror), "")) from None
        with (session / "logs" / archive_name(job_id)).open("wb") as archive:
            names = output_folder.written_names(work / "output")
            write_archive(archive, {Path(name): work / "output" / name for name in names})
    terminal.say(f"{VERDICT_MARK}{result.verdict}. {result.summary}")


def _delivered(name: str) -> Path:
    """Ray has put the folder of each of the job's packages on the import path."""
    return next(path for folder in sys.path if (path := Path(folder, name)).is_file())


def _join(code: str) -> Path:
    """Returns Ray's folder on this node. Workers get our code alone, or each node would download all the inputs."""
    os.environ.update(DRIVER_ENVIRONMENT)  # before Ray is imported, which the submitter never does
    import ray

    from qbisect_workers.pool.actor import session_folder

    ray.init("auto", runtime_env={"py_modules": [code]}, log_to_driver=False, logging_level=logging.WARNING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `stop` clears the nodes
    return session_folder()


def _digest_of(pieces: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.read_bytes())
    return digest.hexdigest()[:32]


@contextmanager
def _work_folder(session: Path, inputs_key: str) -> Iterator[Path]:
    """A job that does not finish leaves its folder to the next job with the same inputs, which so resumes."""
    with ExitStack() as stack:
        for number in count():
            folder = session / "qbisect-jobs" / f"{inputs_key}-{number}"
            with suppress(Timeout):
                stack.enter_context(FileLock(folder.with_suffix(".lock"), timeout=0))
                break
        folder.mkdir(exist_ok=True)
        yield folder
        shutil.rmtree(folder)


@contextmanager
def _unpacked(pieces: Sequence[Path], work: Path) -> Iterator[Path]:
    mirror = work / "inputs"
    try:
        with tempfile.TemporaryFile(dir=work) as file:
            for piece in pieces:
                file.write(piece.read_bytes())
                piece.unlink()  # Ray would keep it in its cache
            with zipfile.ZipFile(file) as archive:
                archive.extractall(mirror)
        yield mirror
    finally:
        shutil.rmtree(mirror, ignore_errors=True)


def main(job_id: str) -> int:
    """Any verdict is a success. Ray shows other exit statuses as failed jobs."""
    try:
        with log.written_by(terminal.say):
            drive(job_id)
    except KeyboardInterrupt:
        return 128 + signal.SIGTERM
    except Exception as error:
        if not isinstance(error, InputError):
            terminal.say("".join(traceback.format_exception(error)))
        terminal.say(f"\n{ERROR_MARK}{log.message_for(error)}")
        return NO_RESULT
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
