"""The tables of accuracy and latency that the page and the terminal share."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from qbisect import schema
from qbisect.metrics.rows import EXACT_DB
from qbisect.report import ledger, terms
from qbisect.wording import MISSING, between, figure, percent, tr

MODELS = ("float", "int8", "plan", "goal")


class Cell(NamedTuple):
    value: str
    remark: str = ""
    misses: bool = False  # the goal or the limit of its column


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]  # each begins with the name of a model
    legend: list[str]  # how to read them


class _Column(NamedTuple):
    title: str
    cells: Mapping[str, Cell]  # by model
    legend: str = ""


def measured(result: schema.Result) -> Table:
    """What the verdict rests on, with each goal under its column."""
    by_labels = _true_scores(result)
    columns = [_drops(result), _latencies(result), by_labels]
    if not by_labels or result.metric.goal is not None:
        columns.append(_scores(result))
    shown = [column for column in columns if column and column.cells]
    # A plan that changes nothing is the int8 model, and one that falls back is the float model.
    models = [name for name in MODELS if name != "plan" or ledger.has_own_scores(result)]
    rows = [
        (model, [column.cells.get(model, Cell("" if model == "goal" else MISSING)) for column in shown])
        for model in models
        if any(model in column.cells for column in shown)
    ]
    legend = [column.legend for column in shown if column.legend]
    if result.models.dialect == "float16":
        legend.append(tr('In this report, "int8" stands for your float16 model.'))
    if result.measured_on not in result.summary:
        legend.append(result.measured_on)
    return Table([column.title for column in shown], rows, legend)


def alternatives(result: schema.Result) -> Table | None:
    plans = [each for each in result.alternatives if each.model != "plan" or ledger.has_own_scores(result)]
    if len(plans) < 2:
        return None
    if all(each.latency_us for each in plans):
        plans.sort(key=lambda each: each.latency_us or 0)
    columns = {terms.drop(result.metric.task): [percent(each.drop) for each in plans]}
    if any(each.latency_us for each in plans):
        columns[tr("latency")] = [milliseconds(each.latency_us) for each in plans]
    elif any(each.cost for each in plans):
        columns[terms.cost(result.models.dialect)] = [f"{each.cost:.2f}" for each in plans]
    if result.metric.max_drop is None:
        columns[terms.score(result.metric.name)] = [score(each.value, result.metric.unit) for each in plans]
    if any(each.option for each in plans):
        columns[tr("options")] = [each.option or MISSING for each in plans]
    rows = [(each.model, [*map(Cell, cells)]) for each, *cells in zip(plans, *columns.values(), strict=True)]
    legend = [tr("These figures are from the search's samples, so they differ from the final check.")]
    if len({each.basis for each in plans}) > 1:
        legend.append(tr("Some of these plans were only simulated."))
    return Table([*columns], rows, legend)


def deciding_drop(result: schema.Result, model: str) -> schema.Drop | None:
    return next((drop for drop in result.drops if drop.model == model and drop.decides), None)


def milliseconds(latency_us: float | None) -> str:
    return f"{latency_us / 1000:,.{3 if latency_us < 1e4 else 2}f} ms" if latency_us else MISSING


def score(value: float | None, unit: str) -> str:
    return tr("exact") if unit == "dB" and value == EXACT_DB else figure(value, unit)


def with_interval(estimate: schema.Estimate, unit: str) -> Cell:
    low, high = (score(end, unit).removesuffix(f" {unit}") for end in estimate.interval)
    return Cell(score(estimate.value, unit), f"({between(low, high)})")


def drop_cell(drop: schema.Drop, most: float | None = None) -> Cell:
    low, high = drop.interval
    return Cell(percent(drop.value), f"({between(percent(low), percent(high))})", most is not None and high > most)


def _drops(result: schema.Result) -> _Column | None:
    if not (decisive := deciding_drop(result, "plan") or deciding_drop(result, "int8")):
        return None
    most = result.metric.max_drop
    cells = {str(drop.model): drop_cell(drop, most) for drop in result.drops if drop.source == decisive.source}
    if most is not None:
        cells["goal"] = Cell(f"≤ {percent(most)}")
    legend = {
        "estimate": tr("The drop is estimated without labels, on {count} samples.", count=decisive.count),
        "labels": tr("The drop is measured with your labels, on {count} samples.", count=decisive.count),
        "evaluate": tr("The drop is that of your own score, on {count} samples.", count=decisive.count),
    }[decisive.source]
    if decisive.source == "estimate" and any(drop.source != "estimate" for drop in result.drops):
        legend += " " + tr("They are too few for your labels or your score to decide.")
    ends = tr("Its interval shows how far other samples could move it.")
    return _Column(terms.drop(result.metric.task), cells, f"{legend} {ends}")


def _scores(result: schema.Result) -> _Column:
    metric, cells = result.metric, {}
    searched = {each.model: each.value for each in result.scores if each.samples == "search"}
    for each in (each for each in result.scores if each.samples == "holdout"):
        cell = Cell(score(each.value, metric.unit))
        if metric.goal is not None and metric.recover is None and result.verdict == "out_of_reach":
            # The user's goal must hold on both sets of samples, so show both where they disagree.
            other = searched.get(each.model, each.value)
            if (each.value < metric.goal) != (other < metric.goal):
                cell = Cell(cell.value, tr("({score} in the search)", score=score(other, metric.unit)))
        cells[str(each.model)] = cell
    if metric.goal is not None:
        cells["goal"] = Cell(score(metric.goal, metric.unit))
    return _Column(terms.score(metric.name), cells)


def _true_scores(result: schema.Result) -> _Column | None:
    if not (labels := result.labels):
        return None
    return _Column(terms.true_score(labels.metric), {each.model: Cell(score(each.value, "")) for each in labels.scores})


def _latencies(result: schema.Result) -> _Column | None:
    builds = [build for build in result.builds if build.latency_us and build.model in MODELS]
    timed: list[schema.Build | schema.Speed] = [*result.speed, *builds]
    if not (times := {str(each.model): each.latency_us or 0 for each in timed}):
        return None
    base, limit_us = "float" if "float" in times else "int8", result.metric.max_latency_us
    compares = base in times and len({build.optimize_level for build in builds}) < 2

    def cell(model: str, latency_us: float) -> Cell:
        ratio = f"({latency_us / times[base]:.2f}x {terms.model(base)})" if compares and model != base else ""
        return Cell(milliseconds(latency_us), ratio, bool(limit_us and model != base and latency_us > limit_us))

    cells = {model: cell(model, latency_us) for model, latency_us in times.items()}
    if limit_us:
        limit = cell("goal", limit_us)
        cells["goal"] = Cell(f"≤ {limit.value}", limit.remark)
    how = terms.build_speed(builds) if builds else tr("Latency was measured on this machine's CPU.")
    return _Column(tr("latency"), cells, how)
