"""The kinds of value that the load tester's options take."""

import math
from typing import Any

import msgspec

from gateway.core.errors import InputError
from gateway.options import Parsed
from loadtest.live.endpoint import Endpoint


def parse_number(text: str, least: float = 1e-6, most: float = 1e6) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        lowest = f"{least:f}".rstrip("0").rstrip(".")
        raise InputError(f"{text!r} is not a number from {lowest} to {most:,.0f}")
    return value


def number(name: str, least: float = 1e-6, most: float = 1e6) -> Parsed:
    return Parsed(name, lambda text: parse_number(text, least, most))


def parse_share(text: str) -> float:
    """0.9, 90% and 90 are the same."""
    try:
        value = float(text.strip().removesuffix("%"))
    except ValueError:
        value = -1.0
    share = value / 100 if value > 1 or "%" in text else value
    if not 0 <= share <= 1:
        raise InputError(f"{text!r} is not a share; write it as 0.9 or 90%")
    return share


def parse_url(text: str) -> str:
    if "@" in text or "?" in text:  # either may hold a secret, so the URL is not repeated
        raise InputError("a URL takes no password and no query; give the key with --api-key")
    [backend] = Endpoint(urls=(text,)).backends()
    if backend.from_dns:
        raise InputError("a study needs a fixed set of replicas; give the URL of each")
    return backend.url


def _json_object(text: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f'write a JSON object, such as {{"temperature": 0}} ({error})') from None


SHARE, URL, JSON_OBJECT = Parsed("share", parse_share), Parsed("url", parse_url), Parsed("json", _json_object)
