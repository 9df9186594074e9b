"""Studies of coding agents, in the twin."""

import json

import pytest

from gateway.core.record import Record
from gateway.core.settings import Settings
from loadtest.studies.goal import Goal
from loadtest.studies.measure import Measurement, Subject
from loadtest.studies.results import Result
from loadtest.studies.sessions import agent_figures, tally
from loadtest.workload.agents import AgentWorkload
from loadtest.workload.scripts import Script, ScriptedTurn

SIM = "--sim llama-8b-h100"


@pytest.fixture
def trace(tmp_path):
    """Sessions of which four fit in a replica's cache."""
    turns = [{"type": "s", "in": 100_000 + 100 * turn, "out": 20, "think_time": 5} for turn in range(40)]
    (tmp_path / "sessions.json").write_text(json.dumps([{"requests": turns}] * 3))
    return "--trace sessions.json"


def test_figures_count_turns_where_they_end_and_sessions_by_how():
    turns = tuple(ScriptedTurn(input_tokens=tokens, output_tokens=1, follows=None) for tokens in (10, 500))
    workload = AgentWorkload([], float("inf"), 2, scripts=[Script(turns[:1]), Script(turns), Script(turns[:1])])
    records = [
        Record(arrival_s=0, session="s0", queue_ms=40_000, total_ms=50_000),
        Record(arrival_s=20, session="s1", queue_ms=0, total_ms=10_000),
        Record(arrival_s=30, session="s2", queue_ms=0, total_ms=1, outcome="refused"),
    ]

    found = Result(**agent_figures([tally(records, workload.within(100), 10, 70)]))

    assert (found.turns_per_min, found.waiting_share, found.longest_wait_ms) == (2, 30 / 120, 40_000)
    assert (found.sessions.finished, found.sessions.at_context, found.sessions.abandoned) == (1, 1, 1)
    assert found.session_time_ms.p50 == 30_000


def test_a_bench_reports_agents_and_says_when_offloading_would_help(weir, trace):
    roomy, crowded = (
        weir(f"bench {SIM} {trace} --policy lmetric --agents {agents} --duration 2m --warmup 1m", out=f"out{agents}")
        for agents in (3, 8)
    )

    summary = roomy.summary
    assert summary["turns_per_min"] == pytest.approx(3 * 60 / 5.4, rel=0.1)
    assert summary["output_tokens_per_s"] == pytest.approx(summary["turns_per_min"] * 20 / 60, rel=0.05)
    assert summary["session_wait_ms"] == {"p50": 0, "p95": 0, "p99": 0}
    assert summary["cache_hit_rate"] > 0.95 > 0.3 > crowded.summary["cache_hit_rate"]
    assert "Turns/min" in roomy.stdout and "Turns a minute" in roomy.page
    assert "Offloading" not in roomy.stdout and "Offloading would help 8 agents" in crowded.stdout


def test_compare_ranks_agents_by_their_output(weir, trace):
    arms = "--deployment plain,sim=llama-8b-h100 --deployment host,sim=llama-8b-h100+128GiB --policy lmetric"
    summary = weir(f"compare {arms} {trace} --agents 8 --duration 2m --warmup 1m --repeats 3").summary

    plain, host = (arm["output_tokens_per_s"] for arm in summary["arms"])
    [difference] = summary["comparison"]["differences"]
    assert (summary["winner"], summary["comparison"]["measure"]) == ("host", "output_tokens_per_s")
    assert 0 < difference["low"] < difference["mean"] == pytest.approx(host - plain)


def test_capacity_is_the_agents_that_fit(weir, trace):
    options = "--policy lmetric --slo ttft=2s --duration 1m --warmup 1m --repeats 1 --demand 10"
    run = weir(f"capacity {SIM} {trace} {options}")

    assert run.summary["capacity_agents"] == 4 and run.stdout.startswith("Capacity is 4 agents")
    assert "Turns a minute by agents" in run.page and "Offloading would help 8 agents" in run.stdout
    assert run.summary["sweeps"][0]["plan"]["replicas_needed"] == 3 + 1


def test_agents_that_mostly_wait_are_not_carried_however_few_turns_miss():
    run = Measurement(Subject("", None, Settings()), [], Result(attainment=0.97, waiting_share=0.5))
    assert Goal(agents=True).margin(run) < 0 < Goal().margin(run)


def test_generated_sessions_replay_from_their_run_folder(weir):
    first = weir(f"bench {SIM} --workload agent --agents 2 --limit 12 --scale 0.1", out="first").rows()
    again = weir(f"bench {SIM} --trace first --agents 2").rows()
    assert [row["input_tokens"] for row in again] == [row["input_tokens"] for row in first]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("bench --workload agent", "give --agents N"),
        ("bench --workload chat --agents 2", "no other workload"),
        ("bench --workload agent --rate 2", "--rate does not apply"),
        ("bench --workload chat --rate 2 --think-cap 1s", "--think-cap applies only with --agents"),
        ("bench --workload agent --agents 2 --max-model-len 4096", "try --scale"),
    ],
)
def test_options_that_do_not_fit_agents_are_refused(weir, options, message):
    assert message in weir(f"{options} {SIM}", status=2).output
