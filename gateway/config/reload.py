"""The configuration in force, and replacing it while serving. A bad one changes nothing."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from gateway.background import pause
from gateway.config.reader import ConfigSource
from gateway.config.schema import Config
from gateway.core.errors import InputError

log = logging.getLogger(__name__)

POLL_INTERVAL = 0.5
FIXED_AT_START = ("host", "port", "tls_cert", "tls_key", "redis", "redis_prefix", "prefix_hash_key", "state_file")


class LiveConfig:
    def __init__(self, source: ConfigSource, apply: Callable[[Config], None]) -> None:
        self.source = source
        self._content = self._last_seen = source.read()
        self.config = source.parse_for_serving(self._content)
        self._apply = apply  # raises InputError before it changes anything
        self.reloads = 0
        self.error: str | None = None  # of the last attempt
        self.needs_restart: list[str] = []
        self.asked = asyncio.Event()  # by SIGHUP
        self._one_at_a_time = asyncio.Lock()

    async def reload(self) -> None:
        async with self._one_at_a_time:
            try:
                self._adopt(await asyncio.to_thread(self._load))
            except InputError as error:
                self.error = str(error)
                log.error("keeping the old configuration: %s", error)
                raise

    async def watch(self) -> None:
        rereadable = self.source.path and self.source.path.is_file()  # not a pipe
        while True:
            await pause(POLL_INTERVAL if rereadable else None, unless=self.asked)
            with suppress(InputError):  # logged by `reload`; a file that is missing for a moment is no error
                if self.asked.is_set() or await self._file_changed():
                    self.asked.clear()
                    await self.reload()

    def describe(self) -> dict[str, object]:
        return {"path": self.source.path} | {key: getattr(self, key) for key in ("reloads", "error", "needs_restart")}

    async def _file_changed(self) -> bool:
        """By content, since Kubernetes swaps a symbolic link; and only once it is no longer being written."""
        earlier, self._last_seen = self._last_seen, await asyncio.to_thread(self.source.read)
        return earlier == self._last_seen != self._content

    def _load(self) -> Config:
        self._content = self.source.read()
        return self.source.parse_for_serving(self._content)

    def _adopt(self, new: Config) -> None:
        old = self.config
        if (old.api_keys or old.tenants) and not (new.api_keys or new.tenants):
            raise InputError("api_keys, tenants: with no key left anyone could send requests; restart to allow that")
        fixed = {key: getattr(old, key) for key in FIXED_AT_START if getattr(old, key) != getattr(new, key)}
        config = new.model_copy(update=fixed)
        self._apply(config)
        self.config, self.error, self.needs_restart = config, None, list(fixed)
        self.reloads += 1
        log.info("reloaded the configuration")
        if fixed:
            log.warning("these changes take effect at the next start: %s", ", ".join(fixed))
