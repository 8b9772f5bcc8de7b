"""A finished run's plan, written for another target."""

import shlex
from pathlib import Path

from qbisect.backends import backend_named
from qbisect.errors import InputError, listing
from qbisect.job import output_folder


def emit(folder: Path, target_name: str) -> tuple[Path, list[str]]:
    """Returns the file, and what to know about it."""
    backend, result = backend_named(target_name), output_folder.read_result(folder)
    theirs = backend_named(result.target)
    on_cpu = any(override.remedy == "cpu" for override in result.overrides)  # only its own compiler moves nodes there
    if backend is not theirs and (backend.stands_alone or theirs.stands_alone or on_cpu):
        raise InputError(
            f"{folder}: a plan for {result.target} cannot be written for {backend.name}. Run again for that target."
        )
    with output_folder.claimed(folder):
        output_folder.add_file(folder, result, backend.file, backend.config(result).encode())
    path = shlex.quote(str(folder / backend.file))
    notes = [*filter(None, (backend.how_to_apply(path), backend.command(path, result)))]
    if backend.file != theirs.file:
        notes.append(
            f"The plan was chosen and measured for {result.target}. "
            f"It is unverified on {backend.name}, whose costs and names may differ."
        )
    if omitted := backend.omits(result):
        names = listing(f"{override.tensor} ({override.remedy})" for override in omitted)
        notes.append(f"{backend.file} cannot express this part of the plan: {names}.")
    listed = {"unsigned", *(remedy for override in result.overrides for remedy in override.remedies)}
    lost = [change.remedy for change in result.changes if change.remedy not in listed]
    if result.ranges:
        notes.append(f"It is for {output_folder.FITTED}, which has the plan's weights, and not for your float model.")
    elif lost and output_folder.MIXED in result.files and not backend.stands_alone:
        notes.append(f"Only {output_folder.MIXED} holds these changes, and the score needs them: {listing(lost)}.")
    return folder / backend.file, notes
