"""weir's public Python names. Each loads on first use, so that a policy or a gateway imports no load tester."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.core.policy import Policy
    from gateway.core.record import Record
    from gateway.core.replica import Replica
    from gateway.core.request import Request
    from gateway.core.slo import Slo
    from loadtest.api import bench, capacity, compare
    from loadtest.commands.output import StudyResult
    from loadtest.workload.records import read_records

__all__ = [
    "Policy", "Record", "Replica", "Request", "Slo", "StudyResult", "bench", "capacity", "compare", "read_records",
]  # fmt: skip
_HOMES = {
    **{name: f"gateway.core.{name.lower()}" for name in ("Policy", "Record", "Replica", "Request", "Slo")},
    **dict.fromkeys(("StudyResult", "bench", "capacity", "compare"), "loadtest.api"),
    "read_records": "loadtest.workload.records",
}

if not TYPE_CHECKING:  # a type checker would take it to offer every name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'weir' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
