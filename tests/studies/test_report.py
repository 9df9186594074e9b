import json
from pathlib import Path
from xml.etree.ElementTree import fromstring

import pytest

from loadtest.report.charts import Series, standalone
from loadtest.report.figures import goodput_chart
from loadtest.report.units import percent

# Written by the first release. Never regenerate these: they stand for the folders that users have kept.
FROZEN = Path(__file__).parents[1] / "release/stored"
CHARTS = (
    "Goodput against offered load",
    "Throughput against p95",
    "TTFT distribution",
    "TPOT distribution",
    "Attainment by prompt size",
    "Why requests missed",
    "Cache hit rate",
    "Queue: ",
    "In flight on each replica: ",
)
ODD_NAME = "<img src>[red]\x1b[2J"
ODD_COMPARISON = (
    "compare --policy lmetric --workload 1024x32 --rate 6 --duration 10 --slo ttft=1s,tpot=50ms --repeats 2"
    f" --deployment '{ODD_NAME},sim=qwen-27b-h100' --deployment two,sim=qwen-27b-h100:2"
)


@pytest.mark.parametrize("kind", ["bench", "compare", "capacity"])
def test_a_folder_of_format_1_opens(weir, kind):
    run = weir("report", str(FROZEN / kind))
    assert run.stdout.startswith(json.loads((FROZEN / kind / "summary.json").read_text())["headline"])
    assert all(f"<h3>{title}" in run.page for title in CHARTS)


def test_the_rows_of_format_1_replay(weir):
    assert weir("bench --sim llama-8b-h100 --trace", str(FROZEN / "bench")).summary["requests"] == 8


def test_the_promised_keys_alone_are_enough(weir, tmp_path):
    latency = {"p50": 1, "p95": 2, "p99": 3}
    summary = {"format_version": 1, "requests": 10, "attainment": 0.9, "token_attainment": 0.8, "goodput_rps": 4.5}
    summary |= {"ttft_ms": latency, "tpot_ms": latency, "e2e_ms": latency, "added_later": True}
    (tmp_path / "summary.json").write_text(json.dumps(summary))
    assert "4.50 requests/s" in weir("report .", out=None).page


def test_runs_stand_side_by_side(weir):
    run = weir("report", *map(str, (FROZEN / kind for kind in ("bench", "capacity", "compare"))))
    for name in ("bench", "capacity", "compare / lmetric"):
        assert f"\n{name} " in run.stdout and f">{name}</th>" in run.page
    assert "not like for like" in run.stdout


def test_a_simulated_run_beside_a_real_one_is_labelled(weir, tmp_path):
    summary = json.loads((FROZEN / "bench" / "summary.json").read_text())
    (tmp_path / "real").mkdir()
    (tmp_path / "real" / "summary.json").write_text(json.dumps(summary | {"simulated": False, "goodput_rps": 9}))
    run = weir("report real", str(FROZEN / "bench"))
    assert "9.00 for real" in run.stdout and "bench (simulated)" in run.stdout


def test_showing_a_run_again_changes_none_of_its_files(weir):
    folder = weir("bench --sim llama-8b-h100 --workload 64x4 --rate 5 --duration 1").folder
    before = {file: file.read_bytes() for file in folder.iterdir()}
    weir("report out", out=None)
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
    assert weir("report out", out="again.html").folder.read_bytes() == before[folder / "report.html"]


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "not a run folder"), ('{"format_version": 2}', "upgrade weir"), ('{"format_v', "cannot be read")],
)
def test_a_folder_that_cannot_be_read_is_named(weir, tmp_path, content, message):
    if content:
        (tmp_path / "summary.json").write_text(content)
    assert message in weir("report .", status=2).output


def test_names_stay_text(weir):
    run = weir(ODD_COMPARISON)
    assert "<img" not in run.page and "&lt;img src&gt;" in run.page
    assert "<img src>[red]" in run.stdout and "\x1b" not in run.output


def test_a_chart_stands_alone_as_an_svg_file():
    svg = fromstring(standalone(goodput_chart([Series("a & b", [(1, 1), (2, 1.5)], "both")])))
    assert svg.tag == "{http://www.w3.org/2000/svg}svg" and "a & b" in svg.itertext()


def test_a_miss_is_never_rounded_away():
    assert (percent(0.99999), percent(1.0), percent(1.07)) == ("99.9%", "100%", "107.0%")
