"""Lets tokens gather between polls. Waking up for each one costs as much as reading it."""

import asyncio
import time

MANY_STREAMS = 32  # with fewer there is little to gather, and every token is timed as it comes
PAUSE_S = 0.0005  # the most that this adds to a token's time


class Pacer:
    __slots__ = ("armed", "streams")

    def __init__(self) -> None:
        self.armed = True
        self.streams = 0

    def pause_after_this_poll(self) -> None:
        if self.streams >= MANY_STREAMS:
            self.armed = False
            asyncio.get_running_loop().call_soon(self._pause)

    def _pause(self) -> None:
        time.sleep(PAUSE_S)
        self.armed = True
