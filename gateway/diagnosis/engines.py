"""Causes in the engines: one that is slow, a limit beyond all of them, lost prefixes, or the resource that ran out."""

from statistics import median

from gateway.diagnosis.causes import Diagnosis
from gateway.diagnosis.figures import grouped, part, quantile, share, span, total
from gateway.diagnosis.symptoms import Sampled
from gateway.diagnosis.trouble import OUTPUT_COST, Trouble, held_at_gateway, slow_to_start

SLOWER = 1.6  # times its peers' time for a token
BEST = 0.1  # the quantile of its answers that shows a replica at its best
LEAST_ANSWERS = 5  # to judge a replica by
LIGHT = 16  # answers at once that hardly slow a step
RECOMPUTED = 1.7  # times the prompt tokens that were new
PREFILL_BOUND = 0.5  # of the replicas' time
NEAR_LIMIT = 0.7  # of the TPOT limit
KV_FULL = 0.9
SOME = 0.1  # of the misses
SEQUENCE_CAPS = (32, 64, 128, 256, 512, 1024)  # common values of --max-num-seqs


def slow_replica(trouble: Trouble) -> Diagnosis | None:
    """Slower than the others of its pool without doing more, which tells it from one that was given too much."""
    pool = next(iter(grouped(trouble.missed, lambda case: case.pool)))
    groups = grouped((case for case in trouble.served if case.pool == pool and _pace(case)), lambda case: case.replica)
    answers = {name: cases for name, cases in groups.items() if name and len(cases) >= LEAST_ANSWERS}
    if len(answers) < 2:
        return None
    paces = {name: quantile(cases, _pace) for name, cases in answers.items()}
    works = {
        name: total(cases, lambda case: trouble.computed(case) + OUTPUT_COST * case.output)
        for name, cases in answers.items()
    }
    name = max(paces, key=lambda name: paces[name])
    usual, usual_work = (median(each[other] for other in answers if other != name) for each in (paces, works))
    slower, work = paces[name] / usual, works[name] / (usual_work or 1)
    if slower < 1.15 or slower / max(work, 0.01) ** (3 if work > 1 else 1) < SLOWER:
        return None
    # One that only met a run of long prompts is as quick as the others at its best, then or afterwards.
    since = grouped((c for c in trouble.known if c.arrived >= trouble.start and _pace(c)), lambda case: case.replica)
    best = {each: quantile(since[each], _pace, BEST) for each in answers}
    if best[name] < SLOWER * median(best[other] for other in answers if other != name):
        return None
    return Diagnosis(
        cause="slow_replica",
        finding=f"The replica {name} is slower than the others.",
        evidence=[
            f"It took {span(paces[name])} a token against their {span(usual)}, with {work:.2f} times their work.",
            f"It had {part(share(trouble.missed, lambda case: case.replica == name))} of the misses.",
        ],
        culprit=name,
    )


def _pace(case: Sampled) -> float | None:
    return case.tpot or ((case.ended - case.sent) / case.output if case.output and case.first is None else None)


def unreachable_slo(trouble: Trouble) -> Diagnosis | None:
    """The best that was seen stands for an idle replica only if the replicas were nearly idle then."""
    token_s, tpot = trouble.token_s, trouble.best_tpot
    quickest = [case for case in trouble.known if case.tpot and case.tpot <= tpot]
    idle_tpot = tpot if trouble.running(quickest) <= LIGHT else 0.0

    def beyond(case: Sampled) -> str | None:
        limits, prefill = case.limits, token_s * trouble.computed(case)
        if case.miss != "e2e" and limits.tpot and idle_tpot > limits.tpot:
            return "tpot"
        if case.miss != "e2e" and limits.ttft and prefill > limits.ttft and trouble.unqueued:
            return "ttft"
        whole = limits.whole_limit(case.output) if case.miss == "e2e" else limits.e2e
        return "e2e" if whole and idle_tpot and prefill + idle_tpot * (case.output - 1) > whole else None

    limit, cases = next(iter(grouped(trouble.missed, beyond).items()))
    if limit is None:
        return None
    prompt, output = quantile(cases, trouble.computed), quantile(cases, lambda case: case.output)
    needs = {
        "ttft": f"their median prompt of {prompt:,.0f} tokens needs {span(token_s * prompt)}",
        "tpot": f"a token takes {span(tpot)}",
        "e2e": f"their median answer of {output:,.0f} tokens needs {span(token_s * prompt + tpot * (output - 1))}",
    }
    return Diagnosis(
        cause="unreachable_slo",
        finding=f"Not even an idle replica could meet the {limit.upper()} limit of {cases[0].slo}.",
        evidence=[
            f"That holds for {part(total(cases) / total(trouble.missed))} of the misses: at the best pace seen,"
            f" {needs[limit]}."
        ],
    )


def lost_prefixes(trouble: Trouble) -> Diagnosis | None:
    served = trouble.served
    if trouble.readings.cache_hit_rate is None and share(served, lambda case: case.cached is not None) < 0.5:
        return None
    prompts, computed = total(served, lambda case: case.prompt), total(served, trouble.computed)
    new = trouble.sights.new_tokens(trouble.model, trouble.start, trouble.end)
    new += total(served, lambda case: min(case.prompt - case.traced, trouble.computed(case)))
    if computed <= RECOMPUTED * new or computed - new < 0.1 * prompts or trouble.prefill_share < PREFILL_BOUND / 2:
        return None
    return Diagnosis(
        cause="lost_prefixes",
        finding="Prefixes are lost from the cache, and computed again.",
        evidence=[
            f"{part(1 - computed / prompts)} of prompt tokens were cache hits, though about {part(1 - new / prompts)}"
            " had been served before.",
            _prefill_time(trouble),
        ],
    )


def bottleneck(trouble: Trouble) -> Diagnosis:
    """What ran out, once no other cause is left."""
    missed, kv_usage = trouble.missed, trouble.readings.kv_usage
    no_room = share(missed, lambda case: case.code == "kv_full")
    if no_room >= 0.5:
        return _kv_cache(trouble)
    if trouble.prefill_share >= PREFILL_BOUND:
        return _prefill(trouble)
    waited = [case for case in missed if slow_to_start(case)]
    if 2 * total(waited) < total(missed):
        return _decode(trouble)
    if (kv_usage or 0) >= KV_FULL or no_room >= SOME:
        return _kv_cache(trouble)
    strain = quantile(trouble.served, lambda case: case.tpot and case.slo.tpot and case.tpot / case.slo.tpot, 0.9)
    return _decode(trouble) if strain >= NEAR_LIMIT else _queue(trouble, waited)


def _queue(trouble: Trouble, waited: list[Sampled]) -> Diagnosis:
    """Requests wait though the replicas have time: for a place, for room in the cache, or for the gateway."""
    evidence = [_waits(trouble), _answers(trouble), _prefill_time(trouble)]
    if share(waited, held_at_gateway) >= 0.5 and not trouble.engines_queue:
        return Diagnosis(
            cause="gateway",
            finding="The gateway holds requests back while the replicas have room.",
            evidence=evidence,
            advice="Raise `max_inflight`, and `max_queue` if requests are refused for it.",
        )
    if (running := trouble.running(waited)) < 1:
        return Diagnosis(
            cause="gateway",
            finding="Requests are slow to reach replicas that are idle, so the gateway or the network delays them.",
            evidence=evidence,
            advice="Look at weir_loop_lag_seconds, and give the gateway a core of its own if that is high.",
        )
    capped = any(0.95 * cap <= running <= 1.01 * cap for cap in SEQUENCE_CAPS)
    return _decode(trouble) if capped or trouble.readings.kv_usage is not None else _kv_cache(trouble)


def _prefill(trouble: Trouble) -> Diagnosis:
    prompts, outputs = total(trouble.served, trouble.computed), total(trouble.served, lambda case: case.output)
    mix = f"The replicas computed {prompts / (outputs or 1):,.1f} prompt tokens for each token of output."
    finding = "Prefill limits the fleet: prompts come faster than the replicas can read them."
    return Diagnosis(cause="prefill", finding=finding, evidence=[_prefill_time(trouble), mix, _waits(trouble)])


def _decode(trouble: Trouble) -> Diagnosis:
    finding = "Decode limits the fleet: too many answers are being written at once."
    return Diagnosis(cause="decode", finding=finding, evidence=[_answers(trouble), _prefill_time(trouble)])


def _kv_cache(trouble: Trouble) -> Diagnosis:
    usage = trouble.readings.kv_usage
    tokens = round(trouble.held_tokens(trouble.missed), -3)
    held = (
        f"A replica held about {tokens:,.0f} tokens"
        if tokens
        else "Too few answers have ended to count the tokens held"
    )
    gauge = "; no gauge of the cache was read" if usage is None else f", and the fullest cache reached {part(usage)}"
    seen = usage is not None or any(case.code == "kv_full" for case in trouble.missed)
    finding = f"The KV cache {'limits' if seen else 'probably limits'} the fleet: requests wait for room in it."
    evidence = [f"{held}{gauge}.", _waits(trouble), _prefill_time(trouble)]
    return Diagnosis(cause="kv_cache", finding=finding, evidence=evidence)


def _prefill_time(trouble: Trouble) -> str:
    return f"Prefill took an estimated {part(trouble.prefill_share)} of the replicas' time."


def _waits(trouble: Trouble) -> str:
    held = quantile(trouble.missed, lambda case: case.sent - case.arrived)
    there = quantile(trouble.missed, lambda case: case.first and case.first - case.sent)
    return (
        f"The median miss waited {span(held)} at the gateway" + f" and {span(there)} at a replica" * (there > 0) + "."
    )


def _answers(trouble: Trouble) -> str:
    pace, best = quantile(trouble.served, _pace), trouble.best_tpot
    at_best = f", against {span(best)} at best" * (best > 0)
    return f"A replica ran {trouble.running(trouble.missed):,.0f} answers at once, at {span(pace)} a token{at_best}."
