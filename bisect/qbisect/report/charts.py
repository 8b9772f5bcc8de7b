"""The report's charts, each from its part of the result."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from markupsafe import Markup

from qbisect import schema
from qbisect.report import figures, ledger, terms
from qbisect.report.svg import Axis, ShareAxis, plot, polyline, tag
from qbisect.wording import between, percent, span, tr

MOST_COLUMNS = 250  # along the graph
CEILING_DB = 60  # an exact tensor would squeeze all the others into a corner
LEAST_DROP = 1e-4  # that the chart of builds tells apart
ROW_PX = 24


class Point(NamedTuple):
    model: str
    cost: float
    value: float
    shown: str  # the value, in words


def frontier(result: schema.Result) -> Markup:
    """Empty where builds tell the latency, or there was no choice of cost."""
    if any(build.latency_us for build in result.builds) or len({point.cost for point in result.frontier}) < 2:
        return Markup()
    points = [
        Point("plan" if p.chosen and ledger.has_plan(result) else "candidate", p.cost, p.value, _score(result, p.value))
        for p in result.frontier
    ]
    across = Axis.around(terms.cost(result.models.dialect), [0, 1, *(point.cost for point in points)], 0.03)
    up = _score_axis(result.metric, points)
    line = polyline([(across.x(point.cost), up.y(point.value)) for point in points], "frontier")
    return plot(across, up, [line, *_dots(across, up, points)], 210)


def latency(result: schema.Result) -> Markup:
    """No goal is drawn: that is for the held-out samples, and these figures are the search's."""
    builds = [build for build in builds_in_order(result) if build.latency_us and build.value is not None]
    by_drop, points = result.metric.max_drop is not None, []
    for build in (build for build in builds if build.optimize_level == builds[0].optimize_level):
        value, shown = build.value or 0, _score(result, build.value)
        if by_drop:
            value, shown = math.log10(max(build.drop or 0, LEAST_DROP)), percent(build.drop)
        points.append(Point(build.model, (build.latency_us or 0) / 1000, value, shown))
    if len(points) < 2:
        return Markup()
    limits = [limit_us / 1000] if (limit_us := result.metric.max_latency_us) else []
    across = Axis.around(f"{tr('latency')}, ms", [*limits, *(point.cost for point in points)], 0.08)
    up, values = _score_axis(result.metric, points), [point.value for point in points]
    if by_drop:
        up = ShareAxis(terms.drop(result.metric.task), min(values) - 0.4, max(values) + 0.4)
    marks = [*_dots(across, up, points)]
    for x in map(across.x, limits):
        marks.append(tag("line", x1=x, x2=x, y1=0, y2=100.0, kind="limit"))
        marks.append(tag("text", tr("limit"), x=x, y=0, dy=-3, text_anchor="middle"))
    return plot(across, up, marks, 210)


def builds_in_order(result: schema.Result) -> list[schema.Build]:
    """The chosen one first, and those without a score last."""
    order = ["plan", "int8", "all_int16", "candidate"]
    return sorted(
        result.builds, key=lambda b: (bool(b.error), order.index(b.model), b.value is None, b.latency_us or 0)
    )


def _score(result: schema.Result, value: float | None) -> str:
    return figures.score(value, result.metric.unit)


def _score_axis(metric: schema.Metric, points: list[Point]) -> Axis:
    return Axis.around(f"{terms.score(metric.name)} {metric.unit}", [point.value for point in points], 0.14)


def _dots(across: Axis, up: Axis, points: list[Point]) -> Iterator[Markup]:
    for point in sorted(points, key=lambda point: point.model != "candidate"):
        x, y, named = across.x(point.cost), up.y(point.value), point.model != "candidate"
        label = f"{terms.model(point.model)}: {point.shown}"
        yield tag("circle", cx=x, cy=y, r=6 if named else 3, kind=point.model, tip=label)
        if named:
            anchor, dy = "end" if x > 70 else "start", -11 if point.model == "plan" else 19
            yield tag("text", label, x=x, y=y, dy=dy, text_anchor=anchor, kind=f"label {point.model}")


def bar(share: float) -> Markup:
    filled = tag("rect", width=100.0 * min(max(share, 0), 1), height=8)
    return tag("svg", filled, height=8, kind="bar", aria_hidden="true")


def histogram(seen: schema.Histogram, bounds: schema.Bounds) -> Markup:
    counts, (low, high) = seen.counts, bounds
    across = Axis.around(tr("value"), [seen.low, seen.high], form="{:.3g}")
    # It starts under a count of 1, so that a lone outlier has a bar.
    up = Axis(tr("count, log scale"), -0.5, max(math.log10(max(*counts, 1)), 3), "1e{:.0f}")
    marks = [tag("rect", x=across.x(low), width=across.x(high) - across.x(low), height=100.0, kind="range")]
    edges = [across.low + (across.high - across.low) * index / len(counts) for index in range(len(counts) + 1)]
    for count, (left, right) in zip(counts, pairwise(edges), strict=True):
        if count:
            y, kind = up.y(math.log10(count)), "kept" if low <= (left + right) / 2 <= high else "clipping"
            box = {"x": across.x(left), "y": y, "width": 90 / len(counts), "height": 100 - y}
            marks.append(tag("rect", kind=kind, tip=f"{span([left, right])}: {count}", **box))
    return plot(across, up, marks, 100)


def along_graph(layers: list[schema.Layer]) -> Markup:
    """Neighbours that share a column show their worst, so one bad layer in thousands still stands out."""
    # Constants are off the data's path: nothing accumulates in them.
    rows = [(place, layer) for place, layer in enumerate(layers, 1) if not layer.constant]
    if not rows:
        return Markup()
    size = math.ceil(len(rows) / MOST_COLUMNS)
    across = Axis(tr("layer, in graph order"), 0, max(len(layers) + 1, 6), "{:.0f}")
    lowest = min(min(layer.local_db, layer.accumulated_db) for _, layer in rows)
    up = Axis(tr("SQNR, dB (lower is worse)"), min(lowest, 0) - 4, CEILING_DB + 2)
    line, dots = [], []
    for start in range(0, len(rows), size):
        column = rows[start : start + size]
        place, worst = min(column, key=lambda row: row[1].local_db)
        x, reached_db = across.x(place), min(layer.accumulated_db for _, layer in column)
        line.append((x, up.y(min(reached_db, CEILING_DB))))
        both = tr("local {local:.1f} dB, accumulated {reached:.1f} dB", local=worst.local_db, reached=reached_db)
        tip = f"{place}. {worst.node}\n{both}"
        y, kind = up.y(min(worst.local_db, CEILING_DB)), "plan" if worst.raised else "candidate"
        dots.append(tag("circle", cx=x, cy=y, r=3, kind=kind, tip=tip))
    return plot(across, up, [polyline(line, "accumulated"), *dots], 220)


def window_in_words(trees: dict[str, schema.Window], window: schema.Window) -> str:
    groups = window.stop - window.start
    name = window.first if groups == 1 else f"{between(window.first, window.last)} ({groups})"
    return f"{percent(_share(trees, window))} {name}"


def icicle(trees: dict[str, schema.Window], source: str) -> Markup:
    placed, boxes = list(_placed(trees[source], 0.0, 100.0, 0)), []
    for window, x, width, depth in placed:
        share, tip = _share(trees, window), window_in_words(trees, window)
        shade = 0.08 + 0.4 * math.sqrt(min(max(share, 0), 1))
        fill = tag("rect", width=100.0, height=100.0, fill_opacity=f"{shade:.2f}")
        label = tag("text", tip if width > 7 else percent(share), x=5, y=16) if width > 4 else ""
        # An inner svg clips its label.
        boxes.append(tag("svg", fill, label, x=x, y=depth * ROW_PX, width=width, height=ROW_PX, tip=tip))
    height = ROW_PX * (1 + max(depth for *_, depth in placed))
    return tag("svg", *boxes, height=height, kind="icicle", role="img", aria_label=terms.source(source))


def _share(trees: dict[str, schema.Window], window: schema.Window) -> float:
    """A window has the shares of its finest windows, as the culprits do.

    Its own probe is no share: errors can multiply or cancel, so it may be many times the sum of its parts.
    """
    return window.finest_error / (sum(tree.finest_error for tree in trees.values()) or 1)


def _placed(
    window: schema.Window, x: float, width: float, depth: int
) -> Iterator[tuple[schema.Window, float, float, int]]:
    yield window, x, width, depth
    for child in window.children:
        part = width * _room(child) / _room(window)
        yield from _placed(child, x, part, depth + 1)
        x += part


def _room(window: schema.Window) -> float:
    """Whole windows are drawn narrower than they are, or a single group in thousands would have no width."""
    return sum(map(_room, window.children)) or (window.stop - window.start) ** 0.25
