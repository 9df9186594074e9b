"""Command-line options that `weir serve` and the studies share."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeVar, get_args

import click

from gateway.core.durations import format_wait, parse_duration, parse_wait
from gateway.core.errors import InputError
from gateway.core.settings import Settings, Shedding
from gateway.core.slo import Slo
from gateway.policies.loading import BUILT_IN, load_policy

F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg]  # generic only in newer click
    """An option's type from a function that reads text or raises InputError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name, self._parse = name, parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InputError as error:
            self.fail(str(error), param, ctx)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


DURATION = Parsed("duration", parse_duration)
SLO = Parsed("slo", Slo.parse)
POLICY = Parsed("policy", load_policy)

_DEFAULT = Settings()

# None of these has a click default, so that a caller can tell a flag that was given from one that was not.
policy_option = click.option(
    "--policy", type=POLICY, help=f"{', '.join(BUILT_IN)}, or your own as module:Class.  [default: {_DEFAULT.policy}]"
)
slo_option = click.option(
    "--slo", type=SLO, help="Latency limits, any of ttft=1s,tpot=50ms,e2e=15s; ttft=1s+60ms/1k grows with the prompt."
)
admission_options = together(  # named as in Settings
    click.option(
        "--max-inflight",
        type=click.IntRange(min=1),
        metavar="N",
        help=f"Requests in flight on each replica.  [default: {_DEFAULT.max_inflight}]",
    ),
    click.option(
        "--max-queue",
        type=click.IntRange(min=0),
        metavar="N",
        help=f"Requests waiting at the gateway.  [default: {_DEFAULT.max_queue}]",
    ),
    click.option(
        "--queue-timeout",
        type=DURATION,
        help="Longest wait at the gateway.  [default: 30s; the TTFT or E2E limit if that is longer or the policy is "
        "not slack; 10m with --shedding none]",
    ),
    click.option(
        "--session-wait",
        type=Parsed("duration", parse_wait),
        help="Longest wait of an agent's session for room in the cache, or unlimited.  "
        f"[default: {format_wait(_DEFAULT.session_wait)}]",
    ),
    click.option(
        "--shedding",
        type=click.Choice(get_args(Shedding)),
        help="Whom slack refuses in overload: whoever costs most, the latest to arrive, or nobody.  [default: goodput]",
    ),
)
