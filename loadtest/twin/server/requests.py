"""Request bodies, and what is wrong with them."""

from array import array
from typing import Annotated, Any

import msgspec

from loadtest.twin.sequence import Blocks, chain_blocks
from loadtest.twin.server.template import TOKEN_BYTES, chat_prompt, render

NATURAL_TOKENS = 128  # where an answer ends if nothing says otherwise
HASHED_TOKENS = 64  # the least that prompts can share

Positive = Annotated[int, msgspec.Meta(ge=1)]
TokenId = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
Text = str | list[TokenId | str | list[TokenId] | dict[str, Any]]  # the objects are items of the Responses API


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400) -> None:
        kind = {404: "NotFoundError", 503: "Service Unavailable"}.get(status, "BadRequestError")
        self.status, self.message = status, message
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": status}}


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class SimBody(msgspec.Struct):
    model: str | None = None
    prompt: Text | None = None
    input: Text | None = None
    messages: list[dict[str, Any]] | None = None
    system: str | list[dict[str, Any]] | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[Any] | None = None
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    max_output_tokens: Positive | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    sim_output_tokens: Positive | None = None  # where the model would stop by itself
    n: Annotated[int, msgspec.Meta(ge=1, le=256)] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    encoding_format: str | None = None

    def required(self, field: str) -> Any:
        if not (given := getattr(self, field)):
            raise ApiError(f"`{field}` is required and cannot be empty.", field)
        return given

    def items(self) -> list[dict[str, Any]]:
        given = self.required("input")
        if isinstance(given, str):
            return [{"role": "user", "content": given}]
        if not all(isinstance(item, dict) for item in given):
            raise ApiError("`input` must be text or a list of items.", "input")
        return list(given)

    def prompts(self, field: str) -> list[bytes]:
        given = self.required(field)
        if field == "messages":
            if not all("role" in message for message in given):
                raise ApiError("Each message needs a `role`.", field)
            return [chat_prompt(self.tools, self.system, render(given))]
        try:
            batch = [given] if isinstance(given, str) or isinstance(given[0], int) else given
            prompts = [one.encode() if isinstance(one, str) else array("I", one).tobytes() for one in batch]
        except TypeError:
            raise ApiError(f"`{field}` mixes text and token ids.", field) from None
        if not all(prompts):
            raise ApiError("A prompt cannot be empty.", field)
        return prompts

    def answer(self, prompt_tokens: int, context: int, default_cap: int | None) -> tuple[int, str]:
        """How many tokens are generated, and the finish reason."""
        cap = self.max_completion_tokens or self.max_tokens or default_cap or max(context - prompt_tokens, 1)
        check_length(prompt_tokens, cap, context)
        natural = self.sim_output_tokens or (None if self.ignore_eos else max(NATURAL_TOKENS, self.min_tokens or 0))
        return (natural, "stop") if natural and natural < cap else (cap, "length")

    def blocks(self, prompt: bytes, block_tokens: int) -> Blocks:
        size = max(block_tokens, HASHED_TOKENS)
        step = size * TOKEN_BYTES
        contents = ((self.cache_salt, prompt[at : at + step]) for at in range(0, len(prompt) - step + 1, step))
        return chain_blocks(contents, size, len(prompt) // TOKEN_BYTES)


def check_length(prompt_tokens: int, output_tokens: int, context: int) -> None:
    if prompt_tokens + output_tokens > context:
        raise ApiError(
            f"This model's maximum context length is {context} tokens. However, you requested {output_tokens} "
            f"output tokens and your prompt contains {prompt_tokens} input tokens.",
            "input_tokens",
        )
