import json
from math import inf
from pathlib import Path

import pytest
from msgspec.structs import replace

from gateway.core.errors import InputError
from gateway.core.settings import Settings
from loadtest.twin.engine import Engine
from loadtest.twin.fleet import ReplicaSpec, parse_fleet
from loadtest.twin.profile import BUILT_IN, SHAPE_COSTS, load_profile
from loadtest.twin.simulation import simulate
from loadtest.workload.model import Arrival, Workload

VERSION_1 = Path(__file__).parents[1] / "release/stored/profile-v1.json"


def edited(tmp_path, **fields):
    path = tmp_path / "edited.json"
    path.write_text(json.dumps(json.loads(VERSION_1.read_text()) | fields))
    return str(path)


def test_a_version_1_profile_keeps_its_meaning():
    (record,) = simulate(Workload([Arrival(0.0, 1000, 11)], 1.0), parse_fleet([str(VERSION_1)]), Settings())
    way_in, prefill, way_out = 2 + 0.5 + 1, 10 + 50 + 0.5, 1
    assert record.ttft_ms == pytest.approx(way_in + prefill + way_out)
    decode = 10 + 0.05 + 0.02 + 1004.5 * 40e-6
    assert record.e2e_ms == pytest.approx(way_in + prefill + 10 * decode, abs=0.001)


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_profile_survives_saving_with_a_byte_order_mark(name, tmp_path):
    path = tmp_path / "saved.json"
    path.write_bytes(b"\xef\xbb\xbf" + load_profile(name).to_json())
    assert load_profile(str(path)) == load_profile(name)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"format_version": 3, "novelty": 1}, "upgrade weir"),
        ({"kv_token": 5}, "unknown field `kv_token`"),
        ({"kv_tokens": 4}, "no room"),
        ({"costs": {"weights_ms": 0, "token_us": 1}}, "weights_ms"),
    ],
)
def test_a_bad_profile_names_its_fault(tmp_path, fields, words):
    with pytest.raises(InputError, match=words):
        load_profile(edited(tmp_path, **fields))


def test_a_mixed_fleet():
    fleet = parse_fleet(["llama-8b-h100:2@1.7", "qwen-27b-h100", f"{VERSION_1}@0.5"])
    assert [(spec.profile.name, spec.speed) for spec in fleet] == [
        ("llama-8b-h100", 1.7),
        ("llama-8b-h100", 1.7),
        ("qwen-27b-h100", 1),
        ("small", 0.5),
    ]


@pytest.mark.parametrize("text", ["llama", "llama-8b-h100:0", "llama-8b-h100:two", "llama-8b-h100@nan", ""])
def test_a_bad_fleet_is_refused(text):
    with pytest.raises(InputError):
        parse_fleet([text])


def test_admission_settings_are_written_only_when_used(tmp_path):
    plain = json.loads(load_profile(str(VERSION_1)).to_json())
    assert not [name for name in plain if "queued" in name or "admission" in name]
    flags = {"max_num_queued_tokens": 9000, "cache_aware_admission_window": 8}
    assert json.loads(load_profile(edited(tmp_path, **flags)).to_json()) == plain | flags


def test_a_file_is_version_2_only_if_it_uses_what_that_added():
    plain = load_profile(str(VERSION_1))
    written = json.loads(plain.to_json())
    assert written["format_version"] == 1 and not {"gpus", "estimated", *SHAPE_COSTS} & {*written, *written["costs"]}
    for later in (replace(plain, gpus=4), replace(plain, costs=replace(plain.costs, reduce_us=3.0))):
        assert json.loads(later.to_json())["format_version"] == 2


def test_coasting_stops_growing_where_a_window_fills(monkeypatch):
    small = load_profile(str(VERSION_1))
    fleet = [ReplicaSpec(replace(small, costs=replace(small.costs, window_tokens=100.0, window_context_ns=5000.0)))]
    workload = Workload([Arrival(0.0, 20, 400), Arrival(0.0, 30, 300)], 1.0)
    coasted = [record.e2e_ms for record in simulate(workload, fleet, Settings(policy="round-robin"))]
    monkeypatch.setattr(Engine, "quiet_until", lambda self: -inf)
    stepped = [record.e2e_ms for record in simulate(workload, fleet, Settings(policy="round-robin"))]
    assert coasted == pytest.approx(stepped, abs=0.002)
