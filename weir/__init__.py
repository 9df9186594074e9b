"""weir's public Python names. Each loads on first use, so that a policy or a gateway imports no load tester."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.core.record import Record
    from gateway.core.slo import Slo
    from loadtest.api import bench, capacity, compare
    from loadtest.workload.records import read_records

__all__ = ["Record", "Slo", "bench", "capacity", "compare", "read_records"]
_HOMES = {
    "Record": "gateway.core.record",
    "Slo": "gateway.core.slo",
    "read_records": "loadtest.workload.records",
    **dict.fromkeys(("bench", "capacity", "compare"), "loadtest.api"),
}

if not TYPE_CHECKING:  # a type checker would take it to offer every name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'weir' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
