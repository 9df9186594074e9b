"""A request's SLO as times to aim for, each a little inside the limit."""

from math import inf

from gateway.core.job import Job
from gateway.core.slo import Slo

TTFT_MARGIN = 0.975
TPOT_MARGIN = 0.99


def set_aims(job: Job, slo: Slo) -> None:
    job.slo = slo
    job.first_limit = min(slo.ttft or inf, slo.e2e or inf) if job.stream else slo.e2e or slo.ttft or inf
    job.pace = TPOT_MARGIN * (slo.tpot or inf)
    if not job.stream and slo.ttft and slo.tpot and not slo.e2e:
        # Only its end is seen, so what it saves on its TTFT limit is banked too.
        job.paced_from = job.arrived + TTFT_MARGIN * slo.ttft
