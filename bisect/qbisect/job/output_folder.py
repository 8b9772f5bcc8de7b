"""The output folder: one run at a time, and files that are either whole or as they were."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from qbisect import schema
from qbisect.errors import InputError

RESULT, REPORT, MIXED, INT8 = "result.json", "report.html", "mixed.onnx", "int8.onnx"
FITTED = "float_fitted.onnx"
STATE = ".qbisect"  # the lock, and these:
MEASUREMENTS, JOB, WRITTEN = "measurements.sqlite", "job.json", "written.json"


@contextmanager
def claimed(folder: Path) -> Iterator[Path]:
    """Hold the folder, and give the place for the run's state. The system frees the lock if the process dies."""
    (folder / STATE).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / STATE / "lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{folder}: another run is using this folder. Wait for it, or give another with -o.") from None
    try:
        yield folder / STATE
    finally:
        lock.release()


def check_not_overwritten(folder: Path, names: Collection[str], inputs: Sequence[Path]) -> None:
    """Before any work: writing files of these names must lose nothing of the user's."""
    for name in (RESULT, REPORT, *names):
        if _is_among(folder / name, inputs):
            raise InputError(f"{folder / name}: this run would write over its own input. Give another folder with -o.")
        _check_ours(folder / name)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written in full before any takes its place, so a full disk leaves the earlier set."""
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    for name in files:
        _check_ours(folder / name, digests[name])
    written = _written(folder)
    # First the record, which keeps the earlier digests too: a run may be killed between two files.
    for name, digest in digests.items():
        written[name] = [*filter(None, [_digest(folder / name)]), digest]
    contents = {f"{STATE}/{WRITTEN}": json.dumps(written).encode(), **files}
    drafts = {name: folder / STATE / f"{Path(name).name}.draft" for name in contents}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(contents[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_run(folder: Path, result: schema.Result, files: Mapping[str, bytes], inputs: Sequence[Path] = ()) -> None:
    """The result comes last. Files that an earlier run wrote and this one does not would be stale, and go."""
    earlier = (folder / name for name in _listed(folder) - files.keys() - {RESULT})
    stale = [path for path in earlier if _is_ours(path) and not _is_among(path, inputs)]
    write_files(folder, {**files, RESULT: _encoded(result)})
    for path in stale:
        path.unlink(missing_ok=True)


def add_file(folder: Path, result: schema.Result, name: str, content: bytes) -> None:
    """The result lists it, so that the next run removes it."""
    listed = result.model_copy(update={"files": list(dict.fromkeys([*result.files, name]))})
    write_files(folder, {name: content, RESULT: _encoded(listed)})


def is_own_name(name: str) -> bool:
    """Names come from a result.json or an archive, which must not lead out of the folder."""
    return Path(name).name == name and not name.startswith(".")


def _check_ours(path: Path, new_digest: str = "") -> None:
    if os.path.lexists(path) and not _is_ours(path) and _digest(path) != new_digest:
        raise InputError(
            f"{path}: qbisect did not write this file, or it was changed since. It will not be replaced. "
            "Move it away, or give another folder with -o."
        )


def _is_ours(path: Path) -> bool:
    """By its digest. A folder without that record, as one of an early release, goes by what its result lists."""
    digest, written = _digest(path), _written(path.parent)
    return digest is not None and (
        digest in written[path.name] if path.name in written else path.name in _listed(path.parent)
    )


def _is_among(path: Path, inputs: Sequence[Path]) -> bool:
    return any(path.resolve() == given.resolve() for given in inputs)


def _digest(path: Path) -> str | None:
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _written(folder: Path) -> dict[str, list[str]]:
    try:
        return json.loads((folder / STATE / WRITTEN).read_bytes())
    except (OSError, ValueError):
        return {}


def _listed(folder: Path) -> set[str]:
    try:
        return {RESULT, *filter(is_own_name, read_result(folder).files)}
    except InputError:
        return set()


def _encoded(result: schema.Result) -> bytes:
    return json.dumps(result.as_json(), indent=1, ensure_ascii=False, allow_nan=False).encode(errors="replace")


def read_result(folder: Path) -> schema.Result:
    try:
        written = json.loads((folder / RESULT).read_bytes())
        if (version := int(written["format_version"])) > schema.FORMAT_VERSION:
            raise InputError(f"{folder}: a later qbisect wrote it, in format {version}. Upgrade qbisect.")
        return schema.Result.model_validate(written)
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder}: it has no readable {RESULT}. Give the output folder of a finished run.") from None
