"""The trace formats, told apart by their fields."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from gateway.core.errors import InputError

ROLES = ("time", "input", "output", "hashes")


@dataclass(frozen=True)
class ReadOptions:
    """What a user may say about a file."""

    columns: tuple[tuple[str, str], ...] = ()  # (role, the file's name for it)
    time_unit: str | None = None
    date_order: str | None = None
    block_tokens: int | None = None
    scenario: str | None = None
    trace_model: str | None = None
    skip_bad_rows: bool = False


@dataclass(frozen=True)
class Format:
    name: str
    time: str | None = None
    input: str | None = None
    output: str | None = None
    hashes: str = "hash_ids"
    marks: tuple[str, ...] = ()  # further fields that it must have
    time_unit: str | None = None
    block_tokens: int = 512
    logged: bool = False  # written a row at a time, so a crash may have torn one
    imported: bool = False  # another tool's result, given as weir's records

    @property
    def required(self) -> list[str]:
        return [name for name in (self.time, self.input, self.output, *self.marks) if name]


RECORDS = Format("weir records", "arrival_s", "input_tokens", "output_tokens", time_unit="s", logged=True)
SHAREGPT = Format("ShareGPT", marks=("conversations",))
BODIES = "request bodies"
WRAPPERS = ("body", "params", "payload")  # hold a body in OpenAI's and Anthropic's batch files, and in AIPerf's traces
RESPONSES_FIELDS = (
    "instructions",
    "max_output_tokens",
    "previous_response_id",
    "reasoning",
    "store",
    "stream",
    "tools",
)
MAPPED = "mapped columns"

# The first that fits is taken.
FORMATS = (
    RECORDS,
    Format("Bailian", "timestamp", "input_length", "output_length", marks=("chat_id",), time_unit="s", block_tokens=16),
    Format("Mooncake", "timestamp", "input_length", "output_length", time_unit="ms"),
    Format("Azure", "TIMESTAMP", "ContextTokens", "GeneratedTokens"),
    Format("BurstGPT", "Timestamp", "Request tokens", "Response tokens", time_unit="s"),
    SHAREGPT,
    *(Format(BODIES, marks=(field,), logged=True) for field in (*WRAPPERS, "messages", "prompt")),
    # A data set's `input` is no request.
    *(Format(BODIES, marks=("input", field), logged=True) for field in ("model", *RESPONSES_FIELDS)),
)


def fold(name: str) -> str:
    """A field's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name).casefold()


def recognise(fields: Iterable[str], options: ReadOptions) -> Format | None:
    present = set(map(fold, fields))
    if "outcome" in present:  # a refused request's record may leave its lengths out
        present |= {"inputtokens", "outputtokens"}
    for candidate in _candidates(dict(options.columns)):
        if present.issuperset(map(fold, candidate.required)):
            return candidate
    return None


def _candidates(columns: Mapping[str, str]) -> Iterable[Format]:
    if not columns:
        return FORMATS
    changed = [_with_columns(known, columns) for known in FORMATS if known.input]
    if "input" not in columns or "output" not in columns:
        return changed
    own = _with_columns(Format(MAPPED), columns)
    return [own] if own.time else [*changed, own]


def _with_columns(known: Format, columns: Mapping[str, str]) -> Format:
    return replace(
        known,
        time=columns.get("time", known.time),
        input=columns.get("input", known.input),
        output=columns.get("output", known.output),
        hashes=columns.get("hashes", known.hashes),
        marks=(*known.marks, columns["hashes"]) if "hashes" in columns else known.marks,
        time_unit=None if "time" in columns else known.time_unit,
    )


class UnknownFormatError(InputError):
    pass


def unknown_format(where: str, fields: Iterable[str], options: ReadOptions) -> InputError:
    """Names the fields that are there, and what the nearest format lacks."""
    names = [name for name in fields if name.strip()]
    present = set(map(fold, names))
    tables = [candidate.required for candidate in _candidates(dict(options.columns)) if candidate.input]
    missing = min(([name for name in required if fold(name) not in present] for required in tables), key=len)
    lacking = f" It has no {' or '.join(missing)}." if options.columns or len(missing) == 1 else ""
    found = ", ".join(repr(name[:30]) for name in names[:12])
    return UnknownFormatError(
        f"{where}: the columns {found} match no trace format.{lacking} "
        "Map them with --column time=NAME --column input=NAME --column output=NAME"
    )
