"""From a logbook to its findings. Every count is exact; only the diagnosis works from a sample."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise
from math import inf, nextafter
from typing import Any

import numpy as np
from msgspec.structs import asdict

from gateway.diagnosis.causes import CommandWords, Diagnosis
from gateway.diagnosis.rules import ANYWHERE, diagnose
from gateway.diagnosis.trouble import FALLEN, LEAST_MISSES
from loadtest.studies.incident.findings import Headcount, Incident, Party, Spell, Unserved
from loadtest.studies.incident.logbook import Entries, Logbook, Tag
from loadtest.studies.incident.moments import round_edges
from loadtest.studies.summary import Latency, Summary, ratio

MOST_SLICES, LEAST_IN_SLICE = 120, 10
CHARTED = 6
OWN_CAUSES = ("tenant_limit", "bad_requests", "failures", "unreachable_slo")  # need no other tenant's rows


def diagnosis_of(logbook: Logbook, words: CommandWords = ANYWHERE) -> Diagnosis:
    own = diagnose(logbook.own, words=words, since=logbook.since)
    if logbook.fleet is logbook.own or not own.fault or own.cause in OWN_CAUSES:
        return own
    fleet = diagnose(logbook.fleet, words=words, since=logbook.since)
    if fleet.model != own.model or fleet.cause in OWN_CAUSES or not _overlap(own, fleet):
        return own
    fleet.evidence.append("This evidence is from every tenant's requests.")
    return fleet


def _overlap(one: Diagnosis, other: Diagnosis) -> bool:
    return (one.start or inf) <= (other.end or 0) and (other.start or inf) <= (one.end or 0)


def review(logbook: Logbook, found: Diagnosis) -> Incident:
    rows = logbook.window
    start, end = float(rows["time"][0]), nextafter(float(rows["time"][-1]), inf)
    edges = round_edges(start, end, max(min(MOST_SLICES, len(rows) // LEAST_IN_SLICE), 1))
    slos = Counter[str]()
    for tag, many in rows.counts():
        slos[(tag.slo or "") if logbook.slo is None else str(logbook.slo)] += many * bool(tag.verdict)
    incident = Incident(
        **asdict(_summary(rows, max(end - start, 1.0))),
        kind="incident",
        simulated=any(tag.simulated for tag, _ in rows.counts()),
        slo=next((slo for slo, _ in slos.most_common() if slo), ""),
        notes=[*_slo_notes(+slos), *logbook.notes],
        diagnosis=found,
        start=start,
        end=end,
        timeline=_timeline(rows, edges),
        unserved=_unserved(rows),
    )
    if found.start is not None and found.end is not None:
        of_model = logbook.known.where(lambda tag: tag.model == found.model)
        incident.worst = _spell(of_model, max(found.start, start), nextafter(found.end, inf))
        incident.usual = _usual(of_model, incident.worst, end)
    incident.falls = _falls(rows, incident.timeline)
    parties = _Parties(logbook, incident, edges)
    incident.tenants = parties.of(lambda tag: tag.tenant, lambda party: abs(incident.added_rate(party)))
    incident.models = parties.of(lambda tag: tag.model, _missed)
    incident.replicas = [party for party in parties.of(lambda tag: tag.replica, _missed) if party.name]
    return incident


def _missed(party: Party) -> float:
    return party.offered - party.good


class _Parties:
    def __init__(self, logbook: Logbook, incident: Incident, edges: Sequence[float]) -> None:
        self._rows, self._edges = logbook.window, edges
        self._usual, self._worst = (
            logbook.known.between(*((spell.start, spell.end) if spell else (0, 0)))
            for spell in (incident.usual, incident.worst)
        )

    def of(self, key: Callable[[Tag], str | None], rank: Callable[[Party], float]) -> list[Party]:
        groups, usual, worst = (rows.by(key) for rows in (self._rows, self._usual, self._worst))
        parties = [
            Party(
                **_heads(rows),
                name=name,
                usual=Headcount(**_heads(usual[name])) if name in usual else Headcount(),
                worst=Headcount(**_heads(worst[name])) if name in worst else Headcount(),
                ttft_ms=_latency(rows, "ttft"),
                tpot_ms=_latency(rows, "tpot"),
            )
            for name, rows in groups.items()
        ]
        parties.sort(key=rank, reverse=True)
        for party in parties[:CHARTED]:
            party.timeline = _timeline(groups[party.name], self._edges)
        return parties


def _heads(rows: Entries) -> dict[str, Any]:
    heads = Counter(requests=len(rows), tokens=int(rows["prompt"].sum() + rows["output"].sum()))
    for tag, many in rows.counts():
        heads["offered"] += many * bool(tag.verdict)
        if tag.verdict in ("good", "refused", "failed"):
            heads[tag.verdict] += many
    return dict(heads)


def _spell(rows: Entries, start: float, end: float) -> Spell:
    return Spell(**_heads(rows.between(start, end)), start=start, end=end)


def _timeline(rows: Entries, edges: Sequence[float]) -> list[Spell]:
    parts = zip(rows.cut(edges), pairwise(edges), strict=True)
    return [Spell(**_heads(part), start=start, end=end) for part, (start, end) in parts]


def _usual(rows: Entries, worst: Spell, end: float) -> Spell | None:
    """The time just before, or else just after, if the logs hold enough of it."""
    reach = 3 * worst.seconds
    before = max(float(rows["time"][0]), worst.start - reach), worst.start
    spans = (span for span in (before, (worst.end, min(end, worst.end + reach))) if span[1] - span[0] >= reach / 12)
    return next((_spell(rows, *span) for span in spans), None)


def _falls(rows: Entries, timeline: Sequence[Spell]) -> list[Spell]:
    judged = (part for part in timeline if part.offered)
    runs = [list(run) for low, run in groupby(judged, lambda part: part.good < (1 - FALLEN) * part.offered) if low]
    falls = (_spell(rows, run[0].start, run[-1].end) for run in runs)
    return [fall for fall in falls if fall.offered - fall.good >= LEAST_MISSES]


def _unserved(rows: Entries) -> list[Unserved]:
    counts = Counter[tuple[str | None, str, str]]()
    for tag, many in rows.counts():
        if tag.reason:
            counts[tag.tenant, tag.outcome, tag.reason] += many
    return [Unserved(tenant=t, outcome=o, reason=r, requests=many) for (t, o, r), many in counts.most_common()]


def _latency(rows: Entries, column: str) -> Latency:
    values = rows.where(lambda tag: tag.outcome == "ok")[column]
    values = values[~np.isnan(values)]
    return Latency(*np.percentile(values, (50, 95, 99)).round(3).tolist()) if len(values) else Latency()


def _summary(rows: Entries, window_s: float) -> Summary:
    """As `summarize` would give, which needs every record in memory."""
    offered, good = rows.where(lambda tag: tag.verdict), rows.where(lambda tag: tag.verdict == "good")
    whole = rows.where(lambda tag: tag.outcome == "ok")
    outcomes, misses, reasons = Counter[str](), Counter[str](), Counter[str]()
    for tag, many in rows.counts():
        outcomes[tag.outcome] += many
        misses[tag.verdict or "good"] += many
        reasons[tag.outcome + f": {tag.reason}" * (tag.reason != tag.outcome)] += many * bool(tag.reason)
    del misses["good"]
    told = float(whole["prompt"][~np.isnan(whole["cached"])].sum())
    return Summary(
        requests=len(rows),
        offered=len(offered),
        good=len(good),
        window_s=window_s,
        attainment=ratio(len(good), len(offered)),
        token_attainment=ratio(_heads(good)["tokens"], _heads(offered)["tokens"]),
        goodput_rps=len(good) / window_s,
        offered_rps=len(offered) / window_s,
        refused_share=ratio(outcomes["refused"], len(offered)),
        served_share=ratio(len(whole), len(offered)),
        retried=sum(many for tag, many in rows.counts() if tag.retried),
        ttft_ms=_latency(whole, "ttft"),
        tpot_ms=_latency(whole, "tpot"),
        e2e_ms=_latency(whole, "e2e"),
        max_gap_ms=_latency(whole, "gap"),
        good_input_tokens_per_s=float(good["prompt"].sum()) / window_s,
        good_output_tokens_per_s=float(good["output"].sum()) / window_s,
        output_tokens_per_s=float(whole["output"].sum()) / window_s,
        cache_hit_rate=float(np.nansum(whole["cached"])) / told if told else None,
        outcomes=dict(outcomes),
        misses=dict(misses),
        reasons=dict((+reasons).most_common()),
    )


def _slo_notes(slos: Counter[str]) -> list[str]:
    notes = []
    if slos[""]:
        notes.append(f"No SLO applies to {slos['']:,} requests, so any whole answer is good; give one with --slo.")
    if len(named := slos.keys() - {""}) > 1:
        notes.append(f"The records name {len(named)} SLOs, and each is judged by its own.")
    return notes
