"""Line and bar charts as SVG. They are built as element trees, so a name can never become markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element, SubElement, fromstring, tostring

from loadtest.report.axes import Axis, Scale

# Distinct under the common kinds of colour blindness, and readable on light and dark.
COLOURS = ("#2b7bd6", "#e8832a", "#1fa187", "#c2569b", "#8a6fdf", "#b5a016", "#55b4d9", "#9c6b4e")
GREY, RED = "#8892a0", "#dd4b4b"
WIDTH, PLOT_HEIGHT = 560, 230
LEFT, RIGHT = 62, 22
LETTER, LINE = 6.6, 18  # room for text at the font's size
LONGEST_NAME = 28


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    style: Literal["line", "dots", "both", "dashed"] = "line"
    colour: str | None = None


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


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def line_chart(series: Sequence[Series], x: Axis, y: Axis, marks: Sequence[Mark] = ()) -> str:
    svg = _canvas(f"{y.label} against {x.label}")
    colours = [each.colour or colour(index) for index, each in enumerate(series)]
    top = _legend(svg, [each.name for each in series], colours)
    points = [point for each in series for point in each.points]
    across = Scale(x, [p[0] for p in points] + [mark.x or 0 for mark in marks], LEFT, WIDTH - RIGHT)
    up = Scale(y, [p[1] for p in points] + [mark.y or 0 for mark in marks], top + PLOT_HEIGHT, top)
    _x_axis(svg, across, top, up.start)
    _y_axis(svg, up)
    for each, paint in reversed(list(zip(series, colours, strict=True))):
        _draw_series(svg, each, paint, across, up)
    for index, mark in enumerate(marks):
        _draw_mark(svg, mark, index, across, up)
    return _finish(svg, up.start)


def bar_chart(rows: Sequence[str], bars: Sequence[Bars], axis: Axis, *, stacked: bool = False) -> str:
    """Horizontal bars: in each row, one of each of `bars`, stacked or one under the other."""
    svg = _canvas(axis.label)
    colours = [each.colour or colour(index) for index, each in enumerate(bars)]
    top = _legend(svg, [each.name for each in bars], colours)
    table = [[each.values[row] for each in bars] for row in range(len(rows))]
    lengths = [(sum if stacked else max)([value or 0.0 for value in values]) for values in table]
    left = 14 + LETTER * max(len(_clip(row)) for row in rows)
    across = Scale(axis, lengths, left, WIDTH - RIGHT - 26)
    lanes = 1 if stacked else len(bars)
    thickness = min(max(PLOT_HEIGHT / len(rows) / (lanes + 0.6), 12), 30)
    pitch = thickness * (lanes + 0.6)
    _x_axis(svg, across, top, top + pitch * len(rows))
    for index, (row, values) in enumerate(zip(rows, table, strict=True)):
        _text(svg, _clip(row), left - 8, top + pitch * (index + 0.5) + 4, "end")
        drawn = [(f"{row}, {b.name}", v, c) for b, v, c in zip(bars, values, colours, strict=True)]
        _draw_row(svg, drawn, across, top + pitch * index + thickness * 0.3, thickness, stacked)
    return _finish(svg, top + pitch * len(rows))


def standalone(chart: str) -> str:
    """A chart as an .svg file, which unlike one in a page needs a namespace and colours of its own."""
    svg = fromstring(chart)
    svg.attrib |= {"xmlns": "http://www.w3.org/2000/svg", "color": "#1c2430", "width": str(WIDTH * 5 // 4)}
    svg.insert(0, Element("rect", width="100%", height="100%", rx="6", fill="#fff"))
    return tostring(svg, encoding="unicode") + "\n"


def _canvas(label: str) -> Element:
    font = {"font-family": "system-ui, sans-serif", "font-size": "12", "fill": "currentColor"}
    return Element("svg", {"role": "img", "aria-label": label} | font)


def _finish(svg: Element, bottom: float) -> str:
    svg.set("viewBox", f"0 0 {WIDTH} {bottom + 46:.0f}")
    return tostring(svg, encoding="unicode")


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    spelled = {name.replace("_", "-"): f"{v:.6g}" if isinstance(v, float) else str(v) for name, v in attributes.items()}
    return SubElement(parent, tag, spelled)


def _text(svg: Element, text: str, x: float, y: float, anchor: str = "middle", **attributes: str | float) -> None:
    _add(svg, "text", x=x, y=y, text_anchor=anchor, **attributes).text = text


def _clip(name: str) -> str:
    """The end of a long name is kept: that is where two URLs differ."""
    return name if len(name) <= LONGEST_NAME else "…" + name[1 - LONGEST_NAME :]


def _legend(svg: Element, names: Sequence[str], colours: Sequence[str]) -> float:
    """Returns where the plot may start. A series without a name is left out."""
    x, y = float(LEFT), LINE
    for name, paint in zip(map(_clip, names), colours, strict=True):
        if not name:
            continue
        width = 28 + LETTER * len(name)
        if x + width > WIDTH:
            x, y = LEFT, y + LINE
        _add(svg, "rect", x=x, y=y - 9, width=10, height=10, rx=2, fill=paint)
        _text(svg, name, x + 15, y, "start")
        x += width
    return y + 14 if any(names) else 12


def _x_axis(svg: Element, across: Scale, top: float, bottom: float) -> None:
    for tick in across.ticks:
        _add(svg, "path", d=f"M{across(tick)} {top}V{bottom:.1f}", stroke=GREY, opacity=0.2)
        _text(svg, across.axis.show(tick), across(tick), bottom + 17, opacity=0.7)
    _add(svg, "path", d=f"M{across.start:.1f} {bottom:.1f}H{across.end}", stroke=GREY)
    _text(svg, across.axis.label, (across.start + across.end) / 2, bottom + 37, opacity=0.85)


def _y_axis(svg: Element, up: Scale) -> None:
    for tick in up.ticks:
        _add(svg, "path", d=f"M{LEFT} {up(tick)}H{WIDTH - RIGHT}", stroke=GREY, opacity=0.2)
        _text(svg, up.axis.show(tick), LEFT - 6, up(tick) + 4, "end", opacity=0.7)
    _text(svg, up.axis.label, -(up.start + up.end) / 2, 13, transform="rotate(-90)", opacity=0.85)


def _draw_series(svg: Element, series: Series, paint: str, across: Scale, up: Scale) -> None:
    group = _add(svg, "g", stroke=paint, fill=paint)
    _add(group, "title").text = series.name
    if series.style != "dots":
        path = " ".join(f"{across(x)},{up(y)}" for x, y in series.points)
        width, dashes = (1.2, "5 4") if series.style == "dashed" else (2, "none")
        stroke: dict[str, str | float] = {"stroke_width": width, "stroke_dasharray": dashes, "stroke_linejoin": "round"}
        _add(group, "polyline", points=path, fill="none", **stroke)
    if series.style in ("dots", "both"):
        for x, y in series.points:
            dot = _add(group, "circle", cx=across(x), cy=up(y), r=3.2, fill_opacity=0.7)
            _add(dot, "title").text = f"{series.name} ({across.axis.show(x)}, {up.axis.show(y)})"


def _draw_mark(svg: Element, mark: Mark, index: int, across: Scale, up: Scale) -> None:
    if mark.x is not None:
        at = across(mark.x)
        path = f"M{at} {up.start}V{up.end}"
        x, anchor = (at - 5, "end") if at + LETTER * len(mark.label) > across.end else (at + 5, "start")
        y = up.start - 8 - LINE * index
    else:
        at = up(mark.y or 0)
        path = f"M{across.start} {at}H{across.end}"
        x, y, anchor = across.start + 5, at - 5 if at - up.end > LINE else at + 14, "start"
    _add(svg, "path", d=path, stroke=mark.colour, stroke_width=1.4, stroke_dasharray="4 3")
    _text(svg, mark.label, x, y, anchor, fill=mark.colour, font_weight=600)


def _draw_row(
    svg: Element, bars: Sequence[tuple[str, float | None, str]], across: Scale, y: float, height: float, stacked: bool
) -> None:
    start = 0.0
    last = max((lane for lane, (_, value, _) in enumerate(bars) if value is not None), default=None)
    for lane, (name, value, paint) in enumerate(bars):
        if value is not None:
            width = across(start + value) - across(start)
            bar = _add(svg, "rect", x=across(start), y=y, width=width, height=height - 2, rx=2, fill=paint)
            _add(bar, "title").text = f"{name}: {across.axis.show(value)}"
            if not stacked or lane == last:
                _text(svg, across.axis.show(start + value), across(start + value) + 5, y + height / 2 + 3, "start")
        if stacked:
            start += value or 0.0
        else:
            y += height
