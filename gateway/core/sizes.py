"""A prompt's tokens from its bytes, by a ratio learned per model from what replicas report."""

FIRST_GUESS = 4.0  # bytes a token
MEMORY = 0.98


class Sizes:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[float, float]] = {}  # model: decayed sums of bytes and tokens

    def estimate(self, model: str, text_bytes: int) -> int:
        size, tokens = self._seen.get(model) or (FIRST_GUESS, 1.0)
        return round(text_bytes * tokens / size)

    def learn(self, model: str, text_bytes: int, input_tokens: int) -> None:
        # The guess weighs as one short prompt, so a chat template around "hi" does not set the ratio.
        size, tokens = self._seen.get(model) or (200 * FIRST_GUESS, 200.0)
        if text_bytes >= 200:
            self._seen[model] = (MEMORY * size + text_bytes, MEMORY * tokens + input_tokens)
