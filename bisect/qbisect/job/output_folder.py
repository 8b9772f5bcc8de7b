"""The output folder: one run at a time, and files that are either whole or as they were."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from qbisect import schema
from qbisect.errors import InputError

RESULT, REPORT, MIXED, INT8 = "result.json", "report.html", "mixed.onnx", "int8.onnx"
FITTED = "float_fitted.onnx"
STATE = ".qbisect"  # it holds these:
LOCK, LOG_FILE, MEASUREMENTS, JOB, WRITTEN = "lock", "run.log", "measurements.sqlite", "job.json", "written.json"
UNSIGNED = "<the digest of this file>"


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Hold the folder, and give the place for the run's state. The system frees the lock if the process dies."""
    made = [path for path in (folder / STATE, folder, *folder.parents) if not path.exists()]
    (folder / STATE).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / STATE / LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder}: another run is using this folder. Wait for it, or give another with -o.") from None
    try:
        yield folder / STATE
    except InputError as error:
        lock.release()
        if (
            error.is_refusal
            and made
            and all(path.name.startswith((LOCK, LOG_FILE, MEASUREMENTS)) for path in made[0].iterdir())
        ):
            shutil.rmtree(made[0])
            with suppress(OSError):
                for path in made[1:]:
                    path.rmdir()
        raise
    finally:
        lock.release()


@contextmanager
def reading_inputs() -> Iterator[None]:
    """A job that is refused here leaves no new folder behind, unless something was built in it."""
    try:
        yield
    except InputError as error:
        error.is_refusal = True
        raise


def check_not_overwritten(folder: Path, names: Collection[str], inputs: Sequence[Path]) -> None:
    """Before any work: writing files of these names must lose nothing of the user's."""
    record = _Record(folder)
    for name in (RESULT, REPORT, *names):
        if _is_among(folder / name, inputs):
            raise InputError(f"{folder / name}: this run would write over its own input. Give another folder with -o.")
        record.check_replaceable(name)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written in full before any takes its place, so a full disk leaves the earlier set."""
    record, digests = _Record(folder), {name: _sha256(content) for name, content in files.items()}
    foreign = [name for name in files if not record.is_ours(name) and record.digest(name) != digests[name]]
    for name in foreign:
        record.check_replaceable(name)
    # First the record, which keeps the earlier digests too: a run may be killed between two files.
    written = record.written | {
        name: [digest] if name in foreign else [digest, record.digest(name)] for name, digest in digests.items()
    }
    contents = {f"{STATE}/{WRITTEN}": json.dumps(written).encode(), **files}
    drafts = {name: folder / STATE / f"{number}.draft" for number, name in enumerate(contents)}
    try:
        for name, draft in drafts.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        _set_aside(folder, [name for name in foreign if os.path.lexists(folder / name)])
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_run(
    folder: Path, result: schema.Result, files: Mapping[str, bytes], inputs: Sequence[Path] = ()
) -> schema.Result:
    """Returns the result as written. Files that an earlier run wrote and this one does not would be stale, and go."""
    record = _Record(folder)
    earlier = [name for name in record.listed - {RESULT, *files} if not _is_among(folder / name, inputs)]
    stale = [name for name in earlier if record.is_ours(name)]
    write_files(folder, {**files, RESULT: _encoded(result, {name: _sha256(files[name]) for name in files})})
    _set_aside(folder, [name for name in earlier if name not in record.written and record.digest(name)])
    for name in stale:
        (folder / name).unlink(missing_ok=True)
        with suppress(OSError):  # the folder holds other files
            (folder / name).parent.rmdir()
    return read_result(folder)


def add_file(folder: Path, result: schema.Result, name: str, content: bytes) -> None:
    """The result lists it, so that the next run removes it."""
    listed = result.model_copy(update={"files": list(dict.fromkeys([*result.files, name]))})
    write_files(folder, {name: content, RESULT: _encoded(listed, _Record(folder).in_result | {name: _sha256(content)})})


def written_names(folder: Path) -> set[str]:
    """The files of the run in this folder, its result included."""
    return _Record(folder).listed


def is_own_name(name: str) -> bool:
    """Names come from a result.json or an archive, which must not lead out of the folder on any system."""
    return all(part and not part.startswith(".") and not {*part} & {*"\\:\0"} for part in name.split("/"))


class _Record:
    """What qbisect wrote in a folder, by digest. The result holds the digests too, as users may delete STATE."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.listed = folder, set[str]()
        self.in_result: dict[str, str] = {}
        self.written: dict[str, list[str | None]] = {}
        with suppress(OSError, ValueError, TypeError):
            self.written = dict(json.loads((folder / STATE / WRITTEN).read_bytes()))
        with suppress(InputError):
            files, content = read_result(folder).files, (folder / RESULT).read_bytes()
            self.in_result = json.loads(content).get("digests", {})
            self.listed = {RESULT, *filter(is_own_name, [*files, *self.in_result])}
            for name, digest in self.in_result.items():
                if name == RESULT and _sha256(content.replace(digest.encode(), UNSIGNED.encode())) == digest:
                    digest = _sha256(content)
                self.written.setdefault(name, []).append(digest)

    def digest(self, name: str) -> str | None:
        if (path := self.folder / name).is_symlink() or not path.is_file():
            return None
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def is_ours(self, name: str) -> bool:
        return (digest := self.digest(name)) is not None and digest in self.written.get(name, ())

    def check_replaceable(self, name: str) -> None:
        """Set aside are a compiler's files in a subfolder, and those of an earlier run that left no digests."""
        can_go_aside = "/" in name or (name in self.listed and name not in self.written)
        if os.path.lexists(self.folder / name) and not (can_go_aside or self.is_ours(name)):
            raise InputError(
                f"{self.folder / name}: qbisect did not write this file, or it was changed since. "
                "It will not be replaced. Move it away, or give another folder with -o."
            )


def _set_aside(folder: Path, names: Sequence[str]) -> None:
    for name in names:
        kept = next(path for number in count(1) if not os.path.lexists(path := folder / f"earlier-{number}" / name))
        kept.parent.mkdir(parents=True, exist_ok=True)
        (folder / name).rename(kept)


def _is_among(path: Path, inputs: Sequence[Path]) -> bool:
    return any(path.resolve() == given.resolve() for given in inputs)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _encoded(result: schema.Result, digests: Mapping[str, str]) -> bytes:
    """The result's own digest is that of its text with UNSIGNED in that place."""
    whole = result.as_json() | {"digests": {**digests, RESULT: UNSIGNED}}
    content = json.dumps(whole, indent=1, ensure_ascii=False, allow_nan=False).encode(errors="replace")
    return content.replace(UNSIGNED.encode(), _sha256(content).encode())


def read_result(folder: Path) -> schema.Result:
    try:
        written = json.loads((folder / RESULT).read_bytes())
        if (version := int(written["format_version"])) > schema.FORMAT_VERSION:
            raise InputError(f"{folder}: a later qbisect wrote it, in format {version}. Upgrade qbisect.")
        return schema.Result.model_validate(written)
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder}: it has no readable {RESULT}. Give the output folder of a finished run.") from None
