"""From a file and flags to a validated configuration, or to an error that names each key and its fix."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from gateway.config.document import Document, Place, dotted
from gateway.config.schema import Config
from gateway.config.values import FROM_OPERATOR, UnknownKey
from gateway.core.errors import InputError

MAX_FILE_BYTES = 1 << 20
MAX_SHOWN = 10

# Pydantic's wording where it speaks of Python, not YAML.
_FIXES = {
    "missing": "this is required; add it",
    "extra_forbidden": "unknown key; remove it",
    "model_type": "write a mapping of `key: value` lines here",
    "dict_type": "write a mapping of `name: settings` lines here",
    "tuple_type": "write a list, such as [a, b]",
    "list_type": "write a list, such as [a, b]",
    "too_short": "the list is too short; add an entry",
    "string_type": "write one piece of text",
    "int_parsing": "write a whole number, such as 64",
    "int_type": "write a whole number, such as 64",
    "float_parsing": "write a number, such as 600 or 0.5, without commas or a unit",
    "bool_parsing": "write true or false",
    "byte_size": "write a size, such as 64MiB",
    "byte_size_unit": "write a size, such as 64MiB",
}
_FLAGS = {"backends": "--backend", "api_keys": "--api-key", "arms": "--experiment"}


@dataclass(frozen=True)
class ConfigSource:
    """Flags win over the file, at every reload."""

    path: Path | None = None
    flags: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def read(self) -> bytes:
        if self.path is None:
            return b""
        try:
            with self.path.open("rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        except OSError as error:
            raise InputError(f"{self.path}: cannot read the configuration ({error.strerror})") from None

    def parse(self, content: bytes) -> Config:
        document = self._document(content) if self.path else None
        values = document.values if document else {}
        try:
            return Config.model_validate(_overlay(values, self.flags), context=FROM_OPERATOR)
        except ValidationError as invalid:
            lines = document.lines if document else {}
            raise InputError("\n".join(self._locate(*problem, lines) for problem in problems(invalid))) from None

    def parse_for_serving(self, content: bytes) -> Config:
        config = self.parse(content)
        if not config.all_pools():
            raise InputError(
                "no replicas: give --backend http://HOST:PORT, or list them under `backends` in a --config file "
                "(with an admin key, `backends: []` starts empty)"
            )
        return config

    def _document(self, content: bytes) -> Document:
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{self.path}: a configuration may be at most {MAX_FILE_BYTES >> 20} MiB")
        try:
            return Document(content.decode("utf-8-sig"), os.environ)
        except UnicodeDecodeError:
            raise InputError(f"{self.path}: the file is not UTF-8; save it as UTF-8") from None
        except InputError as error:
            raise InputError(f"{self.path}: {error}") from None

    def _locate(self, place: Place, message: str, lines: Mapping[Place, int]) -> str:
        if not place:
            return f"{self.path}: {message}" if self.path else message
        if key := self._flag_at(place, lines):
            return f"{_FLAGS.get(key, '--' + key.replace('_', '-'))}: {message}"
        nearest = next(place[:length] for length in range(len(place), -1, -1) if place[:length] in lines)
        return f"{self.path}: line {lines[nearest]}: {dotted(place)}: {message}"

    def _flag_at(self, place: Place, lines: Mapping[Place, int]) -> str | None:
        """The key that a flag set there. The experiment's keys may come from both flags and the file."""
        flag = self.flags.get(str(place[0]))
        if not isinstance(flag, dict):
            return None if flag is None else str(place[0])
        if place[1:] and place[1] in flag:
            return str(place[1])
        return None if place[:1] in lines else str(place[0])


def read_config(path: Path | str) -> Config:
    source = ConfigSource(Path(path))
    return source.parse(source.read())


def problems(invalid: ValidationError) -> list[tuple[Place, str]]:
    """Each key that is wrong, with its fix."""
    found = dict(map(_problem, invalid.errors()[:MAX_SHOWN]))
    parents = {place[:-1] for place in found if place}
    return [(place, message) for place, message in found.items() if place not in parents]


def _problem(error: ErrorDetails) -> tuple[Place, str]:
    place = tuple(step for step in error["loc"] if step != "[key]")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UnknownKey):
        place += (cause.key,)
    if isinstance(cause, ValueError):
        return place, str(cause)
    return place, _FIXES.get(error["type"]) or error["msg"].replace("Input should be", "must be")


def _overlay(values: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, flag in flags.items():
        both = isinstance(flag, dict) and isinstance(values.get(key), dict)
        merged[key] = values[key] | flag if both else flag
    return merged
