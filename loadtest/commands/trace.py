"""`weir trace`: describe a slice of a trace before replaying it."""

import json
from dataclasses import asdict
from pathlib import Path

import click

from gateway.core.errors import InputError
from loadtest.commands.options import api_key_option
from loadtest.commands.values import URL
from loadtest.commands.workload_options import slice_options
from loadtest.live.endpoint import Endpoint
from loadtest.workload.describe import Description, LengthSpread, describe
from loadtest.workload.published import SESSIONS
from loadtest.workload.spec import WorkloadSpec


@click.command(params=[click.Argument(["trace"], type=click.Path(path_type=Path), metavar="FILE")])
@slice_options
@click.option("--max-model-len", type=click.IntRange(min=1), metavar="N", help="Count the rows beyond this context.")
@click.option("--url", type=URL, help="Take the context from this server.")
@click.option("--model", help="With --url, if it serves several.")
@api_key_option
@click.option("--sim", metavar="PROFILE", help="Take the context from this profile.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(
    spec: WorkloadSpec,
    max_model_len: int | None,
    url: str | None,
    model: str | None,
    api_key: str | None,
    sim: str | None,
    as_json: bool,
) -> None:
    """Describe a trace: its rate, burstiness, lengths and shared prefixes.

    FILE is an Azure, Mooncake, Bailian, BurstGPT or ShareGPT file, weir's own records or a run folder,
    agents' sessions, JSON Lines of request bodies, or a result of vLLM, SGLang, GuideLLM or AIPerf; plain or gzipped.
    """
    assert spec.trace
    if sum(option is not None for option in (max_model_len, url, sim)) > 1:
        raise InputError("give only one of --max-model-len, --url and --sim")
    if spec.only_for_agents and (spec.start_s or spec.duration_s or spec.limit):
        raise InputError("agents' sessions are described whole; leave out --start, --duration and --limit")
    context = _server_context(url, model, api_key) if url else _profile_context(sim) if sim else max_model_len
    found = describe(spec.trace, spec.slice, spec.reading, spec.speed, context)
    click.echo(json.dumps(asdict(found), indent=2) if as_json else _text(found))


def _server_context(url: str, model: str | None, api_key: str | None) -> int:
    from loadtest.live.probe import probe

    context = probe(Endpoint((url,), model, api_key)).max_model_len
    if context is None:
        raise InputError(f"{url} does not state its context limit; give --max-model-len")
    return context


def _profile_context(sim: str) -> int:
    from loadtest.twin.fleet import parse_fleet

    return parse_fleet([sim])[0].profile.context_limit


def _text(found: Description) -> str:
    rows = {"Format": found.format, "Requests": f"{found.requests:,}"}
    if found.duration_s is None:
        load = "--agents" if found.format == SESSIONS else "--rate or --concurrency"
        rows["Arrivals"] = f"none in the file; replay it with {load}"
    elif found.rate_rps:
        rows["Duration"] = f"{found.duration_s:,.1f} s"
        rows["Rate"] = f"{found.rate_rps:,.2f} requests/s; {found.peak_rps:,} in the busiest second"
    if found.gap_cv is not None:
        rows["Burstiness"] = f"gap CV {found.gap_cv:.2f} (Poisson is 1); longest gap {found.longest_gap_s:,.1f} s"
    rows["Input tokens"] = _lengths(found.input_lengths, found.input_tokens)
    rows["Output tokens"] = _lengths(found.output_lengths, found.output_tokens)
    shared = found.reusable_share
    rows["Reusable prefix"] = "unknown: the rows have no hashes" if shared is None else f"{shared:.1%} of blocks"
    if found.beyond_context is not None:
        rows["Beyond context"] = f"{found.beyond_context:,} requests need over {found.context:,} tokens"
    notes = ["Token counts are estimated from the text."] if found.estimated else []
    return "\n".join([*(f"{name:<17}{value}" for name, value in rows.items()), *notes, *found.notes])


def _lengths(lengths: LengthSpread, total: int) -> str:
    spread = f"p50 {lengths.p50:,}, p95 {lengths.p95:,}, p99 {lengths.p99:,}, max {lengths.max:,}"
    return f"mean {lengths.mean:,.0f}, {spread}; {total:,} in all"
