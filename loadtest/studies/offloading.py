"""Whether a cache in the host's memory would help agents: by a second run in the twin, and else by an estimate."""

from dataclasses import replace
from statistics import fmean

from loadtest.studies.measure import Measurement, measure
from loadtest.studies.summary import ratio

LOST_HITS, WAITING = 0.1, 0.05  # shares of prompt tokens and of the agents' time that show a cache too small
SPARE = 1.5  # room for each session, as a multiple of the mean prompt
WORTHWHILE = 1.05


def offloading_notes(run: Measurement) -> list[str]:
    result, served = run.result, [record for record in run.records if record.outcome == "ok"]
    if not run.rerun or not run.tally or run.interrupted or not served or result.cache_hit_rate is None:
        return []
    hits, possible = result.cache_hit_rate, run.tally.reusable
    if not run.rerun.workload.prefix_reuse or (possible - hits < LOST_HITS and (result.waiting_share or 0) < WAITING):
        return []
    tokens = SPARE * (result.agents or 1) * fmean(record.input_tokens or 0 for record in served)
    subject = run.subject
    if larger := subject.target.with_host_cache(tokens):
        target, gib = larger
        second = measure(replace(subject, target=target), *run.rerun)
        if second.interrupted:
            return []
        other = second.result
        gain = ratio(other.output_tokens_per_s, result.output_tokens_per_s)
        verdict = "would help" if gain >= WORTHWHILE else "would not help"
        return [
            f"Offloading {verdict} {result.agents} agents under {subject.name}: with --kv-offloading-size {gib} on each"
            f" replica, a second simulated run gave {gain:.2f} times the output, {other.turns_per_min:,.1f} turns a"
            f" minute and {other.cache_hit_rate or 0:.0%} hits."
        ]
    gains = [f"cut the prompt tokens to compute {(1 - hits) / (1 - possible):.1f}-fold"] * (
        possible - hits >= LOST_HITS
    )
    gains += [f"end the waits that took {result.waiting_share:.0%} of their time"] if result.waiting_share else []
    return [
        f"Offloading may help {result.agents} agents under {subject.name}. By an estimate, room for about"
        f" {round(tokens, -4):,.0f} tokens in all (vLLM's --kv-offloading-size) would {' and '.join(gains)}, if each"
        " session stays on one replica."
    ]
