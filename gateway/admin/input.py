"""Reading what a caller sends to the admin API, and answering what is wrong with it."""

from collections.abc import AsyncIterator
from typing import TypeVar

from fastapi import HTTPException, Request
from pydantic import ValidationError

from gateway.config.document import dotted
from gateway.config.reader import problems
from gateway.config.values import ConfigSection
from gateway.core.errors import InputError
from gateway.experiment.history import Conflict
from gateway.fleet.roster import NoSuchReplica

Body = TypeVar("Body", bound=ConfigSection)


async def refuse_bad_input() -> AsyncIterator[None]:
    try:
        yield
    except InputError as error:
        raise HTTPException({Conflict: 409, NoSuchReplica: 404}.get(type(error), 400), str(error)) from None


async def read_body(request: Request, shape: type[Body], name: str = "body") -> Body:
    """After the key is checked, and whatever the content type, so that a plain `curl -d` works."""
    try:
        return shape.model_validate_json(await request.body() or b"{}")
    except ValidationError as invalid:
        causes = (f"{dotted(place) or name}: {message}" for place, message in problems(invalid))
        raise HTTPException(400, "; ".join(causes)) from None
