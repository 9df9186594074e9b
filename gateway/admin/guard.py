"""Who may use the admin routes. Both checks are FastAPI dependencies."""

from hmac import compare_digest
from ipaddress import ip_address

from fastapi import HTTPException, Request

from gateway.access.access import presented_key
from gateway.access.keys import configured_digest, digest

SET_A_KEY = "start the gateway with --admin-key, or set admin_key in its configuration"


class Guard:
    def __init__(self, key: str | None = None, host: str = "127.0.0.1") -> None:
        self.key = key
        self._local = is_loopback(host)

    async def view(self, request: Request) -> None:
        if self.key is not None:
            self._check_key(request, self.key)
        elif not self._local:
            raise HTTPException(403, f"without an admin key this is shown on a loopback bind only; {SET_A_KEY}")
        elif not is_loopback(request.url.hostname or ""):  # a web page can point its own name at 127.0.0.1
            raise HTTPException(403, f"without an admin key this is shown to localhost only; {SET_A_KEY}")

    async def change(self, request: Request) -> None:
        if self.key is None:
            raise HTTPException(403, f"nothing can be changed without an admin key; {SET_A_KEY}")
        self._check_key(request, self.key)

    @staticmethod
    def _check_key(request: Request, key: str) -> None:
        headers = dict(request.headers.raw)
        presented = presented_key(headers.get(b"authorization"), headers.get(b"x-api-key"))
        if not presented or not compare_digest(digest(presented), configured_digest(key)):
            message = "the admin key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
