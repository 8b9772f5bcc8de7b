"""SVG elements and axes. Positions are percentages, so a chart fits any width while its text keeps its size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from markupsafe import Markup


def tag(name: str, *children: str, kind: str = "", tip: str = "", **attributes: object) -> Markup:
    """All that is not Markup is escaped. A float is a percentage of the chart; `kind` is a CSS class."""
    values = {
        key.replace("_", "-"): f"{value:.2f}%" if isinstance(value, float) else value
        for key, value in (attributes | ({"class": kind} if kind else {})).items()
    }
    written = Markup().join(Markup(' {}="{}"').format(*item) for item in values.items())
    inner = Markup().join([tag("title", tip) if tip else "", *children])
    return Markup("<{0}{1}>{2}</{0}>").format(name, written, inner)


def polyline(points: Iterable[tuple[float, float]], kind: str) -> Markup:
    # Its points cannot be percentages, so it gets a stretched box of 100 by 100.
    line = tag("polyline", points=" ".join(f"{x:.2f},{y:.2f}" for x, y in points), kind=kind)
    return tag("svg", line, viewBox="0 0 100 100", preserveAspectRatio="none", overflow="visible")


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    form: str = "{:.6g}"

    @classmethod
    def around(cls, title: str, values: Iterable[float], margin: float = 0.0, form: str = "{:.6g}") -> "Axis":
        low, *_, high = sorted([*values] * 2)
        room = (high - low) * margin if high > low else abs(high) / 10 or 1
        return cls(title, low - room, high + room, form)

    def x(self, value: float) -> float:
        return 100 * (value - self.low) / (self.high - self.low)

    def y(self, value: float) -> float:
        return 100 - self.x(value)

    def ticks(self) -> Iterator[tuple[float, str]]:
        """Round values, few enough for a phone's width."""
        least = (self.high - self.low) / 6
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)
        for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1):
            yield index * step, self.form.format(index * step)


class ShareAxis(Axis):
    """Its values are the logarithms of shares."""

    def ticks(self) -> Iterator[tuple[float, str]]:
        for power in range(math.floor(self.low), 1):
            for share in (factor * 10.0**power for factor in ((1, 2, 5) if self.high - self.low < 2 else (1,))):
                if self.low <= math.log10(share) <= min(self.high, 0):
                    yield math.log10(share), f"{100 * share:g}%"


def plot(across: Axis, up: Axis, marks: Iterable[Markup], height: int) -> Markup:
    frame = [
        tag("text", up.title, x=-44, y=-14, kind="title"),
        tag("text", across.title, x=50.0, y=100.0, dy=36, text_anchor="middle", kind="title"),
        tag("line", x1=0, x2=100.0, y1=100.0, y2=100.0, kind="axis"),
    ]
    for value, text in up.ticks():
        frame.append(tag("line", x1=0, x2=100.0, y1=up.y(value), y2=up.y(value), kind="grid"))
        frame.append(tag("text", text, x=-8, y=up.y(value), dy=4, text_anchor="end"))
    for value, text in across.ticks():
        frame.append(tag("text", text, x=across.x(value), y=100.0, dy=18, text_anchor="middle"))
    label = f"{up.title} / {across.title}"
    return tag("div", tag("svg", *frame, *marks, height=height, role="img", aria_label=label), kind="plot")
