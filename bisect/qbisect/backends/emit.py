"""A finished run's plan, written for another target."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from qbisect import schema
from qbisect.backends import Backend, backend_named
from qbisect.errors import InputError, listing
from qbisect.job import output_folder
from qbisect.job.output_folder import FITTED, MIXED
from qbisect.wording import speaking, tr


def emit(folder: Path, target_name: str) -> tuple[Path, list[str]]:
    """Returns the file, and what to know about it."""
    result = output_folder.read_result(folder)
    with speaking(result.lang):
        backend, theirs = backend_named(target_name), backend_named(result.target)
        on_cpu = any(override.remedy == "cpu" for override in result.overrides)  # only its own compiler does that
        if backend is not theirs and (backend.stands_alone or theirs.stands_alone or on_cpu):
            raise InputError(
                f"{folder}: a plan for {result.target} cannot be written for {backend.name}. Run again for that target."
            )
        with output_folder.claimed(folder):
            output_folder.add_file(folder, result, backend.file, backend.config(result).encode())
        path = shlex.quote(str(folder / backend.file))
        how = filter(None, (backend.how_to_apply(path), backend.command(path, result)))
        return folder / backend.file, [*how, *_caveats(result, backend, theirs)]


def _caveats(result: schema.Result, backend: Backend, theirs: Backend) -> Iterator[str]:
    if backend.file != theirs.file:
        yield tr(
            "The plan was chosen and measured for {theirs}. "
            "It is unverified on {target}, whose costs and names may differ.",
            theirs=theirs.name,
            target=backend.name,
        )
    yield from omissions(backend, result)
    listed = {"unsigned", *(remedy for override in result.overrides for remedy in override.remedies)}
    lost = [change.remedy for change in result.changes if change.remedy not in listed]
    if result.ranges:
        yield tr("It is for {model}, which has the plan's weights, and not for your float model.", model=FITTED)
    elif lost and MIXED in result.files and not backend.stands_alone:
        yield tr("Only mixed.onnx holds these changes, and the score needs them: {changes}.", changes=listing(lost))


def omissions(backend: Backend, plan: schema.Prescription) -> list[str]:
    """A note, if its file leaves something out."""
    names = listing((f"{override.tensor} ({override.remedy})" for override in backend.omits(plan)), 4)
    return (
        [tr("{file} cannot express this part of the plan: {names}.", file=backend.file, names=names)] if names else []
    )
