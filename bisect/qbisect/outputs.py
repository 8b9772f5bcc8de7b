"""The output folder: one run at a time, and files that are either whole or as they were."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from qbisect.errors import InputError
from qbisect.horizon.rewriting import REWRITTEN_MODEL
from qbisect.result import FORMAT_VERSION
from qbisect.targets import TARGETS, target_named
from qbisect.targets.bpu import is_rewritten
from qbisect.targets.protocol import Result

RESULT, REPORT, MIXED = "result.json", "report.html", "mixed.onnx"
STATE = ".qbisect"  # the lock and the measurements
OWN_FILES = frozenset([RESULT, REPORT, MIXED, REWRITTEN_MODEL, *(target.file for target in TARGETS.values())])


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


def check_not_overwritten(folder: Path, inputs: Sequence[Path]) -> None:
    for path in inputs:
        if path.name in OWN_FILES and path.resolve().parent == folder.resolve():
            raise InputError(f"{path}: this run would write over its own input. Give another folder with -o.")


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """All are written in full before any takes its place, so a full disk leaves the earlier set."""
    drafts = {name: folder / STATE / f"{name}.draft" for name in files}
    try:
        for name, draft in drafts.items():
            with draft.open("wb") as file:
                file.write(files[name])
                file.flush()
                os.fsync(file.fileno())
        for name, draft in drafts.items():
            draft.replace(folder / name)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_run(folder: Path, result: Result, files: Mapping[str, bytes]) -> None:
    """The result comes last. Files that an earlier run wrote and this one does not would be stale, and go."""
    try:
        earlier = set(read_result(folder)["files"]) & OWN_FILES
    except (InputError, KeyError):
        earlier = set()
    write_files(
        folder,
        {**files, RESULT: _encoded(result)},
    )
    for name in earlier - files.keys() - {RESULT}:
        (folder / name).unlink(missing_ok=True)


def _encoded(result: Result) -> bytes:
    return json.dumps(result, indent=1, ensure_ascii=False, allow_nan=False).encode(errors="replace")


def read_result(folder: Path) -> dict[str, Any]:
    try:
        result = json.loads((folder / RESULT).read_bytes())
        version = int(result["format_version"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{folder}: it has no readable {RESULT}. Give the output folder of a finished run.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{folder}: a later qbisect wrote it, in format {version}. Upgrade qbisect.")
    return result


def emit(folder: Path, target_name: str) -> tuple[Path, list[str]]:
    """Write a finished run's plan for a target. Returns the file, and what to know about it."""
    target, result = target_named(target_name), read_result(folder)
    if any(override["remedy"] == "cpu" for override in result["overrides"]) and target_name != "hb_mapper":
        raise InputError(
            f"{folder}: its plan moves nodes to an X3's CPU, which {target_name} cannot do. Run anew for it."
        )
    with claimed(folder):
        result["files"] = list(dict.fromkeys([*result["files"], target.file]))  # so that the next run removes it
        write_files(folder, {target.file: target.config(result).encode(), RESULT: _encoded(result)})
    notes = [target.how_to_apply(shlex.quote(str(folder / target.file)))]
    if target.file != target_named(result["target"]).file:
        notes.append(
            f"The plan was chosen and measured for {result['target']}. "
            f"It is unverified on {target_name}, whose costs and names may differ."
        )
    in_full = target.sets_ranges or (target_name == "hb_mapper" and is_rewritten(result))
    if not in_full and {"range", "weights"} & {override["remedy"] for override in result["overrides"]}:
        notes.append(f"{target_name} takes neither ranges nor 16-bit weights, so this file has only the plan's int16.")
    return folder / target.file, notes


def next_steps(result: dict[str, Any], folder: Path) -> list[str]:
    """What to run or open now, with paths that a shell takes as they are."""
    steps = []
    if result["overrides"]:
        target = target_named(result["target"])
        if MIXED in result["files"]:
            short = "" if result["verdict"] == "fixed" else ", which falls short"
            steps.append(f"{shlex.quote(str(folder / MIXED))} is the model with the plan applied{short}.")
        if result["target"] == "hb_mapper" and not result["hb_config"]:
            steps.append(f"Merge {shlex.quote(str(folder / target.file))} into your hb_mapper config, and build again.")
        else:
            steps.append(target.how_to_apply(shlex.quote(str(folder / target.file))))
    return [*steps, f"python -m webbrowser {shlex.quote((folder / REPORT).absolute().as_uri())}"]
