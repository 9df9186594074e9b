"""Which replicas a policy may choose from."""

from collections.abc import Mapping
from math import inf
from random import Random

from gateway.core.job import Job
from gateway.core.replica import Replica

EASE = 5.0  # seconds over which a replica that came back regains its full share


def serving(replicas: Mapping[str, Replica], model: str) -> list[Replica]:
    return [r for r in replicas.values() if r.usable and model in r.models and not r.draining]


def able(replicas: Mapping[str, Replica], job: Job) -> list[Replica]:
    """Those that could answer it, however busy."""
    if job.pinned:
        holder = replicas.get(job.pinned)
        return [holder] if holder and holder.usable else []
    found = serving(replicas, job.model)
    if job.tried:
        found = [r for r in found if r.name not in job.tried] or found
    # The size is an estimate, so a prompt that seems to fit nowhere is left for a replica to judge.
    return [r for r in found if job.prompt_tokens < (r.max_model_len or inf)] or found


def with_room(replicas: list[Replica], cap: int, now: float, random: Random) -> list[Replica]:
    """One that has just come back is passed over, less and less, if others have room."""
    preferred, passed_over = [], []
    for replica in replicas:
        if replica.timeline.requests < cap:
            back = (now - replica.eased) / EASE
            if back >= 1 or random.random() < 0.2 + 0.8 * back:
                preferred.append(replica)
            else:
                passed_over.append(replica)
    return preferred or passed_over
