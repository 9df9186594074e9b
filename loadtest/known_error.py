"""The label of an estimated profile, which follows it into every study and report."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

Error = Annotated[float, msgspec.Meta(ge=0, le=100)]


class KnownError(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """How far the medians of estimated profiles have been from real runs, as shares."""

    ttft: Error
    tpot: Error

    @property
    def caveat(self) -> str:
        """What goes with every figure from an estimated profile."""
        return (
            f"The profile is estimated, not measured. Expect errors of up to {self.tpot:.0%} in median TPOT and "
            f"{self.ttft:.0%} in median TTFT, and more near capacity; `weir fit --start` corrects it from real timings."
        )


def largest_error(errors: Iterable[KnownError | None]) -> KnownError | None:
    known = [error for error in errors if error]
    return KnownError(ttft=max(e.ttft for e in known), tpot=max(e.tpot for e in known)) if known else None
