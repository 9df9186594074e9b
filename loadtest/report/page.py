"""A report, before it is shown: the terminal prints the short part, and the HTML page has all of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gateway.diagnosis.causes import Diagnosis


class Stat(NamedTuple):
    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class Table:
    """The first column names the row. With no `header`, it is a list of facts."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    caption: str = ""
    terminal: bool = False
    highlight: int | None = None  # a row
    folded: bool = False
    narrow: bool = False  # as wide as a chart
    prose: Collection[int] = ()  # the columns that hold sentences, not figures
    kind: Literal["table"] = "table"


@dataclass(frozen=True)
class Figure:
    title: str
    svg: str  # from `charts`, and the only text that enters the page unescaped; empty with nothing to draw
    caption: str = ""
    kind: Literal["figure"] = "figure"


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Table | Figure]

    @property
    def filled(self) -> list[Table | Figure]:
        return [block for block in self.blocks if isinstance(block, Figure) or block.rows]


@dataclass(frozen=True)
class Page:
    title: str
    headline: str  # the answer
    context: str = ""  # what was run on what
    simulated: bool = False
    stats: Sequence[Stat] = ()
    notes: Sequence[str] = ()
    sections: Sequence[Section] = ()
    failures: Sequence[str] = ()  # of gates; they stand before the answer
    certainty: str = ""  # how sure the answer is
    warnings: Sequence[str] = ()  # what the answer hides, or why it may not hold
    diagnosis: Diagnosis | None = None


def render(page: Page) -> str:
    """One HTML file with no script, and nothing to fetch."""
    from jinja2 import Environment, PackageLoader

    pages = Environment(loader=PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template("page.html").render(page=page)
