"""The report's charts, each from its part of the result."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from markupsafe import Markup

from qbisect import schema
from qbisect.report import terms
from qbisect.report.svg import Axis, plot, polyline, tag
from qbisect.wording import between, figure, percent, span, tr

MOST_COLUMNS = 250  # along the graph
CEILING_DB = 60  # an exact tensor would squeeze all the others into a corner
ROW_PX = 24


class Point(NamedTuple):
    model: str
    cost: float
    value: float
    note: str = ""


def frontier(result: schema.Result) -> Markup:
    steps = [
        Point("candidate", p.cost, p.value, tr("Tensors in int16: {count}", count=p.quantizers))
        for p in result.frontier
    ]
    costs = {"int8": 0.0, "all_int16": 1.0} | ({"plan": result.plan.cost} if result.overrides else {})
    scores = [score for score in result.scores if score.samples == "search" and score.model in costs]
    marked = [Point(score.model, costs[score.model], score.value) for score in scores]
    across = Axis.around(tr("estimated cost (all int16 is 1)"), [p.cost for p in steps + marked], 0.03)
    return _trade_off(result.metric, across, steps + marked, steps)


def latency(result: schema.Result) -> Markup:
    """Empty if no build has both a score and a latency."""
    points = [
        Point(b.model, b.latency_us / 1000, b.value, b.objection or "")
        for b in result.builds
        if b.latency_us and b.value is not None
    ]
    if not points:
        return Markup()
    return _trade_off(result.metric, Axis.around(tr("BPU latency, ms"), [p.cost for p in points], 0.08), points, [])


def _trade_off(metric: schema.Metric, across: Axis, points: list[Point], joined: list[Point]) -> Markup:
    goals = [] if metric.goal is None else [metric.goal]
    up = Axis.around(f"{metric.name} {metric.unit}", [*goals, *(point.value for point in points)], 0.14)
    marks = [polyline([(across.x(point.cost), up.y(point.value)) for point in joined], "frontier")]
    for goal in goals:
        marks.append(tag("line", x1=0, x2=100.0, y1=up.y(goal), y2=up.y(goal), kind="goal"))
        marks.append(
            tag(
                "text", tr("dashed line: the goal, {goal}", goal=figure(goal, metric.unit)), x=100.0, y=-14, kind="goal"
            )
        )
    for point in sorted(points, key=lambda point: point.model != "candidate"):
        x, y, named = across.x(point.cost), up.y(point.value), point.model != "candidate"
        label = f"{terms.model(point.model)}: {figure(point.value, metric.unit)}"
        marks.append(tag("circle", cx=x, cy=y, r=6 if named else 3, kind=point.model, tip=f"{label}\n{point.note}"))
        if named:
            anchor, dy = "end" if x > 70 else "start", -11 if point.model == "plan" else 19
            marks.append(tag("text", label, x=x, y=y, dy=dy, text_anchor=anchor, kind=f"label {point.model}"))
    return plot(across, up, marks, 210)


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


def icicle(trees: dict[str, schema.Window], source: str) -> Markup:
    """A box has the shares of its finest windows, as the culprits do.

    Its own probe is no share: errors can multiply or cancel, so it may be many times the sum of its parts.
    """
    total = sum(tree.finest_error for tree in trees.values()) or 1
    placed = list(_placed(trees[source], 0.0, 100.0, 0))
    boxes = []
    for window, x, width, depth in placed:
        groups, share = window.stop - window.start, window.finest_error / total
        name = window.first if groups == 1 else f"{between(window.first, window.last)} ({groups})"
        shade = 0.08 + 0.4 * math.sqrt(min(max(share, 0), 1))
        fill = tag("rect", width=100.0, height=100.0, fill_opacity=f"{shade:.2f}")
        tip = f"{percent(share)} {name}"
        label = tag("text", tip if width > 7 else percent(share), x=5, y=16) if width > 4 else ""
        # An inner svg clips its label.
        boxes.append(tag("svg", fill, label, x=x, y=depth * ROW_PX, width=width, height=ROW_PX, tip=tip))
    height = ROW_PX * (1 + max(depth for *_, depth in placed))
    return tag("svg", *boxes, height=height, kind="icicle", role="img", aria_label=terms.cause(source))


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
