"""The kinds of value that configuration keys take. No message here repeats a secret."""

import re
from math import inf
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from gateway.core.durations import UNLIMITED, parse_duration, parse_wait
from gateway.core.errors import InputError, suggestion
from gateway.core.slo import Slo
from gateway.policies.loading import known_policy, load_policy
from gateway.proxy.cors import parse_origin

MAX_RANKS = 1024
FROM_OPERATOR = object()  # the context of a validation that may import the modules that policies name


class UnknownKey(InputError):
    def __init__(self, key: str, known: list[str]) -> None:
        super().__init__(f"unknown key; {suggestion(key, known)}")
        self.key = key


class ConfigSection(BaseModel):
    """A mapping with fixed keys. A key without a value takes its default."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return {} if given is None else given
        known = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in known:
                raise UnknownKey(key, known)
        return {key: value for key, value in given.items() if value is not None}


def _duration(value: object) -> float:
    return float(value) if isinstance(value, int | float) else parse_duration(str(value))


def _wait(value: object) -> float:
    return parse_wait(UNLIMITED if value == inf else str(value))


def _slo(value: object) -> Slo:
    if isinstance(value, Slo):
        return value
    if isinstance(value, dict):
        value = ",".join(f"{name}={limit}" for name, limit in value.items() if limit is not None)
    if not isinstance(value, str):
        raise InputError("write it as ttft=1s,tpot=50ms or as a mapping of ttft, tpot and e2e")
    return Slo() if value.strip().lower() == "none" else Slo.parse(value)


def _policy(name: str, info: ValidationInfo) -> str:
    return load_policy(name) if info.context is FROM_OPERATOR else known_policy(name)


def _key(text: str) -> str:
    key = text.strip()  # a secret read from a file often ends in a newline
    if not key:
        raise InputError("the key is empty; give one, or leave the setting out")
    if not re.fullmatch(r"[ -~]+", key):
        raise InputError("a key travels in a header, so use printable ASCII characters only")
    return key


def _name(text: str) -> str:
    if not text.strip() or not text.isprintable() or len(text) > 256:
        raise InputError("use a name of 1 to 256 printable characters")
    return text


def _ranks(value: object) -> int | Literal["auto"]:
    if value == "auto":
        return "auto"
    if not re.fullmatch(r"[0-9]{1,4}", str(value)) or not 1 <= int(str(value)) <= MAX_RANKS:
        raise InputError(f"write auto, or the server's --data-parallel-size from 1 to {MAX_RANKS}")
    return int(str(value))


def _redis_url(url: str) -> str:
    from gateway.fleet.redis_locator import RedisLocator  # a gateway without Redis does not pay for the import

    try:
        RedisLocator(url)
    except (ValueError, TypeError):
        forms = "redis://HOST:PORT/DB, redis+sentinel://HOST:PORT,HOST:PORT/NAME/DB or unix://PATH"
        raise InputError(f"write it as {forms}, with rediss for TLS") from None
    return url


OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
BlankIsUnset = BeforeValidator(lambda value: None if value == "" else value)

Duration = Annotated[float, Field(ge=0), BeforeValidator(_duration)]
Wait = Annotated[float, PlainValidator(_wait)]
Timeout = Annotated[float, Field(gt=0), BeforeValidator(_duration)]
Size = Annotated[ByteSize, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, AfterValidator(_name)]
Key = Annotated[str, AfterValidator(_key)]
OptionalKey = Annotated[Key | None, BlankIsUnset, Field(repr=False)]
Keys = Annotated[tuple[Key, ...], OneOrMore, Field(repr=False)]
SloLimits = Annotated[Slo, PlainValidator(_slo)]
PolicyName = Annotated[str, AfterValidator(_policy)]
Ranks = Annotated[int | Literal["auto"], PlainValidator(_ranks)]
Origins = Annotated[tuple[Annotated[str, AfterValidator(parse_origin)], ...], OneOrMore]
RedisUrl = Annotated[str, AfterValidator(_redis_url)]
