"""A request's SLO as times to aim for, each a little inside the limit."""

from math import inf

from gateway.core.job import Job

TTFT_MARGIN = 0.975
TPOT_MARGIN = 0.99


def first_limit(job: Job) -> float:
    """Seconds from arrival within which its prefill has to end."""
    if job.stream:
        return min(job.slo.ttft or inf, job.slo.e2e or inf)
    return job.slo.whole_limit(1)


def pace(job: Job) -> float:
    """Seconds that each token may take."""
    return TPOT_MARGIN * (job.slo.tpot or 0.0)


def paced_from(job: Job, first: float) -> float:
    """With g tokens it is on pace if the next comes by this time + g * `pace`. Infinite if no pace is asked."""
    slo = job.slo
    if not slo.tpot:
        return inf
    if job.stream:
        return first
    return job.arrived + TTFT_MARGIN * slo.ttft if slo.ttft and not slo.e2e else inf
