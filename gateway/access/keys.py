"""Keys are known by their SHA-256, so the time that a comparison takes says nothing about them."""

import re
from hashlib import blake2b, sha256

from gateway.core.errors import InputError

HASHED = "sha256:"


def digest(key: bytes) -> bytes:
    return sha256(key).digest()


def configured_digest(entry: str) -> bytes:
    """Of a key as the configuration gives it: itself, or its hash."""
    if not entry.lower().startswith(HASHED):
        return digest(entry.encode())
    if not re.fullmatch("[0-9a-fA-F]{64}", digits := entry[len(HASHED) :]):
        raise InputError(f"a hashed key is {HASHED} and 64 hex digits, as `weir keys new` prints it")
    return bytes.fromhex(digits)


def key_id(entry: str, secret: str | None) -> str:
    """A key's name in records. It shares nothing with the key or its stored hash, and is the same for both."""
    return blake2b(configured_digest(entry) + (secret or "").encode(), digest_size=5, person=b"weir key id").hexdigest()
