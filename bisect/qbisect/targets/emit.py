"""A finished run's plan, written for another target."""

import shlex
from pathlib import Path

from qbisect.errors import InputError, listing
from qbisect.job import output_folder
from qbisect.targets import target_named


def emit(folder: Path, target_name: str) -> tuple[Path, list[str]]:
    """Returns the file, and what to know about it."""
    target, result = target_named(target_name), output_folder.read_result(folder)
    if any(override.remedy == "cpu" for override in result.overrides) and target.name != "hb_mapper":
        raise InputError(
            f"{folder}: its plan moves nodes to an X3's CPU, which {target.name} cannot do. Run again for that target."
        )
    if (result.target == "cpu") != (target.name == "cpu"):
        raise InputError(
            f"{folder}: a plan for {result.target} cannot be written for {target.name}. Run again for that target."
        )
    with output_folder.claimed(folder):
        output_folder.add_file(folder, result, target.file, target.config(result).encode())
    notes = [target.how_to_apply(shlex.quote(str(folder / target.file)))]
    if target.file != target_named(result.target).file:
        notes.append(
            f"The plan was chosen and measured for {result.target}. "
            f"It is unverified on {target.name}, whose costs and names may differ."
        )
    if omitted := target.omits(result):
        names = listing(f"{override.tensor} ({override.remedy})" for override in omitted)
        notes.append(f"{target.file} cannot express this part of the plan: {names}.")
    listed = {"unsigned", *(remedy for override in result.overrides for remedy in override.remedies)}
    lost = [change.remedy for change in result.changes if change.remedy not in listed]
    if result.ranges:
        notes.append(f"It is for {output_folder.FITTED}, which has the plan's weights, and not for your float model.")
    elif lost and output_folder.MIXED in result.files and target.name != "cpu":
        notes.append(f"Only {output_folder.MIXED} holds these changes, and the score needs them: {listing(lost)}.")
    return folder / target.file, notes
