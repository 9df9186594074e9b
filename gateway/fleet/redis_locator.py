"""From a URL to the Redis servers to use now: a lone one, the master that Sentinels name, or a Cluster.

    redis[s]://USER:PASSWORD@HOST:PORT,.../DB                 or unix://PATH
    redis[s]+sentinel://USER:PASSWORD@HOST:PORT,.../NAME/DB   ?sentinel_username=...&sentinel_password=...

A server says itself which kind it is. Any node of a Cluster passes messages on to all the others.
"""

import re
from contextlib import suppress
from typing import Any, NamedTuple, cast
from urllib.parse import parse_qsl, quote, unquote, urlencode

from redis import RedisError, ResponseError
from redis.asyncio import ConnectionPool, Redis, RedisCluster
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisClusterException

TIMEOUT = 1.0
ERRORS = (RedisError, RedisClusterException, OSError)
URL = re.compile(r"(rediss?|unix)(\+sentinel)?://([^/?]*@)?([^/?]*)([^?]*)\??(.*)", re.IGNORECASE)


class RedisClients(NamedTuple):
    messages: Redis
    keys: Redis | RedisCluster
    sentinel: bool = False


class RedisLocator:
    def __init__(self, url: str) -> None:
        """Opens nothing. Raises ValueError or TypeError for a URL of no use."""
        if not (parts := URL.fullmatch(url)):
            raise ValueError
        self._scheme, sentinel, self._login, hosts, self._path, query = parts.groups("")
        options = dict(parse_qsl(query))
        user, password = (quote(options.pop(f"sentinel_{name}", ""), safe="") for name in ("username", "password"))
        self._query, self._name = urlencode(options), ""
        if sentinel:
            name, _, self._path = self._path.strip("/").partition("/")
            if not (hosts and re.fullmatch(r"[0-9]*", self._path)):
                raise ValueError
            self._name, self._path = unquote(name), f"/{self._path}"
            query = urlencode({name: value for name, value in options.items() if name != "db"})
            hosts = ",".join(host if re.search(r":\d+$", host) else f"{host}:26379" for host in hosts.split(","))
            self._seeds = [f"{self._scheme}://{user}:{password}@{host}?{query}" for host in hosts.split(",")]
        else:
            self._seeds = [self._url(host) for host in hosts.split(",")]
        for seed in self._seeds:
            ConnectionPool.from_url(seed).make_connection()  # type: ignore[no-untyped-call]
        self.db: int = ConnectionPool.from_url(self._url("host")).connection_kwargs.get("db") or 0
        self._learned: list[str] = []  # a Cluster's nodes, which may outlive those that the URL names
        self._nodes: dict[str, Redis] = {}
        self._cluster: RedisCluster | None = None

    async def locate(self) -> RedisClients:
        await self.close()
        errors = []
        for url in dict.fromkeys(self._seeds + self._learned):
            try:
                return await self._through(url)
            except ERRORS as error:
                errors.append(error)
                self._ask_last(url)
        raise errors[0]

    async def has_moved(self, clients: RedisClients) -> bool:
        """A deposed master goes on answering for a while. One that no Sentinel can be asked about is kept."""
        for url in list(self._seeds):
            try:
                return await self._master(self._node(url)) is not clients.messages
            except ERRORS:
                self._ask_last(url)
        return False

    async def close(self) -> None:
        clients: list[Redis | RedisCluster | None] = [*self._nodes.values(), self._cluster]
        self._nodes, self._cluster = {}, None
        for client in filter(None, clients):
            with suppress(*ERRORS):
                await client.aclose()

    async def _through(self, url: str) -> RedisClients:
        node = self._node(url)
        mode = (await _hello(node)).get(b"mode")
        if mode == b"sentinel":
            master = await self._master(node)
            if (await _hello(master)).get(b"role") == b"replica":
                raise RedisError("the master that Sentinel names has become a replica")
            return RedisClients(master, master, sentinel=True)
        if mode == b"cluster":
            try:
                self._cluster = RedisCluster.from_url(url, require_full_coverage=False, **_options())
            except TypeError as error:
                raise RedisError(f"the URL has an option that a Cluster does not take: {error}") from None
            await self._cluster.initialize()
            self._learned = [self._url(_address(each.host, each.port)) for each in self._cluster.get_nodes()]
            return RedisClients(node, self._cluster)
        return RedisClients(node, node)

    async def _master(self, sentinel: Redis) -> Redis:
        masters = cast(dict[str, dict[str, Any]], await sentinel.sentinel_masters())
        master = masters.get(self._name) if self._name or len(masters) != 1 else next(iter(masters.values()))
        if not master:
            raise RedisError(f"write redis+sentinel://HOST:PORT/NAME, with a NAME from {sorted(masters)}")
        return self._node(self._url(_address(master["ip"], master["port"])))

    def _ask_last(self, url: str) -> None:
        self._seeds.sort(key=lambda seed: seed == url)

    def _url(self, host: str) -> str:
        return f"{self._scheme}://{self._login}{host}{self._path}?{self._query}"

    def _node(self, url: str) -> Redis:
        if url not in self._nodes:
            self._nodes[url] = Redis.from_url(url, **_options())
        return self._nodes[url]


def _options() -> dict[str, Any]:
    return {"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT, "retry": Retry(NoBackoff(), 0)}


def _address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def _hello(node: Redis) -> dict[bytes, object]:
    """No ACL can forbid HELLO, as many do INFO. A proxy that does not know it counts as a lone server."""
    try:
        reply = await node.execute_command("HELLO")  # type: ignore[no-untyped-call]
    except ResponseError:
        await node.ping()  # the error may have been the connection's
        return {}
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
