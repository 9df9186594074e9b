"""What a client says of who it is: its session, its subagent and its user."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from gateway.core.prefix import PrefixHasher
from gateway.core.sessions import SessionName
from gateway.proxy.body import Body
from gateway.proxy.limits import Rejected

LONGEST_LABEL = 256  # characters of a user or a user agent in a record
LONGEST_NAME = 1024
# Claude Code's come before Codex's.
SESSION = (b"x-session-id", b"x-claude-code-session-id", b"session-id", b"thread-id")
AGENT = (b"x-claude-code-agent-id", b"thread-id")
PARENT = (b"x-claude-code-parent-agent-id", b"x-codex-parent-thread-id")
SESSION_FIELDS = ("metadata", "prompt_cache_key")
USER_FIELDS = ("user", "safety_identifier", "metadata")
# Claude Code's `metadata.user_id` is JSON, and in older versions user_X_account_Y_session_Z.
_PACKED_SESSION = re.compile(r'(?:"session_id": ?"|_account_[\w-]*_session_)([\w-]+)')
_PACKED_USER = re.compile(r'(?:"device_id": ?"|^user_)([^\W_]+)')


def session_name(header: Mapping[bytes, bytes], body: Body, hasher: PrefixHasher) -> SessionName | None:
    if header.keys().isdisjoint(SESSION) and body.fields.keys().isdisjoint(SESSION_FIELDS):
        return None

    def keyed(session: bytes, agent: bytes = b"") -> int:
        main = agent in (b"", header.get(b"session-id", session))  # Codex's main thread has its session's id
        return hasher.chain(b"" if main else agent, session, len(session))[0]

    session = _first(header, SESSION)
    if not session and (packed := _PACKED_SESSION.search(_user_id(body))):
        session = packed[1].encode()
    if session:
        own, parent = keyed(session, _first(header, AGENT)), keyed(session, _first(header, PARENT))
        return SessionName(own, None if own == parent else parent)
    key = _text(_field(body, "prompt_cache_key"))
    return SessionName(keyed(key.encode()), cache_key=True) if key else None


def user(body: Body) -> str | None:
    """Never a session's name, which records hold only as a keyed hash."""
    if body.fields.keys().isdisjoint(USER_FIELDS):
        return None
    name = _text(_field(body, "user")) or _text(_field(body, "safety_identifier")) or _user_id(body)
    if _PACKED_SESSION.search(name):
        name = "".join(_PACKED_USER.findall(name)[:1])
    return name[:LONGEST_LABEL] or None


def user_agent(header: Mapping[bytes, bytes]) -> str | None:
    return header.get(b"user-agent", b"")[:LONGEST_LABEL].decode(errors="replace") or None


def _first(header: Mapping[bytes, bytes], names: tuple[bytes, ...]) -> bytes:
    return next(filter(None, map(header.get, names)), b"")


def _user_id(body: Body) -> str:
    metadata = _field(body, "metadata")
    return _text(metadata.get("user_id")) if isinstance(metadata, dict) else ""


def _field(body: Body, name: str) -> Any:
    if name in body.fields:
        with suppress(Rejected):  # the engine will judge it
            return body.get(name)
    return None


def _text(value: Any) -> str:
    return value[:LONGEST_NAME] if isinstance(value, str) else ""
