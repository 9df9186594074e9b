import gzip
import re
import shlex
import shutil
from collections import Counter

import msgspec
import pytest

from benchmarks.planted import Ground
from gateway.core.slo import Slo
from loadtest.studies.incident import excerpt
from loadtest.studies.summary import summarize
from loadtest.twin.profile import load_profile
from loadtest.workload.records import write_records

TWO_AM = 1_772_330_400  # 2026-03-01
SLO = "ttft=1s,tpot=50ms"
ODD = "<img src> $(x) 'a\x1b[2J"
BOTH = "report a.log b.log"


@pytest.fixture(scope="module")
def night():
    """A minute and a half in the twin, in which `batch` bursts from the 40th second to the 55th."""
    ground = Ground(0)
    ground.profile, ground.replicas, ground.seconds = load_profile("llama-8b-h100"), 2, 90
    ground.slo, ground.policy = Slo.parse(SLO), "round-robin"
    steady = [request for name in ("search", ODD) for request in ground.traffic(2, 4000, 40, name)]
    burst = [request for request in ground.traffic(22, 4000, 40, "batch") if 40 < request.arrival_s < 55]
    records, _ = ground.plot(steady + burst).run(0)
    for number, record in enumerate(records):
        record.time, record.request_id = TWO_AM + record.arrival_s, str(number)
        record.model, record.route = "llama $x", "/v1/chat/completions"
        if number % 50 == 7:
            record.model, record.outcome, record.reason, record.replica = "other", "invalid", "bad_json", None
        if record.tenant == "batch" and number % 9 == 0:
            record.outcome, record.reason, record.replica = "refused", "queue_full", None
    return records


@pytest.fixture(autouse=True)
def logs(night, tmp_path):
    write_records(tmp_path / "a.log", night[::2])
    write_records(tmp_path / "b.log", night[1::2][::-1])


def command(text, name):
    return shlex.split(re.search(rf"weir {name} .*", text)[0])[1:]


def test_it_says_when_whose_and_why(weir):
    run = weir(BOTH)
    found, worst = run.summary["diagnosis"], run.summary["worst"]
    assert (found["cause"], found["culprit"]) == ("tenant_burst", "batch")
    assert 40 <= worst["start"] - TWO_AM <= 45 and 54 <= worst["end"] - TWO_AM <= 70
    assert re.match(r"Attainment for llama \$x fell to [\d.]+% from 2026-03-01 02:00:4\d to 02:0", run.stdout)
    assert run.summary["tenants"][0]["name"] == "batch" and len(run.summary["falls"]) == 1
    for text in (run.stdout, run.page):
        assert found["finding"] in text and found["command"] in text and "queue_full (the gateway" in text
    assert "<img" not in run.page and "\x1b" not in run.output and "<script" not in run.page


@pytest.mark.parametrize(
    ("options", "keeps", "slo"),
    [
        ("", lambda row: True, None),
        ("--slo ttft=3s", lambda row: True, Slo(3)),
        ("--tenant search --tenant batch", lambda row: row.tenant != ODD, None),
        ("--model 'llama $x'", lambda row: row.model != "other", None),
        ("--from 2026-03-01T03:00:30+01:00 --to 2026-03-01T02:00:50", lambda row: 30 <= row.arrival_s < 50, None),
    ],
)
def test_its_figures_are_those_of_the_records(weir, night, options, keeps, slo):
    summary, rows = weir(f"{BOTH} {options}").summary, list(filter(keeps, night))
    expected = msgspec.to_builtins(summarize(rows, slo, summary["window_s"]))
    for name in expected.keys() - {"by_prompt_size", "by_class", "by_model", "output_tokens_per_s"}:
        assert summary[name] == pytest.approx(expected[name]), name
    assert {each["name"]: each["requests"] for each in summary["tenants"]} == Counter(row.tenant for row in rows)
    assert sum(part["good"] for part in summary["timeline"]) == expected["good"]


def test_each_row_is_judged_by_its_own_slo_and_older_logs_ask_for_one(weir, night, tmp_path):
    older = [msgspec.structs.replace(row, slo=None) for row in night[::2]]
    write_records(tmp_path / "a.log", older)
    run = weir(BOTH)
    assert run.summary["good"] == summarize(older + night[1::2], None, 1).good > summarize(night, None, 1).good
    assert "give one with --slo" in run.stdout
    assert weir(f"{BOTH} --slo {SLO}").summary["good"] == summarize(night, None, 1).good


@pytest.mark.parametrize("options", ["--tenant search", "--from 2026-03-01T02:00:42 --to 2026-03-01T02:00:55"])
def test_a_narrow_view_still_finds_the_burst(weir, options):
    assert weir(f"{BOTH} {options}").summary["diagnosis"]["culprit"] == "batch"


def test_a_calm_window_has_no_fault(weir):
    run = weir(f"{BOTH} --to 2026-03-01T02:00:35")
    assert run.summary["diagnosis"]["cause"] == "healthy" and "fell" not in run.stdout


def test_the_printed_commands_run_and_replay_that_window(weir, night):
    run = weir(f"{BOTH} --from 2026-03-01T02:00:30 --to 2026-03-01T02:01:00", out="my report")
    again = weir("", *command(run.stdout, "bench"), out="again").summary
    assert again["requests"] == sum(30 <= row.arrival_s < 60 and row.model != "other" for row in night)
    assert (again["slo"], again["policy"], again["target"]) == (SLO, "round-robin", "2 x llama-8b-h100")
    assert again["diagnosis"]["culprit"] == "batch"
    assert "batch" in weir("", *command(run.stdout, "usage"), out=None).stdout


def test_a_long_window_is_replayed_around_its_fall(weir, monkeypatch):
    monkeypatch.setattr(excerpt, "MOST_ROWS", 100)
    run = weir(BOTH)
    times = [row["time"] for row in run.rows("window.jsonl")]
    assert len(times) == 100 and min(times) < run.summary["worst"]["start"] < max(times)
    assert "100 of the rows" in run.stdout


def test_torn_repeated_empty_and_gzipped_logs(weir, night, tmp_path):
    whole = (tmp_path / "a.log").read_bytes()
    (tmp_path / "copy.gz").write_bytes(gzip.compress(whole))
    (tmp_path / "a.log").write_bytes(whole + whole[:90])
    (tmp_path / "idle.log").touch()
    run = weir("report idle.log a.log b.log copy.gz")
    assert run.summary["requests"] == len(night)
    assert all(note in text for note in ("cut short", "count once") for text in (run.stdout, run.page))


@pytest.mark.parametrize("outcome", ["ok", "refused", "failed", "cancelled", "invalid"])
def test_a_log_of_one_row(weir, tmp_path, outcome):
    row = {"arrival_s": 0, "time": TWO_AM, "outcome": outcome, "total_ms": 5, "input_tokens": 1, "output_tokens": 1}
    (tmp_path / "one.log").write_bytes(msgspec.json.encode(row))
    run = weir("report one.log")
    assert run.summary["outcomes"] == {outcome: 1} and bool(run.summary["replay"]) == (outcome == "ok")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--from 2026-03-02", "run from 2026-03-01 02:00:00 to 02:01:30 UTC"),
        ("--tenant serch", "search"),
        ("--model none", "No request has the model"),
        ("--from yesterday", "not an ISO time"),
        ("missing.log", "no such file"),
    ],
)
def test_an_empty_choice_is_explained_and_writes_nothing(weir, options, message):
    run = weir(f"{BOTH} {options}", status=2)
    assert message in run.output and not run.folder.exists()


def test_its_folder_opens_again_and_replaces_no_input(weir):
    page = weir(BOTH).page
    assert weir("report out", out="again.html").folder.read_text() == page
    assert "another --out" in weir("report out/window.jsonl", status=2).output


@pytest.mark.services
@pytest.mark.parametrize("width", [1280, 390])
def test_a_browser_shows_the_figures_of_the_records(weir, night, width):
    from playwright.sync_api import sync_playwright

    def fate(rows):
        offered = [row for row in rows if row.outcome != "invalid"]
        good = sum(row.outcome == "ok" and row.ttft_ms <= 1000 and row.tpot_ms <= 50 for row in offered)
        return [f"{len(rows):,}", f"{good / len(offered):.1%}"]

    address = (weir(BOTH).folder / "report.html").as_uri()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        page.goto(address)

        def cells(title, name):
            table = page.locator("figure", has=page.get_by_role("heading", name=title, exact=True))
            return table.locator("tr", has=page.get_by_role("rowheader", name=name)).locator("td").all_inner_texts()

        stats = dict(zip(*(page.locator(part).all_inner_texts() for part in ("dt", "dd.value")), strict=True))
        refused = str(sum(row.outcome == "refused" for row in night))
        assert [stats["Requests"], stats["Attainment"], stats["Refused"]] == [*fate(night), refused]
        for name in ("batch", "search"):
            assert cells("Tenants", name)[:2] == fate([row for row in night if row.tenant == name])
        for name in ("sim-0", "sim-1"):
            assert cells("Replicas", name)[:2] == fate([row for row in night if row.replica == name])
        assert cells("Requests that were not served", "batch")[:2] == [refused, "refused"]
        assert all(chart.bounding_box()["width"] > 250 for chart in page.locator("svg").all())
        assert (page.locator("svg").count(), page.locator("img").count()) == (6, 0)
        assert page.evaluate("document.documentElement.scrollWidth") == width
