"""/admin/experiments: start, watch, stop and promote."""

import time
from typing import TypeVar

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import ValidationError

from gateway.admin.guard import Guard
from gateway.config.document import dotted
from gateway.config.reader import problems
from gateway.config.values import ConfigSection
from gateway.experiment.history import Conflict, Experiment
from gateway.experiment.runner import Experiments
from gateway.experiment.spec import ExperimentSpec
from gateway.experiment.summary import summarize

Body = TypeVar("Body", bound=ConfigSection)

CUT_OFF = "Redis is unreachable; other gateways will hear of changes, and this one of theirs, when it is back"


class Promotion(ConfigSection):
    arm: str | None = None


def router(experiments: Experiments, guard: Guard) -> APIRouter:
    routes = APIRouter(prefix="/admin/experiments")
    view, change = [Depends(guard.view)], [Depends(guard.change)]
    history = experiments.history

    def answer(content: object, status: int = 200) -> Response:
        headers = {"x-weir-warning": CUT_OFF} if experiments.cut_off else None
        return Response(msgspec.json.encode(content), status, headers, "application/json")

    @routes.get("", dependencies=view)
    async def list_experiments() -> Response:
        await experiments.sync()
        return answer([summarize(experiment, history, time.time()) for experiment in history.newest_first()])

    @routes.post("", dependencies=change)
    async def start(request: Request) -> Response:
        try:
            experiment = await experiments.start(await _read(request, ExperimentSpec))
        except Conflict as conflict:
            raise HTTPException(409, str(conflict)) from None
        return answer(summarize(experiment, history, time.time()), 201)

    @routes.get("/{id:path}", dependencies=view)
    async def show(id: str) -> Response:
        return answer(summarize(await _find(experiments, id), history, time.time()))

    @routes.post("/{id:path}/stop", dependencies=change)
    async def stop(id: str) -> Response:
        experiment = await _find(experiments, id)
        await experiments.stop(experiment)
        return answer(summarize(experiment, history, time.time()))

    @routes.post("/{id:path}/promote", dependencies=change)
    async def promote(id: str, request: Request) -> Response:
        chosen = (await _read(request, Promotion)).arm
        experiment = await _find(experiments, id)
        try:
            await experiments.promote(experiment, _arm_to_promote(experiment, chosen))
        except Conflict as conflict:
            raise HTTPException(409, str(conflict)) from None
        return answer(summarize(experiment, history, time.time()))

    return routes


async def _read(request: Request, kind: type[Body]) -> Body:
    """Whatever the content type says, since `curl -d` calls everything a form."""
    try:
        return kind.model_validate_json(await request.body() or b"{}")
    except ValidationError as error:
        found = (f"{dotted(place) or 'experiment'}: {fix}" for place, fix in problems(error))
        raise HTTPException(400, "; ".join(found)) from None


async def _find(experiments: Experiments, wanted: str) -> Experiment:
    await experiments.sync()
    for experiment in experiments.history.newest_first():
        if wanted in ("latest", experiment.status.id, experiment.status.plan.name):
            return experiment
    raise HTTPException(404, "no experiment has run" if wanted == "latest" else f"no experiment is called {wanted!r}")


def _arm_to_promote(experiment: Experiment, chosen: str | None) -> int:
    names = [arm.name for arm in experiment.status.plan.arms]
    if chosen is not None:
        if chosen not in names:
            raise HTTPException(400, f"the experiment has no arm {chosen!r}; its arms are {' and '.join(names)}")
        return names.index(chosen)
    if experiment.status.breached is not None:
        return 1 - experiment.status.breached
    winner = experiment.results(time.time()).compare().winner
    if winner is None:
        raise Conflict(f"there is no winner; wait for one, or name the arm to promote: {' or '.join(names)}")
    return winner
