"""/admin/experiments: start, watch, stop and promote."""

import time

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Request, Response

from gateway.admin.guard import Guard
from gateway.admin.input import read_body, refuse_bad_input
from gateway.config.experiment import ExperimentSpec
from gateway.config.values import ConfigSection
from gateway.experiment.history import Conflict, Experiment
from gateway.experiment.runner import Experiments
from gateway.experiment.summary import summarize

CUT_OFF = "Redis is unreachable; other gateways will hear of changes, and this one of theirs, when it is back"


class Promotion(ConfigSection):
    arm: str | None = None


def router(experiments: Experiments, guard: Guard) -> APIRouter:
    routes = APIRouter(prefix="/admin/experiments", dependencies=[Depends(refuse_bad_input)])
    view, change = [Depends(guard.view)], [Depends(guard.change)]

    def answer(content: object, status: int = 200) -> Response:
        headers = {"x-weir-warning": CUT_OFF} if experiments.cut_off else None
        return Response(msgspec.json.encode(content), status, headers, "application/json")

    @routes.get("", dependencies=view)
    async def list_experiments() -> Response:
        await experiments.sync()
        return answer([summarize(experiment, experiments) for experiment in experiments.history.newest_first()])

    @routes.post("", dependencies=change)
    async def start(request: Request) -> Response:
        spec = await read_body(request, ExperimentSpec, "experiment")
        return answer(
            summarize(await experiments.start(spec.plan(experiments.settings.configured_weights)), experiments), 201
        )

    @routes.get("/{id:path}", dependencies=view)
    async def show(id: str) -> Response:
        return answer(summarize(await _find(experiments, id), experiments))

    @routes.post("/{id:path}/stop", dependencies=change)
    async def stop(id: str) -> Response:
        experiment = await _find(experiments, id)
        await experiments.stop(experiment)
        return answer(summarize(experiment, experiments))

    @routes.post("/{id:path}/promote", dependencies=change)
    async def promote(id: str, request: Request) -> Response:
        chosen = (await read_body(request, Promotion)).arm
        experiment = await _find(experiments, id)
        await experiments.promote(experiment, _arm_to_promote(experiment, chosen))
        return answer(summarize(experiment, experiments))

    return routes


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
