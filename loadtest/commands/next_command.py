"""A study's diagnosis, with a next command that names the same traffic and the same fleet."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from gateway.diagnosis.causes import CommandWords, Diagnosis
from gateway.diagnosis.rules import GOAL, diagnose
from loadtest.commands.options import Setup
from loadtest.commands.workload_options import spelled
from loadtest.studies.findings import Diagnosed


def study_diagnosis(of: Diagnosed, setup: Setup, folder: Path | None) -> Diagnosis:
    traffic, load = spelled(of.spec)
    words = CommandWords(
        workload=shlex.join(traffic),
        load=shlex.join(load),
        alone="--agents 1" if of.spec.agents else CommandWords().alone,
        fleet=shlex.join(word for sim in setup.sims for word in ("--sim", sim)),
        log=shlex.quote(str(folder or "LOG")),
    )
    found = diagnose(of.symptoms(), of.readings(), words, goal=setup.min_attainment or GOAL)
    return replace(found, finding=f"{of.label}: {found.finding}") if of.label else found
