"""`weir report`: run folders again, alone or side by side."""

from collections.abc import Sequence
from pathlib import Path

import click

from loadtest.report.folder import REPORT, RunFolder, read_folder
from loadtest.report.layout import side_by_side, study_page
from loadtest.report.terminal import say, show


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR|FILE.html",
    help="Where the page goes.  [default: a run's own folder; for several, a new folder in runs/]",
)
def command(folders: Sequence[Path], out: Path | None) -> None:
    """Show a run folder's result again, or set several runs side by side."""
    folders = list(dict.fromkeys(folder.parent if folder.is_file() else folder for folder in folders))
    stored = {name: read_folder(folder) for name, folder in zip(_names(folders), folders, strict=True)}
    page = side_by_side(stored) if len(stored) > 1 else study_page(*stored.values())
    if out is None and len(folders) == 1:
        out = folders[0]
        if (out / REPORT).exists():
            show(page)
            say("")
            say(f"Report: {out / REPORT}")
            return
    name = REPORT
    if out and out.suffix.lower() in (".html", ".htm"):
        out, name = out.parent, out.name
    RunFolder(out, "report", files=[name]).publish(page, name)


def _names(folders: Sequence[Path]) -> list[str]:
    names = [folder.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else list(map(str, folders))
