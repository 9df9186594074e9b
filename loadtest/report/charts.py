"""Line and bar charts as SVG. They are built as element trees, so a name can never become markup.

A chart is laid out for a phone. On a wider card it grows, and the page's style sheet shrinks its text to match.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from operator import itemgetter
from typing import Literal, NamedTuple
from unicodedata import east_asian_width
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from loadtest.report.axes import Axis, Scale

# Distinct under the common kinds of colour blindness, and readable on light and dark.
COLOURS = ("#2b7bd6", "#e8832a", "#1fa187", "#c2569b", "#8a6fdf", "#b5a016", "#55b4d9", "#9c6b4e")
GREY, RED = "#8892a0", "#dd4b4b"
# Each series has gaps and a hollow shape of its own, so one that coincides with another hides nothing, even in grey.
DASHES = ("none", "6 4", "2 5", "9 6 2 6", "4 9")
SHAPES = (
    "m-3.6 0a3.6 3.6 0 1 0 7.2 0a3.6 3.6 0 1 0-7.2 0",
    "m-2.2-2.2h4.4v4.4h-4.4z",
    "m0-4.4 4.4 4.4-4.4 4.4-4.4-4.4z",
    "m0-4 3.8 6.6h-7.6z",
    "m-3-3 6 6m0-6-6 6",
)
WIDTH, PLOT_HEIGHT = 400, 170
LEFT, RIGHT = 54, 20
LINE = 15
MOST_LINES = 3  # of a name


@dataclass(frozen=True)
class Series:
    """One that is `faint` stands behind the others, as one repeat among many does."""

    name: str
    points: Sequence[tuple[float, float]]
    style: Literal["line", "dots", "both", "dashed"] = "line"
    colour: str | None = None
    faint: bool = False


@dataclass(frozen=True)
class Mark:
    """A labelled rule across the chart, at `x` or at `y`."""

    label: str
    x: float | None = None
    y: float | None = None
    colour: str = RED


@dataclass(frozen=True)
class Bars:
    name: str
    values: Sequence[float | None]  # one for each row of the chart
    colour: str | None = None


class Pen(NamedTuple):
    colour: str
    dashes: str | None = None
    shape: str | None = None  # with neither, it fills bars


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line_chart(series: Sequence[Series], x: Axis, y: Axis, marks: Sequence[Mark] = ()) -> str:
    """Empty if there is no point to draw."""
    points = [point for each in series for point in each.points]
    if not points:
        return ""
    svg = _canvas(f"{y.label} against {x.label}")
    pens = [_pen(each, index) for index, each in enumerate(series)]
    names = [each.name + " (no data)" * bool(each.name and not each.points) for each in series]
    top = _legend(svg, names, pens) + LINE * sum(mark.x is not None for mark in marks)
    across = Scale(x, [p[0] for p in points] + [mark.x or 0 for mark in marks], LEFT, WIDTH - RIGHT)
    up = Scale(y, [p[1] for p in points] + [mark.y or 0 for mark in marks], top + PLOT_HEIGHT, top)
    _x_axis(svg, across, top, up.start)
    _y_axis(svg, up)
    for each, pen in sorted(zip(series, pens, strict=True), key=lambda pair: not pair[0].faint):
        _draw_series(svg, each, pen, across, up)
    _draw_uprights(svg, [(across(mark.x), mark) for mark in marks if mark.x is not None], up)
    for mark in marks:
        if mark.y is not None:
            at = up(mark.y)
            _draw_mark(
                svg, mark, f"M{LEFT} {at}H{across.end}", across.end - 3, at + (-4 if at - top > LINE else 12), "end"
            )
    return _finish(svg, up.start)


def bar_chart(rows: Sequence[str], bars: Sequence[Bars], axis: Axis, *, stacked: bool = False) -> str:
    """Under each row's name, one of each of `bars`, stacked or one under the other. Empty if there is none."""
    if not rows or not bars:
        return ""
    svg = _canvas(axis.label)
    pens = [Pen(each.colour or colour(index)) for index, each in enumerate(bars)]
    top = y = _legend(svg, [each.name for each in bars], pens)
    table = [[each.values[row] for each in bars] for row in range(len(rows))]
    lengths = [(sum if stacked else max)([value or 0.0 for value in values]) for values in table]
    across = Scale(axis, lengths, 12, WIDTH - 46)
    grid, plot = _add(svg, "g"), _add(svg, "g")
    for row, values in zip(rows, table, strict=True):
        for line in _wrapped(row + " (no data)" * all(value is None for value in values), WIDTH - 20):
            _text(plot, line, across.start + 3, y + 11, "start")
            y += LINE
        drawn = [(f"{row}, {b.name}", v, pen.colour) for b, v, pen in zip(bars, values, pens, strict=True)]
        y = _draw_row(plot, drawn, across, y, stacked) + 5
    _x_axis(grid, across, top, y)
    return _finish(svg, y)


def standalone(chart: str) -> str:
    """A chart as an .svg file, which unlike one in a page needs a namespace and colours of its own."""
    svg = fromstring(chart)
    svg.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "color": "#1c2430", "width": "640", "font-size": "10"}
    svg.insert(0, Element("rect", width="100%", height="100%", rx="6", fill="#fff"))
    return tostring(svg, encoding="unicode") + "\n"


def _canvas(label: str) -> Element:
    font = {"font-family": "system-ui, sans-serif", "font-size": "12", "fill": "currentColor"}
    return Element("svg", {"role": "img", "aria-label": label} | font)


def _finish(svg: Element, bottom: float) -> str:
    svg.set("viewBox", f"0 0 {WIDTH} {bottom + 38:.0f}")
    return tostring(svg, encoding="unicode")


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    spelled = {name.replace("_", "-"): f"{v:.6g}" if isinstance(v, float) else str(v) for name, v in attributes.items()}
    return SubElement(parent, tag, spelled)


def _text(svg: Element, text: str, x: float, y: float, anchor: str = "middle", **attributes: str | float) -> None:
    _add(svg, "text", x=x, y=y, text_anchor=anchor, **attributes).text = text


def _room(text: str) -> float:
    """Enough for the widest of the usual fonts."""

    def room(letter: str) -> float:
        if letter in "mwMW%@" or east_asian_width(letter) in "WF":
            return 12.2
        return 4.6 if letter in " .,:;/-()fijlrt" else 9.4 if letter.isupper() else 7.7

    return sum(map(room, text))


def _wrapped(name: str, room: float) -> list[str]:
    """A name of too many lines loses its middle, since it is at their ends that two URLs differ."""
    lines = [""]
    for letter in name:
        if _room(lines[-1] + letter) > room - _room("…"):
            lines.append("")
        lines[-1] += letter
    return lines if len(lines) <= MOST_LINES else [lines[0] + "…", *lines[1 - MOST_LINES :]]


def _pen(series: Series, index: int) -> Pen:
    dashes = "none" if series.faint else "4 3" if series.style == "dashed" else DASHES[index % len(DASHES)]
    shape = SHAPES[0 if series.faint else index % len(SHAPES)]
    dotted = series.style in ("dots", "both") or len(series.points) == 1
    return Pen(series.colour or colour(index), None if series.style == "dots" else dashes, shape if dotted else None)


def _legend(svg: Element, names: Sequence[str], pens: Sequence[Pen]) -> float:
    """Returns where the plot may start. A series without a name is left out."""
    x, y = 2.0, 11
    for name, pen in zip(names, pens, strict=True):
        if not name:
            continue
        if x > 2 and x + 24 + _room(name) > WIDTH:
            x, y = 2.0, y + LINE
        key = _add(svg, "g", stroke=pen.colour, fill="none", stroke_width=1.5)
        if pen.dashes:
            _add(key, "path", d=f"M{x:.1f} {y - 4}h20", stroke_dasharray=pen.dashes, stroke_width=2)
        if pen.shape:
            _add(key, "path", d=f"M{x + 10:.1f} {y - 4}{pen.shape}")
        if not pen.dashes and not pen.shape:
            _add(key, "rect", x=x + 10, y=y - 8, width=9, height=9, rx=1, fill=pen.colour)
        for at, line in zip(count(y, LINE), _wrapped(name, WIDTH - 28)):
            _text(svg, line, x + 24, y := at, "start")
        x += 32 + _room(name)
    return y + 17 if any(names) else 8


def _x_axis(svg: Element, across: Scale, top: float, bottom: float) -> None:
    labels = [across.axis.show(tick) for tick in across.ticks]
    crowded = (max(map(_room, labels)) + 4) * (len(labels) - 1) > across.end - across.start
    for index, (tick, label) in enumerate(zip(across.ticks, labels, strict=True)):
        _add(svg, "path", d=f"M{across(tick)} {top}V{bottom:.1f}", stroke=GREY, opacity=0.2, stroke_width=0.7)
        if not (crowded and index % 2):
            _text(svg, label, min(across(tick), WIDTH - _room(label) / 2), bottom + 15, opacity=0.75)
    _add(svg, "path", d=f"M{across.start:.1f} {bottom:.1f}H{across.end}", stroke=GREY, stroke_width=0.7)
    _text(svg, across.axis.label, (across.start + across.end) / 2, bottom + 32, opacity=0.85)


def _y_axis(svg: Element, up: Scale) -> None:
    for tick in up.ticks:
        _add(svg, "path", d=f"M{LEFT} {up(tick)}H{WIDTH - RIGHT}", stroke=GREY, opacity=0.2, stroke_width=0.7)
        _text(svg, up.axis.show(tick), LEFT - 4, up(tick) + 4, "end", opacity=0.75)
    _text(svg, up.axis.label, -(up.start + up.end) / 2 - 6, 12, transform="rotate(-90)", opacity=0.85)


def _draw_series(svg: Element, series: Series, pen: Pen, across: Scale, up: Scale) -> None:
    width = 0.8 if series.faint or series.style == "dashed" else 1.5
    group = _add(svg, "g", stroke=pen.colour, fill="none", stroke_width=width, opacity=0.55 if series.faint else 1)
    _add(group, "title").text = series.name
    if pen.dashes:
        path = " ".join(f"{across(x)},{up(y)}" for x, y in series.points)
        _add(group, "polyline", points=path, stroke_dasharray=pen.dashes, stroke_linejoin="round")
    for x, y in series.points if pen.shape else ():
        dot = _add(group, "path", d=f"M{across(x)} {up(y)}{pen.shape}", pointer_events="all")
        _add(dot, "title").text = f"{series.name} ({across.axis.show(x)}, {up.axis.show(y)})".lstrip()


def _draw_uprights(svg: Element, placed: list[tuple[float, Mark]], up: Scale) -> None:
    """Like flags above the plot, which fly one way and each higher than the last, so that no rule crosses a name."""
    rightward = all(at + 1.12 * _room(mark.label) < WIDTH for at, mark in placed)
    for row, (at, mark) in enumerate(sorted(placed, key=itemgetter(0), reverse=rightward)):
        y = up.end - 5 - LINE * row
        x, anchor = (at + 3, "start") if rightward else (max(at - 3, 1.12 * _room(mark.label)), "end")
        _draw_mark(svg, mark, f"M{at} {up.start}V{y - 8}", x, y, anchor)


def _draw_mark(svg: Element, mark: Mark, path: str, x: float, y: float, anchor: str) -> None:
    _add(svg, "path", d=path, stroke=mark.colour, stroke_dasharray="4 3")
    _text(svg, mark.label, x, y, anchor, fill=mark.colour, font_weight=600)


def _draw_row(
    svg: Element, bars: Sequence[tuple[str, float | None, str]], across: Scale, y: float, stacked: bool
) -> float:
    """Returns where the row ends."""
    start, height = 0.0, 13
    known = [(name, value, paint) for name, value, paint in bars if value is not None]
    for lane, (name, value, paint) in enumerate(known, 1):
        width = max(across(start + value) - across(start), 0 if stacked else 1)
        bar = _add(svg, "rect", x=across(start), y=y, width=width, height=height - 2, rx=1, fill=paint)
        _add(bar, "title").text = f"{name.removesuffix(', ')}: {across.axis.show(value)}"
        if stacked and lane < len(known):
            start += value
        else:
            _text(svg, across.axis.show(start + value), across(start + value) + 4, y + height - 4, "start")
            y += height
    return y
