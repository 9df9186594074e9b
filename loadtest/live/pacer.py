"""Lets tokens gather between polls, since waking up for each one costs much of what reading it does."""

import asyncio
import time

MANY_STREAMS = 32  # with fewer there is little to gather, and every token is timed as it comes
PAUSE_S = 0.0005


class TokenSink(asyncio.Transport):
    """Stands where the gateway has its client's socket: tokens are written to it, and it keeps none."""

    __slots__ = ("_due", "streams")

    def __init__(self) -> None:
        super().__init__()
        self.streams = 0
        self._due = False

    def is_closing(self) -> bool:
        return False

    def write(self, data: object) -> None:
        if not self._due and self.streams >= MANY_STREAMS:
            self._due = True
            asyncio.get_running_loop().call_soon(self._pause)

    def _pause(self) -> None:
        time.sleep(PAUSE_S)
        self._due = False
