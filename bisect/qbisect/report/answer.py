"""The first screen, on the page and on the terminal: can I ship, which files, how accurate and fast, and what next."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qbisect import schema
from qbisect.backends import BACKENDS
from qbisect.job.output_folder import FITTED, MIXED
from qbisect.report import figures, ledger
from qbisect.report.figures import Cell, Table
from qbisect.wording import tr


class Step(NamedTuple):
    text: str
    command: str = ""


@dataclass(frozen=True)
class Answer:
    """Its paths are quoted for a shell."""

    ship: schema.Ship
    said: Cell
    files: list[str]
    about_files: str
    figures: Table
    steps: list[Step]
    alternatives: Table | None


def answer(result: schema.Result, folder: Path) -> Answer:
    ship = can_ship(result)
    files = [_path(folder, name) for name in _files(result, ship)]
    # More plans are of no use to a user who only lacks a build.
    others = figures.alternatives(result) if ship == "no" or result.verified else None
    steps = _to_ship(result, folder, files) if ship == "yes" else _to_go_on(result, folder, others is not None)
    said, about_files = _said(result, ship), _about_files(result, ship, files)
    return Answer(ship, said, files, about_files, figures.measured(result), steps, others)


def can_ship(result: schema.Result) -> schema.Ship:
    """An older result does not say."""
    if result.ship or result.verdict not in ("healthy", "fixed"):
        return result.ship or "no"
    backend = BACKENDS.get(result.target)
    proof = "onnxruntime" if backend and not backend.as_written else "compiled"
    return "yes" if {score.basis for score in result.scores if score.samples == "holdout"} == {proof} else "not_yet"


def _said(result: schema.Result, ship: schema.Ship) -> Cell:
    if ledger.is_float(result):
        return Cell(tr("In float only"))
    if ship == "yes":
        return Cell(tr("Yes"), tr("With the plan.") if ledger.has_plan(result) else tr("As it is."))
    if ship == "not_yet":
        return Cell(
            tr("Not yet"), tr("The samples prove too little.") if result.verified else tr("It is not compiled.")
        )
    return Cell(tr("No"), tr("Quantization is not the cause.") if result.verdict == "not_quantization" else "")


def _files(result: schema.Result, ship: schema.Ship) -> list[str]:
    if result.verdict == "not_quantization" or not (ship == "yes" or ledger.has_plan(result)):
        return []
    names, backend = result.ship_files if result.ship else [MIXED], BACKENDS.get(result.target)
    if backend and _needs_building(result):
        names = [*names, backend.file, FITTED]
    # A large model keeps its weights in a file beside it.
    return [file for name in names for file in result.files if file in (name, f"{name}.data")]


def _about_files(result: schema.Result, ship: schema.Ship, files: list[str]) -> str:
    if not files:
        return tr("The model that you have.") if ship == "yes" else tr("None.")
    if ledger.is_float(result):
        return tr("The float model.")
    if ship != "yes":
        return tr("The plan, which is not ready to ship.")
    return "" if ledger.has_plan(result) else tr("The int8 model, unchanged.")


def _needs_building(result: schema.Result) -> bool:
    """Whether the user's compiler must make the model from the config."""
    was_built = result.verified and (result.ship_files if result.ship else MIXED in result.files)
    return ledger.has_plan(result) and result.config_is_whole and not was_built


def _to_ship(result: schema.Result, folder: Path, files: list[str]) -> list[Step]:
    actions = [*map(Step, result.actions)]
    if not ledger.has_plan(result):
        return [Step(tr("Ship it.")), *actions, *_advice(result)]
    use = [] if _needs_building(result) else [Step(tr("Put {files} in place of your model.", files=", ".join(files)))]
    check = Step(tr("Check the accuracy and the latency on your device."))
    return [*use, *actions, *_building(result, folder), check, *_advice(result)]


def _to_go_on(result: schema.Result, folder: Path, has_others: bool) -> list[Step]:
    steps = _advice(result)
    if ledger.is_float(result):
        steps.insert(0, Step(tr("Ship the float model.")))
    if has_others and any(each.option for each in result.alternatives):
        steps.append(Step(tr("If you can accept one of the plans below, run again with its options.")))
    steps = steps or [Step(tr("See the layers that cause the error, below, for what to try."))]
    if not ledger.has_own_scores(result):
        return steps
    using = [*_building(result, folder), *map(Step, result.actions)]
    return [*using, *steps] if can_ship(result) == "not_yet" and not result.verified else [*steps, *using]


def _advice(result: schema.Result) -> list[Step]:
    """What is said of a culprit is no step, and stands with that culprit."""
    stories = tuple(f"{culprit.node}: " for culprit in result.culprits)
    return [Step(text) for text in result.advice if not text.startswith(stories)]


def _building(result: schema.Result, folder: Path) -> list[Step]:
    if not (backend := BACKENDS.get(result.target)) or not result.config_is_whole:
        return []
    path, needed = _path(folder, backend.file), _needs_building(result)
    if command := backend.command(path, result):
        return [Step(tr("Build the model:") if needed else tr("Only if you want to build it again:"), command)]
    return [Step(backend.how_to_apply(path))] if needed else []


def _path(folder: Path, name: str) -> str:
    return shlex.quote(str(folder / name))
