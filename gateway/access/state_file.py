"""Budgets' counts in a JSON file: {"v": 1, "spent": [[[period, tenant, gateway], tokens], ...]}."""

import os
import secrets
from pathlib import Path

import msgspec

from gateway.access.budgets import Account, Counts
from gateway.core.errors import InputError

STATE_VERSION = 1
_WRITER = secrets.token_hex(4)  # containers that share a folder may also share a process id


class _StateHeader(msgspec.Struct):
    v: int


class _State(_StateHeader):
    spent: list[tuple[Account, int]]


def read_state(path: Path) -> Counts:
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_StateHeader).v) > STATE_VERSION:
            raise InputError(f"state_file: {path} has version {version}, and this weir reads {STATE_VERSION}; upgrade")
        return dict(msgspec.json.decode(content, type=_State).spent)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"state_file: cannot read {path} ({error.strerror})") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        fix = "restore it, or remove it to start the budgets anew"
        raise InputError(f"state_file: {path} is damaged or not weir's ({error}); {fix}") from None


def write_state(path: Path, counts: Counts) -> None:
    """All or nothing."""
    target = path.resolve()  # a symbolic link stays one
    draft = target.with_name(f".{target.name}.{_WRITER}")
    try:
        with draft.open("wb") as file:
            file.write(msgspec.json.encode(_State(STATE_VERSION, list(counts.items()))))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        fix = "name a file in a folder that is writable, or set redis"
        raise InputError(f"state_file: cannot write {target} ({error.strerror}); {fix}") from None
