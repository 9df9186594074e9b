"""Whether a request fits on a replica at all: its KV cache, its slots, its pace, and room kept for higher classes."""

from math import inf

from gateway.core.settings import Settings
from gateway.policies.slack.outlook import Outlook
from gateway.policies.slack.track import Track

KV_AIM = 0.95  # of the cache, leaving the rest for outputs, since a full one preempts
SPARE = 0.6  # the share of a higher class's limits, and of the KV cache, that a lower class may fill


def has_room(track: Track, outlook: Outlook, wait: float, step: float, settings: Settings, *, strict: bool) -> bool:
    """Unless `strict`, the margins and the limits that are only inferred give way."""
    if not outlook.timeline.requests:
        return True
    if strict and not (
        kv_fits(track, outlook, KV_AIM)
        and outlook.room.has_slots(track.choices, outlook.now)
        and (step <= track.pace or outlook.step_alone(track) > track.pace)  # one beyond reach holds nothing back
    ):
        return False
    # A lower class stays well inside the limits of each higher one, whose next request may come at any time.
    return not settings.classes or all(
        wait <= SPARE * (slo.ttft or inf) and step <= SPARE * (slo.tpot or inf) and kv_fits(track, outlook, SPARE)
        for name in (None, *settings.classes)
        if settings.class_of(name).priority < track.priority and (slo := settings.slo_for(track.model, name))
    )


def kv_fits(track: Track, outlook: Outlook, share: float) -> bool:
    return outlook.kv_used + track.prompt_tokens <= share * (outlook.replica.kv_tokens or inf)
