"""A request as the engine sees it, and a step's worth of them."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

Blocks = list[tuple[int, int]]  # the shareable head of a prompt: a key and a size in tokens for each block


def chain_blocks(contents: Iterable[Hashable], block_tokens: int, prompt_tokens: int, key: int = 0) -> Blocks:
    """Key each block by all that comes before it too, from `key` on, so that equal keys mean an equal prefix."""
    blocks = []
    for start, content in zip(range(0, prompt_tokens, block_tokens), contents, strict=False):
        size = block_tokens if start + block_tokens <= prompt_tokens else prompt_tokens - start
        key = hash((key, content, size))
        blocks.append((key, size))
    return blocks


@dataclass(slots=True, eq=False)
class Sequence:
    prompt: int
    output: int
    blocks: Blocks
    stream: bool = True
    owner: Any = None  # the driver's handle
    warm: int = 0  # prompt tokens known to be cached, when a recorded request is replayed without its history
    sequel: Blocks | None = None  # of a later prompt that repeats this one and its answer; it may run on beyond them

    cached: int | None = None  # prompt tokens found in the cache when it was first admitted
    loaded: int = 0  # tokens that came from the host at its last admission
    aborted: bool = False
    made: int = 0  # output tokens, as of step `since`
    length: int = 0  # tokens it holds in the cache, as of step `since`
    computed: int = 0  # of those, how many are prefilled
    since: int = 0


@dataclass(slots=True, eq=False)
class Batch:
    """One step, or several plain ones. Who decodes is told by changes alone, so a step costs O(1)."""

    decodes: int
    context: int
    streams: int  # of those that decode, how many are streamed
    prefill: int
    pairs: float
    paused: list[Sequence]  # preempted: no token in this step
    started: list[Sequence]  # a token in this step and in each one after
    finished: list[Sequence]  # their last token is in this step
    steps: int = 1
    at: float = 0.0  # when the (last) tokens leave the API server
    step_s: float = 0.0  # of the last step, if there are several
