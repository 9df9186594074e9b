"""From records to a profile, and its error on the records that were kept out of the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from msgspec.structs import asdict, replace

from gateway.core.errors import InputError
from loadtest.twin.fit.costs import Objective, first_guess
from loadtest.twin.fit.limits import candidates
from loadtest.twin.fit.replay import Miss, Replay, compared
from loadtest.twin.fit.search import ProfileSearch
from loadtest.twin.fit.stretch import RequestTiming, Row, Stretch, affordable, cut, split
from loadtest.twin.profile import Costs, Profile, largest_graph

SEARCH_S = 42.0  # which leaves time, within a minute, to start and to check the result
TRIAL_WORK = 10_000  # to replay what is fitted, or about 1,500 requests; more would leave too few trials


@dataclass(frozen=True)
class Fit:
    profile: Profile
    fitted: list[Stretch]
    held_out: list[Stretch]
    inferred: list[str]  # limits that the records show
    assumed: list[str]  # limits that they never reach
    hurried: bool  # the machine was too slow for the whole search
    interrupted: bool

    @property
    def misses(self) -> list[Miss]:
        return compared(self.held_out, self.timings)

    @cached_property
    def timings(self) -> list[list[RequestTiming]]:
        """The model's, for what is held out."""
        return [Replay(self.profile, stretch).timings for stretch in self.held_out]


def starting_from(profile: Profile) -> dict[str, Any]:
    """What a fit knows from a profile: its limits, and costs to begin with. The result is no estimate."""
    own = ("format_version", "name", "description", "estimated")
    return {field: value for field, value in asdict(profile).items() if field not in own}


def fit(
    name: str,
    rows: Sequence[Row],
    known: Mapping[str, Any],
    hold_out: Sequence[str] = (),
    *,
    began: float | None = None,
    label: str | None = None,
) -> Fit:
    """`known` holds the fields of the profile that need no finding. Ctrl-C ends the search with its best so far."""
    deadline = (began or monotonic()) + SEARCH_S
    fitted, held_out = split(cut(rows), hold_out)
    longest = max(request.prompt + request.output for stretch in fitted + held_out for request in stretch.sent)
    unknown = {limit: values for limit, values in candidates(fitted, longest).items() if limit not in known}
    roomy: dict[str, Any] = {limit: values[0] for limit, values in unknown.items()}
    graph_tokens = largest_graph(known.get("max_num_seqs", 256))
    costs = _first_costs(first_guess(fitted), known.get("costs"))
    profile = Profile(name=name, **{"graph_tokens": graph_tokens, **roomy, **known, "costs": costs})
    if (needed := longest + profile.sequence_overhead) > profile.kv_tokens:
        raise InputError(
            f"a request of {longest:,} tokens does not fit a cache of {profile.kv_tokens:,}; see --kv-tokens"
        )
    if "kv_tokens" in unknown:
        unknown["kv_tokens"] = [tokens for tokens in unknown["kv_tokens"] if tokens >= needed]
    fitted, held_out = affordable(fitted, TRIAL_WORK), affordable(held_out, 4 * TRIAL_WORK)
    search, interrupted = ProfileSearch(profile, Objective(fitted, costs), unknown, deadline, label), False
    try:
        search.run()
    except KeyboardInterrupt:
        interrupted = True
    inferred = [limit for limit, value in roomy.items() if getattr(search.best, limit) != value]
    assumed = [limit for limit in roomy if limit not in inferred]
    return Fit(search.best, fitted, held_out, inferred, assumed, search.hurried, interrupted)


def _first_costs(guess: Costs, given: Costs | None) -> Costs:
    """The search multiplies, so it could never move a cost of zero."""
    if given is None:
        return guess
    return replace(given, **{name: cost / 10 for name, cost in asdict(guess).items() if not getattr(given, name)})
