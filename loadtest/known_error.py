"""The label of an estimated profile, which follows it into every study and report."""

from collections.abc import Iterable
from typing import Annotated

import msgspec

Error = Annotated[float, msgspec.Meta(ge=0, le=100)]


class KnownError(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Bounds on the relative error of a median, which nine in ten unseen runs kept to."""

    ttft: Error
    tpot: Error

    @property
    def caveat(self) -> str:
        """What goes with every figure from an estimated profile."""
        return (
            f"The profile is estimated, not measured. Nine in ten such estimates were within {self.tpot:.0%} in median "
            f"TPOT and {self.ttft:.0%} in median TTFT; `weir fit --start` corrects one from real timings."
        )


def largest_error(errors: Iterable[KnownError | None]) -> KnownError | None:
    known = [error for error in errors if error]
    return KnownError(ttft=max(e.ttft for e in known), tpot=max(e.tpot for e in known)) if known else None
