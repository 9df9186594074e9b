"""Reports in Chromium. The expected figures are worked out here from the records, without weir's own sums."""

import re
import shutil
from collections import defaultdict

import pytest

from loadtest.report.axes import Axis
from loadtest.report.charts import Series, line_chart
from loadtest.report.page import Figure, Page, Section, render
from tests.studies.test_report import CHARTS, FROZEN, ODD_COMPARISON

pytestmark = pytest.mark.services

LONG = "meta-llama/Llama-4-Maverick-17B-128E-Instruct-FP8-tensor-parallel-8-EU-WEST-模型-canary"
VIEWS = {
    "wide": (1280, {}),
    "phone": (390, {"color_scheme": "dark"}),
    "print": (718, {"media": "print", "color_scheme": "dark"}),  # A4 inside its margins
}
UNREADABLE = """() => [...document.querySelectorAll("svg text")].filter(text => {
    const box = text.getBoundingClientRect(), chart = text.ownerSVGElement.getBoundingClientRect();
    const size = parseFloat(getComputedStyle(text).fontSize) * chart.width / text.ownerSVGElement.viewBox.baseVal.width;
    return size < 9.5 || box.left < chart.left - 1 || box.right > chart.right + 1 || box.top < chart.top - 1;
}).map(text => text.textContent)"""


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Fails if a page fetches anything or breaks its own content policy."""
    fetched, complaints, addresses = [], [], []

    def open_report(folder, view="wide"):
        width, media = VIEWS[view]
        page = browser.new_page(offline=True, viewport={"width": width, "height": 900})
        page.on("request", lambda request: fetched.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.emulate_media(**media)
        addresses.append((folder / "report.html").as_uri())
        page.goto(addresses[-1])
        assert page.locator("script, img").count() == 0
        return page

    yield open_report
    for context in browser.contexts:
        context.close()
    assert (fetched, complaints) == (addresses, [])


def card(page, title):
    return page.locator("figure", has=page.get_by_role("heading", name=re.compile(f"^{title}"))).first


def table(page, title):
    cells = card(page, title).locator("tr").evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.textContent))")
    return {row[0]: dict(zip(cells[0], row, strict=True)) for row in cells[1:]}


def figure(text):
    return float(re.search(r"[\d.,]+", text)[0].replace(",", ""))


def dots(page, title):
    """As their tooltips give them: a name, x and y."""
    found = (
        re.fullmatch(r"(.*?) ?\((\S+), (\S+)\)", t) for t in card(page, title).locator("title").all_text_contents()
    )
    return [(each[1], figure(each[2]), figure(each[3])) for each in found if each]


def good(rows):
    return sum(row["outcome"] == "ok" and row["ttft_ms"] <= 400 for row in rows)


def grouped(rows, *keys):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def test_a_bench_shows_its_records_and_its_failed_gate_first(weir, visit):
    line = "bench --sim qwen-27b-h100 --policy lmetric --workload 1024x32 --rate 9 --duration 10 --slo ttft=400ms"
    run = weir(f"{line} --min-attainment 99%", status=1)
    rows, page = run.rows(), visit(run.folder, "phone")
    attainment = f"{good(rows) / len(rows):.1%}"
    gate, answer = page.locator(".failure"), page.locator("h1")
    assert attainment in gate.inner_text() and gate.bounding_box()["y"] < answer.bounding_box()["y"]
    assert answer.inner_text().startswith(f"{attainment} of {len(rows)} requests")
    assert figure(table(page, "Goodput")["lmetric"]["Goodput/s"]) == pytest.approx(good(rows) / 10, abs=0.005)
    ttfts = sorted(row["ttft_ms"] for row in rows)
    median = figure(table(page, "Latency")["lmetric"]["TTFT"])
    assert ttfts[len(rows) // 2 - 1] - 1 <= median <= ttfts[len(rows) // 2] + 1
    band = [row for row in rows if 256 < row["input_tokens"] <= 1024]
    shown = table(page, "By prompt tokens")["lmetric"]["256 to 1k"]
    assert figure(shown) == pytest.approx(100 * good(band) / len(band), abs=0.051)
    assert page.get_by_label("Diagnosis").locator("code").inner_text() == run.summary["diagnosis"]["command"]


def test_a_comparison_charts_every_repeat(weir, visit):
    arms = "--policy round-robin --policy lmetric --repeats 5"
    run = weir(f"compare --sim qwen-27b-h100:2 {arms} --workload 1024x8 --rate 14 --duration 6 --slo ttft=400ms")
    page, runs = visit(run.folder), grouped(run.rows(), "arm", "repeat")
    charted = {(arm, repeat): goodput for arm, repeat, goodput in dots(page, "Goodput in each repeat")}
    assert len(runs) == 10 and charted == pytest.approx({key: good(rows) / 6 for key, rows in runs.items()}, abs=0.01)
    for (arm,), rows in grouped(run.rows(), "arm").items():
        assert figure(table(page, "Goodput")[arm]["Attainment"]) == pytest.approx(
            100 * good(rows) / len(rows), abs=0.06
        )
    assert len(dots(page, "Goodput against offered load")) == sum(len(rows) // 20 for rows in runs.values())
    assert card(page, "TTFT distribution").locator("polyline").count() == 2 + 10
    assert card(page, "Queue: lmetric").locator("polyline").count() == 2 * 5
    assert page.locator(".highlight").count() == (run.summary["winner"] is not None)


def test_a_capacity_charts_every_repeat_and_the_knee(weir, visit):
    run = weir("capacity --sim qwen-27b-h100 --policy lmetric --workload 1024x2 --duration 6 --slo ttft=400ms")
    page, (sweep,) = visit(run.folder), run.summary["sweeps"]
    windows = {point["name"]: point["window_s"] for point in sweep["points"]}
    recorded = [
        good(rows) / windows[arm] for (arm, _), rows in grouped(run.rows("sweep.jsonl"), "arm", "repeat").items()
    ]
    charted = [goodput for name, _, goodput in dots(page, "Goodput against offered load") if not name]
    assert len(recorded) == 3 * len(windows) and sorted(charted) == pytest.approx(sorted(recorded), abs=0.01)
    chart = card(page, "Goodput against offered load").locator("svg")
    for mark, load in (("knee", sweep["knee_load"]), ("capacity", sweep["capacity_load"])):
        assert figure(chart.get_by_text(mark).text_content()) == pytest.approx(load, rel=0.03)


def test_long_names_and_50_replicas_are_readable_everywhere(weir, visit):
    arms = f"--deployment {LONG}-A,sim=qwen-27b-h100:50 --deployment {LONG}-B,sim=qwen-27b-h100:50"
    run = weir(f"compare {arms} --policy round-robin --workload 256x4 --rate 60 --duration 2 --slo ttft=1s --repeats 2")
    for view, (width, _) in VIEWS.items():
        page = visit(run.folder, view)
        assert (page.evaluate(UNREADABLE), page.evaluate("document.documentElement.scrollWidth")) == ([], width)
        assert f"{LONG}-A{LONG}-B" in "".join(card(page, "TTFT distribution").locator("text").all_text_contents())
        assert card(page, "In flight on each replica").locator("text", has_text="mean of 50").is_visible()
        dark = page.evaluate("getComputedStyle(document.body).color") == "rgb(230, 235, 242)"
        assert dark == (view == "phone")
        assert page.get_by_text("versions / weir").evaluate("cell => cell.checkVisibility()") == (view == "print")


@pytest.mark.parametrize("kind", ["bench", "compare", "capacity", "autoscale"])
def test_a_stored_run_fits_a_phone_and_paper(weir, visit, kind):
    folder = weir("report", str(FROZEN / kind)).folder
    for view in ("phone", "print"):
        page = visit(folder, view)
        assert (page.evaluate(UNREADABLE), page.evaluate("document.documentElement.scrollWidth")) == (
            [],
            VIEWS[view][0],
        )


def test_a_keyboard_scrolls_a_wide_table_and_opens_the_manifest(weir, visit):
    page = visit(weir(ODD_COMPARISON).folder, "phone")
    for title in CHARTS:
        assert card(page, title).locator("svg").bounding_box()["width"] > 300
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    page.wait_for_function("() => document.activeElement.scrollLeft > 0")
    for _ in range(page.locator(".scroll:visible").count()):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert page.get_by_text("versions / weir").is_visible()


def test_series_that_coincide_both_show_and_no_data_is_said(tmp_path, visit):
    def chart(*series):
        return line_chart([Series(name, points) for name, points in series], Axis("x"), Axis("y"))

    same = [(0, 1), (1, 1)]
    figures = [Figure("Same", chart(("a", same), ("b", same))), Figure("Nothing", chart(("a", [])))]
    (tmp_path / "report.html").write_text(render(Page("t", "h", sections=[Section("s", figures)])))
    page = visit(tmp_path)
    on_top = """line => {
        const box = line.getBoundingClientRect(), y = box.top + box.height / 2;
        const seen = Array.from({length: 60}, (_, step) => document.elementFromPoint(box.left + step, y));
        return [...new Set(seen.filter(each => each.tagName == "polyline").map(each => each.parentNode.textContent))];
    }"""
    assert sorted(card(page, "Same").locator("polyline").first.evaluate(on_top)) == ["a", "b"]
    assert card(page, "Nothing").get_by_text("No data.").is_visible()
