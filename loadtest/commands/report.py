"""`weir report`: request logs, or runs, alone or side by side."""

from collections.abc import Sequence
from pathlib import Path

import click

from gateway.core.errors import InputError
from gateway.core.slo import Slo
from gateway.options import slo_option
from loadtest.commands.log_options import log_options
from loadtest.commands.log_report import report_logs
from loadtest.report import autoscale, incident, tune
from loadtest.report.folder import REPORT, RESULTS, SUMMARY, RunFolder, StoredRun, finished, names_a_page, read_run
from loadtest.report.layout import side_by_side, study_page
from loadtest.report.page import Page
from loadtest.report.terminal import say, show
from loadtest.studies.autoscale.findings import Autoscaling
from loadtest.studies.incident.findings import Incident
from loadtest.studies.tune.findings import Tuning
from loadtest.workload.logs import LogFilter, is_request_log


@click.command()
@click.argument("paths", metavar="LOG...|RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@slo_option
@log_options
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    metavar="DIR|FILE.html",
    help="Where the page goes.  [default: a run's own folder, else a new one in runs/]",
)
def command(paths: Sequence[Path], slo: Slo | None, wanted: LogFilter, out: Path | None) -> None:
    """Explain a window of request logs, show a run's result again, or set runs side by side.

    Logs, plain or gzipped, are read as one. Each request is judged by the SLO in its record, unless --slo is given.

    A run is a run folder, even of a study that was killed, a file of records, or another tool's detailed result.
    """
    if wanted != LogFilter() or (any(map(is_request_log, paths)) and not any(map(Path.is_dir, paths))):
        report_logs(list(dict.fromkeys(paths)), wanted, slo, out)
        return
    paths = list(dict.fromkeys(map(_whole_run, paths)))
    stored = {name: read_run(path, slo) for name, path in zip(_names(paths), paths, strict=True)}
    page = side_by_side(stored) if len(stored) > 1 else _page(*stored.values())
    if out is None and len(paths) == 1 and paths[0].is_dir() and slo is None:
        _publish_in(paths[0], page)
    elif out and names_a_page(out):
        RunFolder(out.parent, "report", files=[out.name]).publish(page, out.name)
    else:
        study = next(iter(stored.values())).study
        # A summary among another run's records would pass for theirs.
        summed_up = len(stored) == 1 and study.kind == "report" and not (out and any(out.glob("*.jsonl")))
        folder = RunFolder(out, "report", files=[REPORT, *[SUMMARY] * summed_up])
        if summed_up:
            folder.write_json(SUMMARY, study)
        folder.publish(page)


def _page(stored: StoredRun) -> Page:
    if isinstance(stored.study, Incident):
        return incident.page(stored.study)
    if isinstance(stored.study, Autoscaling):
        return autoscale.page(stored.study, stored)
    return tune.page(stored.study, stored) if isinstance(stored.study, Tuning) else study_page(stored)


def _whole_run(path: Path) -> Path:
    """A run folder's own file stands for the folder."""
    return path.parent if path.name in RESULTS and path.is_file() and finished(path.parent) else path


def _publish_in(folder: Path, page: Page) -> None:
    """A finished run keeps the page that it wrote. The disk that ended another may still be full."""
    if finished(folder) and (folder / REPORT).exists():
        show(page)
        say("")
        say(f"Report: {folder / REPORT}")
        return
    try:
        RunFolder(folder, "report", files=[]).publish(page)
    except (OSError, InputError):
        show(page)
        say(f"The page cannot be written in {folder}; give --out.", err=True)


def _names(folders: Sequence[Path]) -> list[str]:
    names = [folder.resolve().name for folder in folders]
    return names if len(set(names)) == len(names) else list(map(str, folders))
