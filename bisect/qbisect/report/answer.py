"""The first screen, on the page and on the terminal: can I ship, which file, how accurate and fast, and what next."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qbisect import schema
from qbisect.backends import BACKENDS
from qbisect.job.output_folder import MIXED
from qbisect.report import terms
from qbisect.wording import MISSING, between, figure, percent, tr

COMPILERS = ("hb_mapper", "hb_compile")  # they quantize the float model again, so no ONNX file is what gets deployed


class Step(NamedTuple):
    text: str
    command: str = ""


class Cell(NamedTuple):
    value: str
    remark: str = ""


@dataclass(frozen=True)
class Answer:
    ship: Cell
    file: Cell
    columns: list[str]
    rows: dict[str, list[Cell]]  # by model
    legend: list[str]  # how to read them
    steps: list[Step]


def answer(result: schema.Result, folder: Path) -> Answer:
    """With paths that a shell takes as they are."""
    scores = [score for score in result.scores if score.samples == "holdout"]
    accuracy = {"float": Cell(tr("reference"))} | {s.model: _estimate(s, result.metric.unit) for s in scores}
    if not has_plan(result):
        accuracy.pop("plan", None)
    columns = {tr("{metric} score", metric=result.metric.name): accuracy}
    legend = [terms.metric(result.metric.name)]
    if scores:
        legend += [
            tr("It comes from {count} held-out samples: those kept apart for the final check.", count=scores[0].count),
            tr("In brackets: the 95% interval."),
            terms.basis(scores[0].basis),
        ]
    if result.models.dialect == "float16":
        legend.append(tr('In this report, "int8" stands for your float16 model.'))
    if result.metric.goal is not None:
        legend.append(tr("The goal is {goal}.", goal=figure(result.metric.goal, result.metric.unit)))
    if labels := result.labels:
        title = tr("true top-1") if labels.metric == "top1" else tr("true mAP")
        columns[title] = {score.model: _estimate(score, "") for score in labels.scores}
        legend.append(
            tr("The {name} is measured against your labels, on {count} samples.", name=title, count=labels.count)
        )
    timed, how = _latencies(result)
    if timed:
        columns[tr("latency")] = timed
    rows = {model: [column.get(model, Cell(MISSING)) for column in columns.values()] for model in accuracy}
    return Answer(_ship(result), _file(result, folder), [*columns], rows, [*legend, how], _steps(result, folder))


def has_plan(result: schema.Result) -> bool:
    return bool(result.overrides or result.changes)


def _is_float(result: schema.Result) -> bool:
    """Where int8 does not pay on a CPU, the goal is out of reach and the plan is the float model itself."""
    remedies = {override.remedy for override in result.overrides} | {change.remedy for change in result.changes}
    return result.target == "cpu" and remedies == {"float"}


def _has_empty_config(result: schema.Result) -> bool:
    """ONNX Runtime's overrides are for fixed ranges, which a dynamic or a float16 model lacks."""
    return result.target == "ort" and result.models.dialect in ("dynamic", "float16")


def plan_in_words(result: schema.Result) -> list[str]:
    counts = Counter(remedy for override in result.overrides for remedy in override.remedies or [override.remedy])
    kinds = ", ".join(f"{terms.remedy(remedy)}: {count}" for remedy, count in counts.most_common())
    lacks_int16 = result.target == "cpu" or _has_empty_config(result)
    cost, sentences = 0 if lacks_int16 else result.plan.cost, []
    if counts:
        sentences.append(tr("Changed tensors: {count} ({kinds}).", count=len(result.overrides), kinds=kinds))
    if cost > 1:
        sentences.append(tr("Its estimated cost is {times:.1f} times that of all int16.", times=cost))
    elif cost > 0:
        sentences.append(tr("Its estimated cost is {share} of that of all int16.", share=percent(cost)))
    return [*sentences, *_gap_closed(result.gap_closed)]


def _gap_closed(closed: schema.Estimate | None) -> list[str]:
    """It is a ratio, which takes any size when the best model is hardly better than int8 on these samples."""
    if closed is None:
        return []
    if closed.value >= 1:
        return [tr("On the held-out samples it scores as well as the most accurate model of the search.")]
    if closed.value <= 0:
        return [tr("On the held-out samples it scores no better than int8.")]
    return [tr("It closes {share:.0%} of the gap between int8 and the most accurate model.", share=closed.value)]


def is_proven(result: schema.Result) -> bool:
    """Whether the scores are those of the model that gets deployed."""
    bases = {score.basis for score in result.scores if score.samples == "holdout"}
    return bases == {"compiled"} if result.target in COMPILERS else result.verified


def _ship(result: schema.Result) -> Cell:
    if _is_float(result):
        return Cell(tr("In float only"), tr("No int8 model is both accurate and fast enough."))
    if result.verdict == "not_quantization":
        return Cell(tr("No"), tr("Correct the problem above first."))
    if result.verdict == "out_of_reach" and result.ship != "not_yet":
        return Cell(tr("No"), tr("qbisect could not confirm that a model meets the goal."))
    if result.ship == "not_yet" or not is_proven(result):
        return Cell(tr("Not yet"), tr("The compiled model was not measured, and it can be much worse."))
    return Cell(tr("Yes"), tr("With the plan.") if has_plan(result) else tr("Your model needs no change."))


def _file(result: schema.Result, folder: Path) -> Cell:
    backend = BACKENDS.get(result.target)
    if _is_float(result):
        return Cell(_path(folder, MIXED), tr("The float model."))
    if not has_plan(result) or result.verdict == "not_quantization":
        if result.verdict not in ("healthy", "fixed"):
            return Cell("", tr("None."))
        if result.target in COMPILERS:
            return Cell("", tr("The build that you have."))
        given = result.models.quantized
        return Cell(_path(folder, given) if given in result.files else given, tr("The int8 model, unchanged."))
    is_config = backend and (result.target in COMPILERS or MIXED not in result.files)
    path = _path(folder, backend.file if backend and is_config else MIXED)
    if result.verdict == "out_of_reach":
        return Cell(path, tr("It holds the plan, but it is not ready to ship."))
    return Cell(path, tr("The config with the plan.") if is_config else tr("The model with the plan."))


def _steps(result: schema.Result, folder: Path) -> list[Step]:
    steps, advice, backend = [], [Step(text) for text in result.advice], BACKENDS.get(result.target)
    if result.verdict == "out_of_reach" and has_plan(result) and not _is_float(result):
        steps.append(Step(tr("Test the plan on your own task: its score may be enough for you.")))
    if (result.verdict == "fixed" or _is_float(result)) and MIXED in result.files and result.target not in COMPILERS:
        steps.append(
            Step(tr("Use {path} in place of {given}.", path=_path(folder, MIXED), given=result.models.quantized))
        )
    if backend and has_plan(result) and backend.file in result.files and not _has_empty_config(result):
        config = _path(folder, backend.file)
        if result.target != "hb_mapper":
            steps.append(Step(backend.how_to_apply(config)))
        elif result.hb_config:
            steps.append(Step(tr("Build the model for the board:"), backend.how_to_apply(config)))
        else:
            steps.append(Step(tr("Merge {path} into your hb_mapper config, and build again.", path=config)))
    if result.verdict == "fixed" and result.target != "cpu":
        steps.append(Step(tr("Check the accuracy and the latency on your device.")))
    steps = [*steps, *advice] if result.verdict == "fixed" else [*advice, *steps]
    return steps or [Step(tr("Look at the worst samples and at the layers that cause the error."))]


def _path(folder: Path, name: str) -> str:
    return shlex.quote(str(folder / name))


def _estimate(score: schema.Estimate, unit: str) -> Cell:
    low, high = (figure(end, unit).removesuffix(f" {unit}") for end in score.interval)
    return Cell(figure(score.value, unit), f"({between(low, high)})")


def _latencies(result: schema.Result) -> tuple[dict[str, Cell], str]:
    """By model, and how they were got."""
    if builds := [build for build in result.builds if build.latency_us and build.model != "candidate"]:
        times = {str(build.model): build.latency_us or 0 for build in builds}
        compare, how = len({build.optimize_level for build in builds}) == 1, terms.build_speed(builds)
    elif result.speed:
        times = {str(each.model): each.latency_us for each in result.speed}
        compare, how = True, tr("Latency was measured on this machine's CPU.")
    else:
        return {}, tr("Latency was not measured.")
    base = "float" if "float" in times else "int8"

    def cell(model: str, latency_us: float) -> Cell:
        shown = f"{latency_us / 1000:,.{3 if latency_us < 1000 else 1 if latency_us > 1e5 else 2}f} ms"
        if not compare or model == base or not times.get(base):
            return Cell(shown)
        return Cell(shown, tr("({times:.2f}x {model})", times=latency_us / times[base], model=terms.model(base)))

    return {model: cell(model, latency_us) for model, latency_us in times.items()}, how
