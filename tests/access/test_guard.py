import pytest
from fastapi import HTTPException, Request

from gateway.admin.guard import Guard


async def answer(check, **headers):
    raw = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
    try:
        await check(Request({"type": "http", "path": "/", "headers": raw}))
    except HTTPException as refusal:
        return refusal.status_code
    return 200


@pytest.mark.parametrize(
    ("key", "bind", "headers", "view", "change"),
    [
        (None, "127.0.0.1", {"host": "localhost:8080"}, 200, 403),
        (None, "::1", {"host": "[::1]:8080", "authorization": "Bearer "}, 200, 403),
        (None, "127.0.0.1", {"host": "rebound.example:8080"}, 403, 403),
        (None, "0.0.0.0", {"host": "localhost"}, 403, 403),
        ("k", "127.0.0.1", {"host": "localhost"}, 401, 401),
        ("k", "0.0.0.0", {"authorization": "Bearer ké"}, 401, 401),
        ("k", "0.0.0.0", {"authorization": "Bearer k"}, 200, 200),
        ("k", "0.0.0.0", {"x_api_key": "k"}, 200, 200),
    ],
)
async def test_who_may_view_and_change(key, bind, headers, view, change):
    guard = Guard(key, bind)
    assert (await answer(guard.view, **headers), await answer(guard.change, **headers)) == (view, change)
