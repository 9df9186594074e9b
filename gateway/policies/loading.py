"""Policies by name: built in, installed under an entry point, or `module:Class`."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import entry_points
from pkgutil import resolve_name

from gateway.core.dispatcher import Dispatcher
from gateway.core.errors import InputError, suggestion
from gateway.core.policy import Context, Picker, Policy
from gateway.core.settings import Settings
from gateway.policies import (
    affinity_load,
    cache_aware,
    kv_cost,
    least_inflight,
    lmetric,
    queue_depth,
    round_robin,
    smetric,
)
from gateway.policies.outside import Outside
from gateway.policies.slack.engines import Engines
from gateway.policies.slack.policy import Slack

GROUP = "weir.policies"
PUBLISHED: dict[str, Callable[[Context], Picker]] = {
    "round-robin": round_robin.RoundRobin,
    "least-inflight": least_inflight.LeastInflight,
    "queue-depth": queue_depth.QueueDepth,
    "cache-aware": cache_aware.CacheAware,
    "lmetric": lmetric.Lmetric,
    "smetric": smetric.Smetric,
    "affinity-load": affinity_load.AffinityLoad,
    "kv-cost": kv_cost.KvCost,
}
BUILT_IN = {**PUBLISHED, "slack": Slack}
_loaded = dict(BUILT_IN)


def new_dispatcher(settings: Settings, seed: int | None = None) -> Dispatcher:
    load_policy(settings.policy)
    return Dispatcher(settings, Engines(), lambda name, context: _find(name)(context), seed)


def _find(name: str) -> Callable[[Context], Picker]:
    return _loaded.get(name) or _loaded[load_policy(name)]


def read_by(name: str) -> tuple[str, ...]:
    """What a policy reads beyond the count of requests in flight."""
    return getattr(PUBLISHED.get(name), "reads", ("prompts", "gauges", "predictor"))


def load_policy(name: str) -> str:
    """For a name from the operator, who may have any module imported."""
    if ":" not in name:
        return known_policy(name)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # last, so that a stray file there hides no library
    return _load(name, partial(resolve_name, name))  # each time, since a notebook may have defined it anew


def known_policy(name: str) -> str:
    """For a name from anyone else: it must be built in, installed or configured."""
    if name in _loaded:
        return name
    installed = entry_points(group=GROUP)
    if name not in installed.names:
        hint = "list it under `policies`" if ":" in name else suggestion(name, [*_loaded, *installed.names])
        raise InputError(f"unknown policy {name!r}; {hint}")
    return _load(name, installed[name].load)


def _load(name: str, find: Callable[[], object]) -> str:
    try:
        kind = find()
        if not (isinstance(kind, type) and issubclass(kind, Policy)) or kind.choose is Policy.choose:
            raise TypeError("it must be a subclass of weir.Policy that defines `choose`")
        kind()
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load policy {name!r}: {type(error).__name__}: {error}") from error
    _loaded[name] = partial(Outside, name, kind)
    return name
