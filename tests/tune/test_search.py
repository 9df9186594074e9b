"""The search against made-up capacities, and the halves that it searches and reports on."""

import json
from dataclasses import replace
from math import log2
from types import SimpleNamespace

import pytest

from gateway.core.errors import InputError
from loadtest.live.progress import Countdown
from loadtest.sizing.estimate import read_model
from loadtest.sizing.gpus import parse_gpu
from loadtest.sizing.launch import Flags
from loadtest.studies.results import Point
from loadtest.studies.tune.candidate import Candidate
from loadtest.studies.tune.halves import halves
from loadtest.studies.tune.hardware import Sized
from loadtest.studies.tune.heat import Heat
from loadtest.studies.tune.ladder import Ladder
from loadtest.studies.tune.moves import Moves
from loadtest.studies.tune.race import Circuit, Race
from loadtest.studies.tune.search import Climb
from loadtest.workload.spec import WorkloadSpec
from tests.sizing.configs import DENSE, HYBRID


def sized(config=DENSE, gpus=4, allowed=(), **flags):
    return Sized("m", read_model(config, None), parse_gpu("h100"), gpus, Flags(8192, **flags), allowed)


def climbed(capacity, cores=1, demand=None, allowed=(), host_gib=0):
    def heat(entry):
        margin = capacity(entry.subject) / entry.load - 1
        return Heat(Point(load=entry.load, rate_rps=entry.load, passed=margin >= 0, attainment=margin), streams=100)

    workers = SimpleNamespace(size=cores, map=lambda _, entries: map(heat, entries))
    race = Race(Circuit("rate", Ladder(False, 10), workers, Countdown()), lambda each: each, None, None, final=False)
    moves = Moves(sized(allowed=allowed), 8000, shares_prefixes=True, host_gib=host_gib, fixed_policy=False)
    climb = Climb(race, moves, Candidate(policy="round-robin", replicas=4), demand)
    climb.run()
    return climb, race


def peaked(each):
    budget = 1 / (1 + abs(log2((each.max_num_batched_tokens or 8192) / 1280)))
    gains = (
        each.tensor_parallel_size == 2,
        each.policy == "slack",
        each.max_num_seqs == 64,
        bool(each.long_prefill_token_threshold),
        bool(each.kv_offloading_size),
        bool(each.kv_cache_dtype),
        bool(each.quantization),
    )
    return each.gpus * budget * 1.1 ** sum(gains)


def test_every_knob_is_searched_and_cores_change_no_answer():
    climb, race = climbed(peaked, host_gib=256)
    best = climb.best
    assert (best.replicas, best.tensor_parallel_size, best.policy) == (2, 2, "slack")
    assert (best.max_num_batched_tokens, best.max_num_seqs) == (1280, 64)
    assert best.long_prefill_token_threshold < 1280
    assert best.kv_offloading_size <= 512
    assert race.circuit.ladder.load(race.bracket(best).passed) == pytest.approx(peaked(best), rel=0.01)
    assert {each.tensor_parallel_size for each in climb.runners_up(3)} > {2}
    assert climbed(peaked, cores=7, host_gib=256)[0].best == best


@pytest.mark.parametrize(
    ("allowed", "tried"), [((), {(None, None)}), (["fp8-cache"], {(None, None), (None, "fp8")})], ids=["none", "cache"]
)
def test_what_changes_answers_is_tried_only_when_allowed(allowed, tried):
    climb, race = climbed(peaked, allowed=allowed)
    assert {(each.quantization, each.kv_cache_dtype) for each in race.heats} == tried
    assert (climb.best.kv_cache_dtype, climb.best.kv_offloading_size) == ("fp8" if allowed else None, None)


def test_a_loser_costs_one_run_and_a_flag_that_gains_nothing_is_left_out():
    climb, race = climbed(lambda each: 7.0)
    assert climb.best == climb.baseline
    assert {len(heats) for each, heats in race.heats.items() if each != climb.baseline} == {1}


@pytest.mark.parametrize(("demand", "usual", "fewest"), [(1.0, 4, 1), (0.5, 2, 1), (2.5, 4, 2), (50, 4, 4)])
def test_a_demand_gets_the_fewest_gpus_that_carry_it(demand, usual, fewest):
    climb, _ = climbed(peaked, demand=demand)
    assert (climb.baseline.gpus, climb.best.gpus) == (usual, fewest)


@pytest.mark.parametrize(("counted", "limit"), [(False, 0.37), (False, 555), (True, 1), (True, 37), (True, 555)])
def test_the_ladder_finds_a_limit_to_one_rung(counted, limit):
    ladder, passes = Ladder(counted, 10), {}
    while (rung := (found := ladder.bracket(passes, ladder.rung(10), 0.4)).wanted) is not None:
        passes[rung] = ladder.load(rung) <= limit
    assert ladder.load(found.passed) <= limit < ladder.load(found.passed + 1) == ladder.load(found.failed)
    assert len(passes) < 16


def test_no_launch_has_more_seats_than_vllm_starts_with():
    small = Candidate(policy="slack", replicas=1, max_num_batched_tokens=512)
    assert "--max-num-seqs 512" in " ".join(sized().vllm_args(small))
    hybrid = sized(HYBRID, kv_cache_memory_bytes=2**30)
    profile = hybrid.replica(plain := Candidate(policy="slack", replicas=1)).profile
    assert profile.max_num_seqs < 2**30 / (profile.block_tokens * profile.kv_bytes_per_token) < 1024
    assert f"--max-num-seqs {profile.max_num_seqs}" in " ".join(hybrid.vllm_args(plain))


@pytest.fixture
def trace(tmp_path):
    rows = (
        {"arrival_s": n**1.5, "input_tokens": 100 + n, "output_tokens": 5, "session": f"s{n // 2}"} for n in range(100)
    )
    (tmp_path / "t.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "t.jsonl"


@pytest.mark.parametrize(
    "how", [{}, {"speed": 3}, {"rate": 2, "duration_s": 9}, {"concurrency": 3}, {"arrivals": "gamma"}, {"agents": 2}]
)
def test_the_halves_of_a_trace_share_no_request_at_any_load_or_seed(trace, how):
    def prompts(half, rate, seed):
        built = (half if half.concurrency or half.agents else replace(half, rate=rate)).build(seed).within(None)
        assert built.concurrency or built.rate == pytest.approx(rate)
        assert built.retries == 2
        return {request.input_tokens for request in built.requests}

    first, second = halves(WorkloadSpec(trace=trace, retries=2, **how))
    searched, unseen = prompts(first, 50, 0), prompts(second, 50, 1)
    assert (len(searched), len(unseen), searched & unseen) == (50, 50, set())
    assert prompts(second, 1, 2) <= unseen


def test_fixed_lengths_get_other_arrivals_and_one_row_is_refused(trace):
    first, second = (half.build() for half in halves(WorkloadSpec(name="chat", rate=1)))
    assert first.requests != second.requests
    with pytest.raises(InputError, match="one to search on"):
        halves(WorkloadSpec(trace=trace, limit=1))[0].build()
