import hashlib
import json
import subprocess
import sys

import pytest

BENCH = "bench --sim llama-8b-h100:2 --workload 256x16 --rate 10 --duration 3 --slo ttft=1s,tpot=50ms"


def test_the_run_folder_has_the_promised_keys(weir):
    run = weir(BENCH)
    summary = run.summary
    assert (summary["format_version"], summary["requests"], len(run.rows())) == (1, 30, 30)
    assert (summary["attainment"], summary["token_attainment"], summary["goodput_rps"]) == (1, 1, 10)
    for latency in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert 0 < summary[latency]["p50"] <= summary[latency]["p95"] <= summary[latency]["p99"]
    assert run.stdout.startswith("100% of 30 requests met the SLO")


def test_the_twin_is_labelled_and_repeatable(weir):
    first, again, other = weir(BENCH, out="a"), weir(BENCH, out="b"), weir(f"{BENCH} --seed 1", out="c")
    assert first.rows() == again.rows() != other.rows()
    assert first.summary["simulated"] and all(row["simulated"] for row in first.rows())
    assert "Simulated" in first.stdout.splitlines()[0] and "Simulated" in first.page


def test_min_attainment_sets_the_exit_status(weir):
    weir(f"{BENCH} --min-attainment 0.99")
    run = weir(f"{BENCH} --policy lmetric --slo tpot=1ms --min-attainment 50%", status=1)
    assert run.summary["attainment"] == 0


def test_earlier_results_are_moved_aside_and_survive_a_bad_command(weir):
    first = weir(BENCH).summary
    assert weir(f"{BENCH} --workload 999999x1", status=2).summary == first
    second = weir(f"{BENCH} --rate 5")
    assert second.json("earlier/summary.json") == first and len(second.rows()) == 15
    assert "were moved to" in second.stdout


def test_without_out_each_run_gets_a_new_folder(weir, tmp_path):
    for _ in range(2):
        weir(BENCH, out=None)
    assert len(list(tmp_path.glob("runs/bench-*/summary.json"))) == 2


def test_a_folder_that_cannot_be_written_is_found_before_the_run(weir, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "cannot write to" in weir(BENCH, out="file", status=2).output
    assert (tmp_path / "file").read_text() == "mine"


def test_the_manifest_names_the_trace_and_rows_beyond_the_context_are_counted(weir, tmp_path):
    rows = [{"arrival_s": n, "input_tokens": size, "output_tokens": 4} for n, size in enumerate([50, 500_000, 60])]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(map(json.dumps, rows)))
    run = weir("bench --sim llama-8b-h100 --trace trace.jsonl --seed 7 --max-inflight 3")
    manifest = run.json("manifest.json")
    assert manifest["workloads"][0]["trace_sha256"] == hashlib.sha256(trace.read_bytes()).hexdigest()
    assert (manifest["seed"], manifest["flags"]["--max-inflight"]) == (7, 3)
    assert manifest["targets"]["slack"]["profiles"]["llama-8b-h100"]["kv_tokens"] > 0
    assert (run.summary["requests"], run.summary["dropped"]) == (2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "one kind of target"),
        ("--sim llama-8b-h100 --url http://127.0.0.1:1", "one kind of target"),
        ("--url http://127.0.0.1:1 --policy slack", "--policy is for a gateway"),
        ("--url http://me:hunter2@127.0.0.1:1", "no password"),
        ("--sim llama-8b-h100 --extra-body [1]", "JSON object"),
        ("--sim llama-8b-h100 --min-attainment nan", "not a share"),
    ],
)
def test_bad_options_are_named(weir, options, message):
    output = weir(f"bench --workload chat --rate 1 {options}", status=2).output
    assert message in output and "hunter2" not in output


def test_a_load_test_starts_without_the_heavy_libraries():
    code = "import sys, loadtest.commands.bench, loadtest.studies.live; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "loadtest.live.run" in loaded
    assert not {"numpy", "scipy", "jinja2", "fastapi", "pydantic"} & set(loaded)
