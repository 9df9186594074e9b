"""An engine's tokens a step, which it does not publish, from how many steps its prefills take."""

from collections import deque

FIRST_GUESS = 8192  # vLLM's on an H100
LEAST = 512  # engines are hardly set lower, and a spell of unread requests can look as if they were
CHUNKED = 3.0  # steps; fewer may be the engine's pipeline alone
ENOUGH = 8  # steps, after which prefills that follow each other make an observation
SAMPLE, ODD = 32, 2  # prefills, and how many of them may have found more or less cached than was thought


class Budget:
    """A prefill shows that a step holds at least its tokens over its steps, and one in chunks that it holds no more."""

    def __init__(self) -> None:
        self.tokens = FIRST_GUESS
        self._tokens, self._steps = 0, 0.0  # of the present run of prefills
        self._recent: deque[tuple[float, bool]] = deque(maxlen=SAMPLE)

    def observe(self, tokens: int, steps: float, follows: bool) -> None:
        """It `follows` the one before if it was waiting when that ended, so that the steps between were full."""
        if steps > 0 and (not follows or self._steps >= ENOUGH):
            self.interrupt()
        self._tokens, self._steps = self._tokens + tokens, self._steps + steps

    def interrupt(self) -> None:
        """The run has ended, with its last step half full on average."""
        tokens, steps = self._tokens, self._steps
        self._tokens, self._steps = 0, 0.0
        if steps and tokens > LEAST and (steps >= CHUNKED or tokens > self.tokens * (steps + 0.5)):
            self._recent.append((tokens / (steps + 0.5), steps >= CHUNKED))
            if len(self._recent) > ODD:
                shown = int(sorted(self._recent)[-ODD][0])
                self.tokens = max(shown, LEAST if sum([chunked for _, chunked in self._recent]) > ODD else FIRST_GUESS)
