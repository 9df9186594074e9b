"""`weir usage`, on written logs and against simulated replicas' own counters."""

import csv
import gzip
import io
import json
from itertools import product
from pathlib import Path

import pytest
from click.testing import CliRunner

from gateway.access.state_file import read_state
from loadtest.workload.records import read_log
from tests.processes import gateway, sim
from tests.scripted import ScriptedReplica, status
from weir.__main__ import main

MARCH = 1772323200  # 2026-03-01T00:00:00Z
COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")


def row(number=0, **fields):
    usual = {"arrival_s": 0, "time": MARCH + number, "request_id": f"r{number}", "tenant": "a", "model": "m"}
    return json.dumps(usual | {"input_tokens": 100, "cached_tokens": 40, "output_tokens": 10} | fields) + "\n"


def run(*args):
    return CliRunner().invoke(main, ["usage", *map(str, args)])


def usage(*args, columns=COUNTS):
    done = run(*args, "--json")
    assert done.exit_code == 0, done.output
    return [tuple(each[name] for name in columns) for each in json.loads(done.stdout)]


@pytest.fixture
def log(tmp_path):
    def write(*rows, name="log"):
        content = "".join(rows).encode()
        (path := tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return path

    return write


def test_rows_are_grouped_and_filtered(log):
    path = log(row(-1), row(0, key_id="k"), row(1, tenant="b", requested_model="alias"), row(86400, model="n"))
    by_day = usage(path, "--by", "day,key", columns=("day", "key", "requests"))
    assert by_day == [("2026-02-28", None, 1), ("2026-03-01", None, 1), ("2026-03-01", "k", 1), ("2026-03-02", None, 1)]
    assert usage(path, "--by", "", "--from", "2026-03-01", "--to", "2026-03-02T01:00+01:00") == [(2, 200, 80, 20)]
    assert usage(path, "--tenant", "a", "--model", "m") == [(2, 200, 80, 20)]
    assert usage(path, "--model", "alias", columns=("tenant", "model")) == [("b", "m")]


def test_only_work_is_charged_and_estimates_stand_apart(log):
    guess = {"estimated": True, "cached_tokens": None, "attempts": 1}
    free = [row(1, outcome=outcome, output_tokens=None, **guess) for outcome in ("refused", "invalid", "failed")]
    queued = row(2, outcome="cancelled", **guess | {"attempts": 0})
    path = log(row(), *free, queued, row(3, outcome="cancelled", **guess), row(4, outcome="failed", **guess))
    columns = (*COUNTS, "estimated_requests", "estimated_input_tokens", "estimated_output_tokens")
    assert usage(path, columns=columns) == [(3, 100, 40, 10, 2, 200, 20)]


def test_rows_given_twice_count_once_with_a_note(log):
    old, new = log(row(0), row(1), name="log.1.gz"), log(row(1), row(2), row(2), row(3, request_id="r2"))
    assert usage(old, new, old) == [(4, 400, 160, 40)]
    assert "read before count once (2 of them)" in run(old, new).stderr
    alike = log(row(request_id=None), row(request_id=None))
    assert usage(alike, alike) == [(2, 200, 80, 20)]


def test_a_row_cut_at_any_byte_is_skipped_with_a_note(log):
    whole = row(1, user='é "}\\', e2e_ms=-1.5e-7, stream=False, pool=None, hash_ids=[1, 2])
    for length in range(1, len(whole) - 1):
        torn = []
        assert len(list(read_log(log(row(), whole[:length], "\n", row(2), whole[:length]), torn.append))) == 2
        assert len(torn) == 2
    assert "line 2: skipped a row that was cut short" in run(log(row(), whole[:50])).stderr


@pytest.mark.parametrize("bad", ["hello\n", row(input_tokens="many"), row(v=2), row().strip() + row()])
def test_any_other_bad_row_is_an_error(log, bad):
    done = run(log(row(), bad))
    assert (done.exit_code, done.stdout) == (2, "") and "line 2" in done.stderr


def test_a_pools_price_comes_before_its_models(log):
    pools = {"own": {"backends": "http://127.0.0.1:1"}, "dear": {"backends": "http://127.0.0.1:2"}}
    pools["dear"]["price"] = {"input": 10, "output": 30}
    models = {"m": {"price": {"input": 1, "cached": 0.5, "output": 2}}}
    config = log(json.dumps({"pools": pools, "models": models}), name="weir.yaml")
    path = log(row(0, pool="own"), row(1, pool="dear"), row(2, pool="own", estimated=True), row(3, model="n"))
    costs = usage(path, "--config", config, columns=("model", "cost", "estimated_cost"))
    assert costs == [("m", (60 + 20 + 20 + 1000 + 300) / 1e6, 120 / 1e6), ("n", None, None)]
    assert "has no price: n" in run(path, "--config", config).stderr


def test_names_stay_text(log):
    names = ["\t=1", "+1", "-1", "=cmd()", "@x", 'a,"b"\r=1\n', "b\x1b[2J"]
    path = log(*(row(tenant=name) for name in names))
    cells = [each["tenant"] for each in csv.DictReader(io.StringIO(run(path, "--csv").stdout, newline=""))]
    assert cells == ["'" + name for name in names[:5]] + names[5:]
    assert "\x1b" not in run(path).stdout


def test_the_releases_log_is_summed():
    path = Path(__file__).parents[1] / "release/stored/requests.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    whole = [each for each in rows if each["outcome"] == "ok" and not each["estimated"]]
    sums = tuple(sum(each[name] for each in whole) for name in ("input_tokens", "output_tokens"))
    assert whole and usage(path, "--by", "", columns=("input_tokens", "output_tokens")) == [sums]


def test_usage_budgets_and_metrics_equal_the_replicas_own_counts(tmp_path):
    model, key, path = "llama-8b-h100", {"x-api-key": "k"}, tmp_path / "requests.log"
    tenants = {"a": {"api_keys": "k", "tokens_per_day": 10**9}}
    (config := tmp_path / "weir.yaml").write_text(json.dumps({"tenants": tenants, "state_file": str(tmp_path / "s")}))
    with sim() as fleet, ScriptedReplica([model]) as broken:
        broken.default = status(500)
        flags = ("--config", config, "--request-log", path, "--policy", "round-robin")
        with gateway(*flags, backends=[*fleet.urls, broken.url]) as weir:
            for number, (api, stream) in enumerate(
                product(("chat/completions", "messages", "responses"), (True, False))
            ):
                text = "a shared beginning " * 100 + "and its own end " * number
                body = {"messages": [{"role": "user", "content": text}], "max_tokens": 5 + number}
                body = {"input": text, "max_output_tokens": 5 + number} if api == "responses" else body
                assert weir.http.post(
                    f"/v1/{api}", json=body | {"model": model, "stream": stream}, headers=key
                ).is_success
            assert weir.http.post("/tokenize", json={"model": model, "prompt": "free"}, headers=key).is_success
            assert weir.metric("weir_retries_total") > 0
            kinds = [weir.metric("weir_tenant_tokens_total", model=model, kind=kind) for kind in ("input", "output")]
            metrics = (kinds[0], weir.metric("weir_tenant_cached_tokens_total", tenant="a", model=model), kinds[1])
            weir.stop()
        names = ("prompt_tokens", "prompt_tokens_cached", "generation_tokens")
        own = tuple(fleet.metric(f"vllm:{name}_total") for name in names)
    assert all(own) and metrics == own
    assert usage(path, "--by", "tenant,key") == [(6, *own)]
    assert set(read_state(tmp_path / "s").values()) == {own[0] + own[2]}
    assert usage(path, "--by", "key", columns=("key",)) != [(None,)]
