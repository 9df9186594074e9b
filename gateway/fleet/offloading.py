"""The host's cache tier of a vLLM replica with native offloading: its room and its price, from /metrics."""

from typing import NamedTuple

from gateway.fleet.scrape import Scrape

GIB = 1 << 30
LOAD_BYTES_PER_S = 39e9  # measured on an H200
ASSUMED_TOKEN_BYTES = 327_680  # a 70B model's in BF16. Most take less, so this understates the room
ENOUGH_STORED = 20_000  # tokens
ENOUGH_LOADED = 1_000_000  # a hit is counted before its bytes are, so a load under way must be a small part


class HostTier(NamedTuple):
    tokens: int = 0  # it holds copies of the GPU's blocks too, so the two do not add up
    reload_s: float = 0.0  # for each token
    guessed: bool = False


def host_tier(page: Scrape) -> HostTier:
    if not page.offload_gib:
        return HostTier()
    room = page.offload_gib * GIB
    token_bytes = room / page.kv_host_tokens if page.kv_host_tokens else _token_bytes(page)
    rate = page.load_bytes / page.load_s if page.load_bytes and page.load_s else LOAD_BYTES_PER_S
    size = token_bytes or ASSUMED_TOKEN_BYTES
    return HostTier(round(room / max(size, 1.0)), size / rate, guessed=not token_bytes)


def _token_bytes(page: Scrape) -> float | None:
    """Each prompt token that is computed is stored, so stores tell the size long before loads do."""
    loaded = page.host_hits or 0.0
    if page.load_bytes and loaded >= ENOUGH_LOADED:
        return page.load_bytes / loaded
    if page.store_bytes and page.computed_tokens >= ENOUGH_STORED:
        return page.store_bytes / page.computed_tokens
    return None
