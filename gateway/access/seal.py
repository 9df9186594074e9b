"""Bytes that only the holder of a key can read or make, as text for a URL.

It is the SIV construction: the tag of the contents also seeds their keystream, so equal contents give equal text.
"""

from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from hashlib import blake2b, shake_256
from hmac import compare_digest

TAG_BYTES = 12


def seal_key(secret: bytes, tenant: str | None) -> bytes:
    return blake2b(f"{tenant or ''}\0".encode() + secret, digest_size=32, person=b"weir seal").digest()


def seal(key: bytes, contents: bytes) -> str:
    tag = _tag(key, contents)
    return urlsafe_b64encode(tag + _masked(key, tag, contents)).rstrip(b"=").decode()


def unseal(keys: Iterable[bytes], text: str) -> bytes | None:
    try:
        data = urlsafe_b64decode(text + "==")
    except ValueError:
        return None
    tag = data[:TAG_BYTES]
    for key in keys:
        if compare_digest(tag, _tag(key, contents := _masked(key, tag, data[TAG_BYTES:]))):
            return contents
    return None


def _tag(key: bytes, contents: bytes) -> bytes:
    return blake2b(contents, key=key, digest_size=TAG_BYTES).digest()


def _masked(key: bytes, tag: bytes, data: bytes) -> bytes:
    return (int.from_bytes(data) ^ int.from_bytes(shake_256(key + tag).digest(len(data)))).to_bytes(len(data))
