"""Where a replica is, and how to speak to it."""

import re
import ssl
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

from gateway.core.errors import InputError
from gateway.core.names import DEFAULT_POOL

DNS_PREFIX = "dns+"
DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-f]*:[0-9a-f:.]+", re.ASCII)
_PATH = re.compile(r"[\w\-.~%/:@+=,]*", re.ASCII)
_EXAMPLE = "write it as http://HOST:PORT"


@dataclass(frozen=True, slots=True)
class Backend:
    host: str  # where to connect
    port: int
    server_name: str  # what the operator wrote, which differs from `host` after a DNS look-up
    base_path: str = ""
    tls: ssl.SSLContext | None = None
    api_key: str | None = field(default=None, repr=False)
    rank: int | None = None
    versioned: bool = True  # its routes have /v1 after `base_path`
    from_dns: bool = False  # stands for every address of `host`

    def __hash__(self) -> int:
        return hash(self.host) + self.port  # each request takes three, and all the fields cost far more

    @property
    def url(self) -> str:
        """The server's root, which has /health and /v1 below it."""
        return f"{self.scheme}://{self._with_port(self.host)}{self.base_path}"

    @property
    def name(self) -> str:
        prefix = DNS_PREFIX if self.from_dns else ""
        return prefix + self.url + ("" if self.rank is None else f"#{self.rank}")

    @property
    def scheme(self) -> str:
        return "https" if self.tls else "http"

    @property
    def authority(self) -> str:
        return self._with_port(self.server_name)

    @property
    def headers(self) -> dict[str, str]:
        headers = {"host": self.authority}
        if self.api_key:
            headers["authorization"] = f"Bearer {self.api_key}"
        if self.rank is not None:
            headers["x-data-parallel-rank"] = str(self.rank)
        return headers

    @property
    def tls_options(self) -> dict[str, Any]:
        """For opening a connection. The loop's own limit on a handshake would count a stall of the gateway's."""
        return {"ssl": self.tls, "server_hostname": self.server_name, "ssl_handshake_timeout": 1e6} if self.tls else {}

    def route(self, path: str) -> str:
        """As it goes after `base_path`."""
        return path if self.versioned else path.removeprefix("/v1")

    def at(self, address: str) -> "Backend":
        return replace(self, host=address, from_dns=False)

    def _with_port(self, host: str) -> str:
        host = f"[{host}]" if ":" in host else host
        return host if self.port == DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Source:
    """One entry of the operator's list. It stands for several replicas if it has ranks or is a DNS name."""

    backend: Backend
    ranks: int | Literal["auto"] = 1
    draining: bool = False
    pool: str = DEFAULT_POOL


def parse_backend(text: str, api_key: str | None = None, ca_file: str | None = None) -> Backend:
    """Read a replica's URL, with or without the scheme, /v1 or a trailing slash."""
    url = text.strip()
    if "@" in url or "?" in url:  # either may hold a secret, so the URL is not repeated
        raise InputError("a backend URL takes no password and no query; give the key with --backend-api-key")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise InputError(f"{text!r} has a bad host or port; {_EXAMPLE}") from None
    scheme = parts.scheme.removeprefix(DNS_PREFIX)
    plain = _HOST.fullmatch(host) and _PATH.fullmatch(parts.path) and not parts.fragment
    if scheme not in DEFAULT_PORTS or port == 0 or not plain or "//" in parts.path.rstrip("/"):
        raise InputError(f"{text!r} is not an http or https URL; {_EXAMPLE}")
    return Backend(
        host=host,
        port=port or DEFAULT_PORTS[scheme],
        server_name=host,
        base_path=parts.path.rstrip("/").removesuffix("/v1"),
        tls=tls_context(ca_file) if scheme == "https" else None,
        api_key=api_key,
        from_dns=parts.scheme.startswith(DNS_PREFIX),
    )


def parse_provider(text: str, api_key: str | None, ca_file: str | None) -> Backend:
    """A path is what OpenAI's clients take as `base_url`, so it need not end in /v1."""
    backend = parse_backend(text, api_key, ca_file)
    return replace(backend, versioned=not backend.base_path or text.strip().rstrip("/").endswith("/v1"))


@cache
def tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Cached, because loading certificates is slow and backends compare by their context."""
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise InputError(f"cannot load certificates from {ca_file} ({error.strerror}); name a PEM file") from None
