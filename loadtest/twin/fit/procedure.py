"""From records to a profile, and its error on the records that were kept out of the fit."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import asdict, replace

from gateway.core.errors import InputError
from loadtest.twin.fit.costs import Objective, first_guess
from loadtest.twin.fit.limits import candidates
from loadtest.twin.fit.replay import Miss, misses
from loadtest.twin.fit.stretch import Row, Stretch, cut, split
from loadtest.twin.profile import Profile


@dataclass(frozen=True)
class Fit:
    profile: Profile
    fitted: list[Stretch]
    held_out: list[Stretch]
    inferred: list[str]  # limits that the records show
    assumed: list[str]  # limits that they never reach

    @property
    def misses(self) -> list[Miss]:
        return misses(self.profile, self.held_out)


def starting_from(profile: Profile) -> dict[str, Any]:
    """What a fit knows from a profile: its limits, and costs to begin with. The result is no estimate."""
    own = ("format_version", "name", "description", "estimated")
    return {field: value for field, value in asdict(profile).items() if field not in own}


def fit(name: str, rows: Sequence[Row], known: Mapping[str, Any], hold_out: Sequence[str] = ()) -> Fit:
    """`known` holds the fields of the profile that need no finding."""
    fitted, held_out = split(cut(rows), hold_out)
    longest = max(request.prompt + request.output for stretch in fitted + held_out for request in stretch.sent)
    unknown = {limit: values for limit, values in candidates(fitted, longest).items() if limit not in known}
    roomy: dict[str, Any] = {limit: values[0] for limit, values in unknown.items()}
    graph_tokens = min(2 * known.get("max_num_seqs", 256), 512)  # vLLM's own rule
    profile = Profile(name=name, **{"costs": first_guess(fitted), "graph_tokens": graph_tokens, **roomy, **known})
    if not _has_room(profile, longest):
        raise InputError(
            f"a request of {longest:,} tokens does not fit a cache of {profile.kv_tokens:,}; see --kv-tokens"
        )
    profile = _search(profile, Objective(fitted, profile.costs), unknown, longest)
    inferred = [limit for limit, value in roomy.items() if getattr(profile, limit) != value]
    return Fit(profile, fitted, held_out, inferred, [limit for limit in roomy if limit not in inferred])


def _search(profile: Profile, objective: Objective, unknown: Mapping[str, list[int]], longest: int) -> Profile:
    def choose(start: Profile, limit: str) -> Profile:
        trials = [replace(start, **{limit: value}) for value in unknown.get(limit, [getattr(start, limit)])]
        return _best([trial for trial in trials if _has_room(trial, longest)], objective)

    for step in (0.3, 0.1):
        profile = choose(choose(objective.descend(profile, step), "max_num_seqs"), "kv_tokens")
    profile = objective.evolve(profile)
    # A wrong limit can make up for rough costs, so each is judged again, and the budget only now.
    revised = choose(profile, "max_num_batched_tokens")
    if revised != profile:
        revised = objective.evolve(objective.descend(revised, 0.1))
    return choose(choose(revised, "max_num_seqs"), "kv_tokens")


def _has_room(profile: Profile, tokens: int) -> bool:
    return tokens + profile.sequence_overhead <= profile.kv_tokens


def _best(trials: list[Profile], objective: Objective) -> Profile:
    """The first, unless another is clearly better."""
    if len(trials) == 1:
        return trials[0]
    losses = [objective.loss(trial) for trial in trials]
    return trials[losses.index(min(losses))] if min(losses) < 0.95 * losses[0] - 5 else trials[0]
