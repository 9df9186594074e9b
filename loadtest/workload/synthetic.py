"""Workloads of fixed lengths: the named ones and INxOUT, as single requests or as conversations."""

import re
from collections.abc import Iterator
from itertools import count, islice, repeat

from gateway.core.errors import InputError
from loadtest.workload.generated import AGENT
from loadtest.workload.model import Arrival

NAMED = {
    "chat": (512, 128),
    "chat-1k": (1024, 256),
    "long": (4096, 512),
    "chat-s": (2048, 512),
    "chat-l": (32768, 2048),
    "code-i": (16384, 2048),
    "code-a": (65536, 4096),
    "api-s": (2048, 256),
    "doc-l": (131072, 2048),
    "batch-d": (4096, 8192),
}
NAMES = (*NAMED, AGENT)


def lengths(name: str) -> tuple[int, int]:
    """Input and output tokens."""
    clean = name.strip().lower()
    if explicit := re.fullmatch(r"([1-9]\d{0,6}) ?[x\u00d7] ?([1-9]\d{0,6})", clean):
        return int(explicit[1]), int(explicit[2])
    if clean not in NAMED:
        raise InputError(f"unknown workload {name!r}; give INxOUT, such as 1024x256, or one of {', '.join(NAMES)}")
    return NAMED[clean]


def sessions(name: str, turns: int, shared_prefix: int) -> Iterator[list[Arrival]]:
    """Without end. Each turn's prompt is the one before, its answer, and IN new tokens."""
    input_tokens, output_tokens = lengths(name)
    if shared_prefix > input_tokens:
        raise InputError(f"--shared-prefix {shared_prefix} is longer than the prompt's {input_tokens} tokens")
    if turns == 1:
        head = (0,) if shared_prefix else ()
        yield from repeat([Arrival(0.0, input_tokens, output_tokens, head, shared_prefix or 512)])
    sizes = [input_tokens + turn * (input_tokens + output_tokens) for turn in range(turns)]
    block = _block_tokens(input_tokens)
    shared, fresh = tuple(range(shared_prefix // block)), count(shared_prefix // block)
    while True:
        blocks = shared + tuple(islice(fresh, sizes[-1] // block - len(shared)))
        yield [Arrival(0.0, size, output_tokens, blocks[: size // block], block) for size in sizes]


def _block_tokens(input_tokens: int) -> int:
    """A power of two near an eighth of a turn: little is lost to rounding, and a session holds few ids."""
    return min(512, max(16, 1 << (input_tokens // 8).bit_length() >> 1))
