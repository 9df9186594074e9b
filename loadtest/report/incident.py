"""The page of a window of request logs: when attainment fell, whose load changed, who suffered, who was refused."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from gateway.diagnosis.reasons import explained
from gateway.diagnosis.trouble import FALLEN
from loadtest.report.axes import Axis, share_axis
from loadtest.report.charts import Mark, Series, line_chart
from loadtest.report.page import Figure, Page, Section, Stat, Table
from loadtest.report.units import count, millis, number, percent, signed
from loadtest.studies.incident.findings import Headcount, Incident, Party, Spell
from loadtest.studies.incident.moments import DAY, HOUR, MINUTE, from_to, moment
from loadtest.studies.summary import ratio

FIRST_ROWS, MOST_ROWS = 8, 500
NO_NAME = "(none)"


def headline(found: Incident) -> str:
    if not found.offered:
        return f"None of {count(found.requests, 'request')} counts: their callers erred or left."
    met = "met their SLO" if found.slo else "got a whole answer"
    total = f"{percent(found.attainment)} of {count(found.offered, 'request')} {met}."
    worst, model = found.worst, found.diagnosis and found.diagnosis.model
    if not worst or worst.offered in (0, found.offered):
        return total
    of_model = f" for {model}" * (len(found.models) > 1 and bool(model))
    fell = "fell to" if found.usual else "was"
    when = from_to(worst.start, worst.end)
    return f"Attainment{of_model} {fell} {percent(worst.attainment)} from {when} UTC. In all, {total}"


def page(found: Incident) -> Page:
    replay = [row for row in (("Replay", found.replay), ("Limits", found.replay_note)) if row[1]]
    slo = f"SLO {found.slo}" if found.slo else "no SLO"
    return Page(
        title="weir report",
        headline=found.headline,
        context=f"{found.workload}, {from_to(found.start, found.end)} UTC; {slo}.",
        simulated=found.simulated,
        stats=_stats(found),
        notes=found.notes,
        diagnosis=found.diagnosis,
        sections=[
            Section("When attainment fell", _attainment(found)),
            Section("Whose load changed", _tenants(found)),
            Section("Which replicas suffered", _replicas(found)),
            Section("Who was refused", _unserved(found)),
            Section("In the twin", [Table("This window again", (), replay, terminal=True)]),
        ],
    )


def _stats(found: Incident) -> list[Stat]:
    refused, failed, invalid, left = (found.outcomes.get(o, 0) for o in ("refused", "failed", "invalid", "cancelled"))
    return [
        Stat("Requests", number(found.requests), f"{invalid:,} invalid, {left:,} cancelled"),
        Stat("Attainment", percent(_all(found).attainment), f"{percent(found.token_attainment)} by tokens"),
        Stat("Late", number(found.outcomes.get("ok", 0) - found.good), "served, but past a limit"),
        Stat("Refused", number(refused), percent(found.refused_share)),
        Stat("Failed", number(failed), percent(ratio(failed, found.offered))),
        Stat("TTFT p99", millis(found.ttft_ms.p99), f"p50 {millis(found.ttft_ms.p50)}"),
    ]


def _all(found: Incident) -> Headcount:
    return Headcount(offered=found.offered, good=found.good)


def _attainment(found: Incident) -> list[Table | Figure]:
    models = _lines(found.models, lambda part: part.attainment)
    rates: dict[str, Callable[[Spell], int]] = {
        "Good": lambda part: part.good,
        "Late": lambda part: part.offered - part.good - part.refused - part.failed,
        "Refused": lambda part: part.refused,
        "Failed": lambda part: part.failed,
    }
    outcomes = {
        name: [(part, _rate(many(part), part, found)) for part in found.timeline] for name, many in rates.items()
    }
    falls = sorted(found.falls, key=lambda fall: fall.good - fall.offered)
    header = ("Requests", "Attainment", "Refused", "Failed")
    return [
        _chart("Attainment by model", found, models, share_axis("Attainment")),
        _chart("Outcomes", found, outcomes, Axis("Requests/s")),
        *_tables(
            Table(
                "Falls",
                (f"Below {1 - FALLEN:.0%}, UTC", *header),
                [(from_to(fall.start, fall.end), *_fate(fall)) for fall in falls],
                "Over all models, in the charts' steps. The fall with the most misses is first.",
            )
        ),
        *_tables(Table("Models", ("Model", *header), [(_name(each), *_fate(each)) for each in found.models])),
    ]


def _tenants(found: Incident) -> list[Table | Figure]:
    header = ["Tenant", "Requests", "Attainment", "Refused", "Failed"]
    rows = [[_name(each), *_fate(each)] for each in found.tenants]
    caption = ""
    if (worst := found.worst) and (usual := found.usual):
        header += ["Usual/s", "At worst/s", "Added tokens/s"]
        for row, each in zip(rows, found.tenants, strict=True):
            row += [number(each.usual.requests / usual.seconds), number(each.worst.requests / worst.seconds)]
            row += [signed(round(found.added_rate(each)))]
        caption = f"Usual is {from_to(usual.start, usual.end)}, and the worst is {from_to(worst.start, worst.end)}."
    return [
        *_party_charts("tenant", found, found.tenants),
        *_tables(Table("Tenants", header, rows, caption)),
    ]


def _replicas(found: Incident) -> list[Table | Figure]:
    if not (replicas := found.replicas):
        return []
    header = ("Replica", "Requests", "Attainment", "At worst", "Failed", "TTFT p95", "TPOT p50")
    rows = [
        (
            *(_name(each), number(each.requests), percent(each.attainment), percent(each.worst.attainment)),
            *(number(each.failed), millis(each.ttft_ms.p95), millis(each.tpot_ms.p50)),
        )
        for each in replicas
    ]
    return [
        *_party_charts("replica", found, replicas),
        *_tables(Table("Replicas", header, rows, "Of the requests that reached one. The most misses come first.")),
    ]


def _unserved(found: Incident) -> list[Table]:
    title, header = "Requests that were not served", ("Tenant", "Requests", "Outcome", "Reason")
    rows = [(e.tenant or NO_NAME, number(e.requests), e.outcome, explained(e.reason)) for e in found.unserved]
    return (
        _tables(Table(title, header, rows, prose=(3,))) if rows else [Table(title, (), [("None", "All were served.")])]
    )


def _name(party: Party) -> str:
    return party.name or NO_NAME


def _fate(heads: Headcount) -> tuple[str, ...]:
    return number(heads.requests), percent(heads.attainment), number(heads.refused), number(heads.failed)


def _rate(many: int, part: Spell, found: Incident) -> float:
    """The first and the last step reach beyond the window."""
    return many / max(min(part.end, found.end) - max(part.start, found.start), part.seconds / 4)


def _tables(whole: Table) -> list[Table]:
    """The first rows, which the terminal shows too, and the rest folded."""
    first, rest = whole.rows[:FIRST_ROWS], whole.rows[FIRST_ROWS:MOST_ROWS]
    beyond = f"summary.json has all {len(whole.rows):,}." * (len(whole.rows) > MOST_ROWS)
    more = replace(whole, title=f"{whole.title}: {len(rest):,} more", rows=rest, caption=beyond, folded=True)
    header = [whole.header[0] + f" ({len(first)} of {len(whole.rows):,} rows)" * bool(rest), *whole.header[1:]]
    return [replace(whole, header=header, rows=first, terminal=True), more]


Lines = Mapping[str, Sequence[tuple[Spell, float | None]]]


def _lines(parties: Sequence[Party], value: Callable[[Spell], float | None]) -> Lines:
    return {_name(each): [(part, value(part)) for part in each.timeline] for each in parties if each.timeline}


def _party_charts(kind: str, found: Incident, parties: Sequence[Party]) -> list[Figure]:
    rates, shares = _lines(parties, lambda p: _rate(p.requests, p, found)), _lines(parties, lambda p: p.attainment)
    some = f", the first {len(rates)} of {len(parties):,}" * (len(rates) < len(parties))
    return [
        _chart(f"Requests by {kind}{some}", found, rates, Axis("Requests/s")),
        _chart(f"Attainment by {kind}{some}", found, shares, share_axis("Attainment")),
    ]


def _chart(title: str, found: Incident, lines: Lines, up: Axis) -> Figure:
    """Time is counted in a unit that puts the ticks on round times."""
    units = ((DAY, "%m-%d"), (HOUR, "%d %H:%M"), (MINUTE, "%H:%M"), (1, "%H:%M:%S"))
    begin, end = found.timeline[0].start, found.timeline[-1].end
    unit, form = next(each for each in units if end - begin >= 5 * each[0] or each[0] == 1)
    origin = begin - begin % unit
    series = []
    for name, values in lines.items():
        points = [(((part.start + part.end) / 2 - origin) / unit, y) for part, y in values if y is not None]
        series.append(Series(name, points, "both" if len(points) < 10 else "line"))
    worst = found.worst if found.usual else None
    marks = [Mark("", x=(time - origin) / unit) for time in ((worst.start, worst.end) if worst else ())]
    across = Axis("UTC", lambda at: moment(origin + at * unit, form), top=(end - origin) / unit, whole=True)
    return Figure(title, line_chart(series, across, up, marks), "Red lines bound the worst time." * bool(marks))
