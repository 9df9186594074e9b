"""One gateway: its parts wired together, and its life from start-up to the end of the drain."""

import asyncio
import gc
import logging
import signal
import sys
from dataclasses import asdict
from time import monotonic
from typing import TYPE_CHECKING

import msgspec

from gateway import __version__
from gateway.access.access import Access
from gateway.access.keeper import BudgetKeeper
from gateway.admin import dashboard, experiments, operations
from gateway.admin.app import admin_app
from gateway.admin.dashboard.snapshot import Snapshots
from gateway.admin.guard import SET_A_KEY, Guard, is_loopback
from gateway.background import Background
from gateway.config.dead_ends import warn_of_dead_ends
from gateway.config.reader import ConfigSource
from gateway.config.reload import LiveConfig
from gateway.config.schema import Config
from gateway.core.prefix import PrefixHasher
from gateway.experiment.runner import Experiments
from gateway.experiment.store import Store
from gateway.fleet.backend import Backend
from gateway.fleet.fleet import Fleet
from gateway.fleet.roster import Roster
from gateway.fleet.salts import warn_of_ignored_salts
from gateway.live_settings import LiveSettings
from gateway.logs import start_logging
from gateway.loop_clock import LoopClock
from gateway.open_files import raise_file_limit
from gateway.policies.loading import new_dispatcher
from gateway.proxy.detached import stop_following
from gateway.proxy.proxy import Proxy
from gateway.proxy.server import HttpServer
from gateway.proxy.upstream import ConnectionPool
from gateway.sharing import Sharing
from gateway.telemetry import exposition
from gateway.telemetry.recorder import Telemetry

if TYPE_CHECKING:
    from gateway.fleet.link import RedisLink

log = logging.getLogger(__name__)

FIRST_LOOK = 1.5  # the longest that start-up waits to learn the replicas
REUSED_BYTES = 8 << 20


class Gateway:
    def __init__(self, source: ConfigSource) -> None:
        self.live = LiveConfig(source, self._apply)
        config = self.live.config
        self.dispatcher = new_dispatcher(config.settings())
        self.settings = LiveSettings(self.dispatcher)
        self.background = Background()
        self.clock = self.background.clock
        self.clock.on_stall.append(self.dispatcher.stalled)
        self.fleet = Fleet(self.dispatcher, self.background, config.stall_timeout)
        self.roster = Roster(self.fleet)
        self.access = Access()
        self.guard = Guard(host=config.host)
        self.link = _redis_link(config, self.clock)
        self.keeper = BudgetKeeper(self.access.budgets, config.state_file, self.link, self.background)
        store = Store(self.link) if self.link else None
        self.experiments = Experiments(self.dispatcher, self.settings, self.background, store)
        self.telemetry = Telemetry(self.dispatcher, self.experiments, self.background)
        hasher = PrefixHasher(config.prefix_hash_key.encode()) if config.prefix_hash_key else PrefixHasher()
        pool = ConnectionPool(self.clock, batched=True)
        self.proxy = Proxy(
            self.dispatcher, self.fleet, self.access, self.telemetry, config.proxy_limits(), hasher, pool
        )
        self.fleet.on_departure.append(self.telemetry.metrics.forget)
        app = admin_app(
            self.proxy,
            self.fleet,
            exposition.router(self.telemetry, self.live),
            operations.router(self.status, self.live, self.fleet, self.roster, self.guard),
            experiments.router(self.experiments, self.guard),
            dashboard.router(Snapshots(self.telemetry, self.fleet, self.status), self.guard),
        )
        self.server = HttpServer(self.proxy, app, self.live, self._announce)
        self._apply(config)

    def _apply(self, config: Config) -> None:
        sources = config.sources()
        callers = config.callers()
        if any(tenant.has_budget for tenant in callers):
            self.keeper.open()
        self.telemetry.set_request_log(config.request_log)  # the last step that can fail
        logging.getLogger("gateway").setLevel(config.log_level.upper())
        self.settings.configure(config.settings())
        self.experiments.configure(config.plan())
        self.access.configure(callers, config.prefix_hash_key)
        self.guard.key = config.admin_key
        self.proxy.limits = config.proxy_limits()
        self.fleet.stalls.timeout = config.stall_timeout
        self.fleet.providers = config.providers()
        self.roster.configure(sources)

    def status(self) -> dict[str, object]:
        return {
            "version": __version__,
            "draining": self.proxy.draining,
            "policy": self.dispatcher.settings.policy,
            "slo": asdict(self.dispatcher.settings.slo),
            "in_force": self.settings.describe(),
            "queued": self.dispatcher.queued,
            "waiting_sessions": self.dispatcher.waiting_sessions,
            "loop_lag_s": self.clock.lag,
            "redis": "off" if self.link is None else "up" if self.link.up else "down",
            "peers": len(self.dispatcher.peers),
            "config": self.live.describe(),
            "background_errors": msgspec.to_builtins(list(self.background.failures.values())),
            "replicas": msgspec.to_builtins(self.fleet.status()),
        }

    async def run(self) -> None:
        """Serve until the server is told to exit, then drain."""
        self.clock.start()
        self.background.start("fleet", self.fleet.run)
        self.background.start("roster", self.roster.run)
        self.background.start("reload", self.live.watch)
        if self.link:
            self.background.start("redis", self.link.run)
            self.background.start(
                "sharing", Sharing(self.link, self.dispatcher, self.access, self.proxy.stored, self.clock).run
            )
        try:
            async with self.experiments.running(), self.telemetry.running(), self.keeper.running():
                await self._first_look()
                self.background.start("names", lambda: warn_of_dead_ends(lambda: self.live.config, self.fleet.served))
                self.background.start("salts", lambda: warn_of_ignored_salts(self._salted))
                await self.server.serve()
                stop_following(self.proxy)
        finally:
            await self.background.stop()

    def _salted(self) -> list[Backend]:
        """The replicas that may be sent a tenant's salt."""
        replicas = self.dispatcher.replicas.values() if self.access.salted else ()
        return [self.fleet.backend(replica.name) for replica in replicas if replica.usable]

    async def _first_look(self) -> None:
        """So that the first requests see every replica that is up, not only the quickest."""
        deadline = monotonic() + FIRST_LOOK
        while not (self.roster.resolved and self.fleet.looked_at) and monotonic() < deadline:
            await asyncio.sleep(0.01)

    def _announce(self, url: str) -> None:
        config = self.live.config
        gc.freeze()  # collections then skip all that was imported
        print(f"weir is listening on {url}", file=sys.stderr, flush=True)
        if config.admin_key is None and not is_loopback(config.host):
            print(f"its dashboard is closed; {SET_A_KEY}", file=sys.stderr, flush=True)
        else:
            local = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
            print(f"its dashboard is at {local}/dashboard", file=sys.stderr, flush=True)
        if not (is_loopback(config.host) or config.api_keys or config.tenants):
            log.warning("anyone who can reach this port can send requests; set --api-key to require a key")


async def serve(source: ConfigSource) -> None:
    """Run a gateway as this process's main job."""
    raise_file_limit()
    start_logging()
    bytes(REUSED_BYTES)  # once glibc has freed such a block it keeps smaller ones, and large bodies fault in no pages
    gateway = Gateway(source)
    for number in (signal.SIGTERM, signal.SIGINT):  # uvicorn does the same, but only for as long as it listens
        signal.signal(number, gateway.server.handle_exit)
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, gateway.live.asked.set)
    await gateway.run()


def _redis_link(config: Config, clock: LoopClock) -> "RedisLink | None":
    if config.redis is None:
        return None
    from gateway.fleet.link import RedisLink  # a gateway without Redis does not pay for the import

    return RedisLink(config.redis, config.redis_prefix, clock)
