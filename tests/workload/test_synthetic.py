from itertools import pairwise
from statistics import mean, pstdev

import click
import pytest

from gateway.core.errors import InputError
from loadtest.commands.workload_options import workloads_options
from loadtest.workload.spec import WorkloadSpec


def times(seed=0, **given):
    return [r.arrival_s for r in WorkloadSpec(name="chat", rate=100, duration_s=100, **given).build(seed).requests]


@pytest.mark.parametrize(("arrivals", "cv"), [(None, 1), ("constant", 0), ("gamma", 2)])
def test_arrivals_have_their_rate_and_burstiness(arrivals, cv):
    found = times(arrivals=arrivals)
    gaps = [after - before for before, after in pairwise(found)]
    assert (len(found), found[0]) == (10_000, 0)
    assert 99 < found[-1] <= 100
    assert pstdev(gaps) / mean(gaps) == pytest.approx(cv, rel=0.06, abs=1e-6)


@pytest.mark.parametrize("first", [0, 40, 300])
def test_a_ramp_changes_its_rate_evenly(first):
    found = times(arrivals="ramp", ramp_from=first)
    rates = [sum(start <= time < start + 25 for time in found) / 25 for start in range(0, 100, 25)]
    assert rates == pytest.approx([first + (100 - first) * (n + 0.5) / 4 for n in range(4)], rel=0.12)


def test_the_seed_decides_the_arrivals():
    assert times(1) == times(1) != times(2)


def test_a_turn_extends_the_one_before_and_sessions_share_only_the_system_prompt():
    workload = WorkloadSpec(name="chat", rate=2, limit=6, turns=3, think_s=5, shared_prefix=128).build()
    one, other = ([workload.requests[index] for index in session] for session in workload.sessions())
    assert [request.input_tokens for request in one] == [512, 1152, 1792]
    for before, after in pairwise(one):
        assert after.hash_ids[: before.input_tokens // before.block_tokens] == before.hash_ids
        assert after.think_s == 5
    assert len(set(one[-1].hash_ids) & set(other[-1].hash_ids)) * one[0].block_tokens == 128


def test_dropping_late_turns_keeps_the_sessions_linked():
    workload = WorkloadSpec(name="chat", rate=20, limit=30, turns=3, think_s=0.1).build().within(1300)
    sizes = [[workload.requests[index].input_tokens for index in session] for session in workload.sessions()]
    assert (sizes, workload.dropped) == ([[512, 1152]] * 10, 10)


def test_prefix_reuse_can_be_taken_out():
    workload = WorkloadSpec(name="chat", rate=2, turns=2, shared_prefix=128, prefix_reuse=False).build()
    assert {request.hash_ids for request in workload.requests} == {()}


def build(flags):
    built = []

    @click.command()
    @workloads_options
    def command(specs):
        built.extend(spec.build() for spec in specs)

    command.main(flags.split(), standalone_mode=False)
    return built


def test_workloads_are_named_or_given_by_their_lengths():
    built = build("--workload code-a,300X7 --workload batch-d --rate 2 --duration 1m")
    lengths = [(w.requests[0].input_tokens, w.requests[0].output_tokens, len(w.requests)) for w in built]
    assert lengths == [(65536, 4096, 120), (300, 7, 120), (4096, 8192, 120)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --trace FILE or --workload"),
        ("--workload chat --trace f", "either --trace FILE or --workload"),
        ("--workload chatty --rate 1", "unknown workload 'chatty'"),
        ("--workload 0x5 --rate 1", "unknown workload"),
        ("--workload chat", "give --rate or --concurrency"),
        ("--workload chat --rate nan", "'nan' is not a number from 0.000001 to 1,000,000"),
        ("--workload chat --rate 1 --concurrency 2", "--rate and --concurrency"),
        ("--workload chat --rate 1 --start 5", "--start applies only to --trace"),
        ("--workload chat --rate 1 --duration 0", "above zero"),
        ("--workload chat --rate 1000 --duration 1d", "over 1,000,000 requests"),
        ("--workload chat --rate 1 --think-time 2", "give --turns"),
        ("--workload chat --rate 1 --gap-cv 3 --arrivals constant", "--gap-cv needs --arrivals gamma"),
        ("--workload chat --rate 1 --shared-prefix 513", "longer than the prompt"),
        ("--trace missing.csv", "no such file"),
        ("--trace f --column size=x", "ROLE=NAME"),
    ],
)
def test_options_that_make_no_sense_are_refused(flags, message):
    with pytest.raises((InputError, click.UsageError), match=message):
        build(flags)
