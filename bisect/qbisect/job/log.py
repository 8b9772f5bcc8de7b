"""The log of a run: a file in its output folder and, if asked for, the terminal."""

import logging
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qbisect.errors import InputError
from qbisect.job.output_folder import LOG_FILE, MEASUREMENTS, STATE

LOG = logging.getLogger(__name__)
PACKAGES = ("qbisect", "qbisect_workers")
NOTE = "The log is in "
SHOWN_CHARACTERS = 200


class _Lines(logging.Handler):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write = write
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a full disk is reported by the work that it stops
            self._write(self.format(record))


@contextmanager
def written_by(write: Callable[[str], object]) -> Iterator[None]:
    handler = _Lines(write)
    with ExitStack() as stack:
        for logger in map(logging.getLogger, PACKAGES):
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.propagate = False  # ONNX Runtime's quantizer gives the root logger a handler that prints
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield


@contextmanager
def kept_in(output: Path) -> Iterator[None]:
    """An error that ends the run is logged, and gets a note that says where."""
    path = output / STATE / LOG_FILE
    with path.open("wb", buffering=0) as file, written_by(lambda line: file.write(_encoded(line))):
        try:
            yield
        except (Exception, SystemExit) as error:
            LOG.info("The run stopped", exc_info=True)
            if isinstance(error, InputError) and (error.is_refusal or not (path.parent / MEASUREMENTS).exists()):
                error.is_refusal = True
            else:
                error.add_note(f"{NOTE}{path}")
            raise


def message_for(error: BaseException) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'A file'}: {error.strerror}. Correct that, then run the same command."
    if isinstance(error, MemoryError):
        return "Memory is full. Lower --workers or --cache-mib, then run the same command: it resumes."
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0].removesuffix(": ")[:SHOWN_CHARACTERS]
    return (
        f"qbisect stopped on an unexpected error ({first_line}). The same command resumes. "
        "If it stops again, please report this with the log."
    )


def note_for(error: BaseException) -> str | None:
    """Where to find the log. Input that was refused before the run began needs none."""
    return _note_on(error) or (None if isinstance(error, InputError) else _note_after_saving(error))


def _note_on(error: BaseException | None) -> str | None:
    if error is None:
        return None
    notes = (note for note in getattr(error, "__notes__", ()) if note.startswith(NOTE))
    return next(notes, None) or _note_on(error.__context__)


def _note_after_saving(error: BaseException) -> str:
    """For an error outside a run, which has no folder for its log. Without any free disk, the note is the log."""
    text = "".join(traceback.format_exception(error))
    try:
        with tempfile.NamedTemporaryFile(prefix="qbisect-", suffix=".log", delete=False) as file:
            file.write(_encoded(text))
    except OSError:
        return text
    return f"{NOTE}{file.name}"


def _encoded(line: str) -> bytes:
    return f"{line}\n".encode(errors="replace")
