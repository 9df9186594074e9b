"""`weir report` on request logs."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from gateway.core.errors import InputError, suggestion
from gateway.core.slo import Slo
from loadtest.report import incident as report
from loadtest.report.folder import REPORT, REQUESTS, SUMMARY, RunFolder, finished, names_a_page
from loadtest.report.journal import replacing
from loadtest.report.units import count
from loadtest.studies.incident.excerpt import Excerpt
from loadtest.studies.incident.logbook import Logbook
from loadtest.studies.incident.moments import from_to
from loadtest.studies.incident.review import diagnosis_of, review
from loadtest.workload.logs import LogFilter, Logs, is_request_log
from loadtest.workload.records import write_records

TRACE = "window.jsonl"


def report_logs(paths: Sequence[Path], wanted: LogFilter, slo: Slo | None, out: Path | None) -> None:
    page, trace, summed_up = REPORT, TRACE, True
    if out and names_a_page(out):
        out, page, trace, summed_up = out.parent, out.name, f"{out.stem}.{TRACE}", False
    if out and (out / trace).resolve() in map(Path.resolve, paths):
        raise InputError(f"{out / trace} would be replaced by its own report; give another --out")
    if out and summed_up and (out / REQUESTS).exists() and finished(out) and not is_request_log(out / REQUESTS):
        raise InputError(f"{out} holds a run, whose summary would be replaced; give another --out")
    folder = RunFolder(out, "report", files=[page, trace, *[SUMMARY] * summed_up])
    logbook = Logbook(paths, wanted, slo)
    if not logbook.window:
        raise InputError(" ".join([_nothing_found(paths, wanted), *logbook.notes]))
    excerpt = Excerpt(logbook, diagnosis_of(logbook), folder.file(trace))
    found = review(logbook, diagnosis_of(logbook, excerpt.words))
    found.workload = _described(paths, wanted)
    found.headline, found.replay, found.replay_note = report.headline(found), excerpt.command, excerpt.note
    with replacing(folder.file(trace)) as new:
        write_records(new, excerpt.records())
    if summed_up:
        folder.write_json(SUMMARY, found)
    folder.publish(report.page(found), page)


def _described(paths: Sequence[Path], wanted: LogFilter) -> str:
    logs = " and ".join(map(str, paths)) if len(paths) < 3 else count(len(paths), "log")
    chosen = [f"tenant {name}" for name in wanted.tenants] + [f"model {name}" for name in wanted.models]
    return ", ".join([logs, *chosen])


def _nothing_found(paths: Sequence[Path], wanted: LogFilter) -> str:
    """Says what the logs do hold."""
    names = {"tenant": Counter[str | None](), "model": Counter[str | None]()}
    times: list[float] = []
    for row in Logs(paths, LogFilter()):
        if row.time:
            times = [min([row.time, *times]), max([row.time, *times])]
            names["tenant"][row.tenant] += 1
            names["model"].update((row.model, row.requested_model))
    if not times:
        return "These files hold no request with a wall-clock time."
    for kind, asked in (("tenant", wanted.tenants), ("model", wanted.models)):
        known = [name for name, _ in names[kind].most_common(50) if name]
        if asked and not names[kind].keys() & asked:
            fix = suggestion(asked[0], known) if known else "none has one"
            return f"No request has the {kind} {asked[0]!r}; {fix}"
    return f"No request matches. The logs run from {from_to(*times)} UTC."
