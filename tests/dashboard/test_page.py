import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.browser import MARKUP, browser_page, check_against_log, expect, table
from tests.processes import gateway, run_weir
from tests.scripted import ROLE, ScriptedReplica, answer, reset, stream, token

pytestmark = pytest.mark.services

LONG = "an-organisation/" + "VeryLongName" * 10
OFF_SCREEN = """[...document.querySelectorAll("main *, header *")]
    .filter(node => node.getBoundingClientRect().right > innerWidth + 1).map(node => node.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def tab():
    with browser_page() as page:
        yield page


@pytest.fixture
def page(tab):
    yield tab
    tab.goto("about:blank")
    tab.unroute_all()
    tab.emulate_media(media="screen", color_scheme="light")
    tab.set_viewport_size({"width": 1280, "height": 720})


def ask(weir, model="m", key="none", stream=True):
    body = {"model": model, "stream": stream, "messages": [{"role": "user", "content": "hi"}]}
    return weir.http.post("/v1/chat/completions", json=body, headers={"x-api-key": key}).status_code


def configured(folder, **settings):
    (folder / "weir.yaml").write_text(json.dumps(settings))
    return "--config", folder / "weir.yaml"


def slowly(turn):
    time.sleep(0.3)
    answer(turn)


def test_in_overload_the_figures_are_those_of_the_log(page, tmp_path):
    log, release = tmp_path / "log.jsonl", threading.Event()
    tenants = {"search": {"api_keys": ["s"]}, MARKUP: {"api_keys": ["x"]}}
    flags = configured(tmp_path, slo="ttft=900ms", models={"strict": {"slo": "ttft=100ms"}}, tenants=tenants)
    flags += "--request-log", log, "--policy", "least-inflight", "--max-inflight", 1, "--max-queue", 0
    with ScriptedReplica(["m", "strict"]) as replica, gateway(*flags, backends=[replica.url]) as weir:
        page.goto(f"{weir.url}/dashboard")
        replica.next(slowly, slowly, stream(ROLE, token("a"), lambda: time.sleep(0.2), then=reset))
        for model in "strict", "strict", "m", "m", "m":
            assert ask(weir, model, "s") == 200
        assert ask(weir, key="s", stream=False) == 200
        replica.next(lambda turn: (release.wait(), answer(turn)))
        with ThreadPoolExecutor() as pool:
            held = pool.submit(ask, weir, key="s")
            weir.wait_for(lambda: len(replica.received) == 7)
            refused = [ask(weir, key=key) for key in "xxxxxxss"]
            release.set()
        assert (held.result(), set(refused)) == (200, {503})
        assert [ask(weir), ask(weir, "absent", "s")] == [401, 404]

        shown = check_against_log(page, log, 17)
        assert shown["Refused", "queue_full", MARKUP] == 6
        assert {kind for kind, *_ in shown} == {"Refused", "Failed", "Late", "Caller's error"}
        for words in "the gateway's queue was full", "its API key is not valid", "Answers not streamed: 1.":
            expect(page.locator("#reasons")).to_contain_text(words)
        for words in "queue_full (the gateway's queue was full)", "Next: ":
            expect(page.locator("#diagnosis")).to_contain_text(words)
        expect(page.locator("#diagnosis code")).to_contain_text("weir ")
        assert page.locator("img").count() == 0


def test_each_model_and_class_is_coloured_by_its_own_slo_and_an_outage_is_red(page, tmp_path):
    flags = configured(
        tmp_path,
        slo="ttft=100ms",
        policy="least-inflight",
        models={"patient": {"slo": "ttft=20s"}},
        classes={"batch": {"slo": "ttft=25s"}},
        tenants={"a": {"api_keys": ["a"]}, "b": {"api_keys": ["b"], "class": "batch"}},
    )
    with (
        ScriptedReplica(["m"]) as one,
        ScriptedReplica(["patient"]) as two,
        gateway(*flags, backends=[one.url, two.url]) as weir,
    ):
        page.goto(f"{weir.url}/dashboard")
        one.default = two.default = slowly
        assert [ask(weir, "m", "a"), ask(weir, "m", "b"), ask(weir, "patient", "a")] == [200] * 3
        rows = page.locator("#models tbody tr")
        expect(rows.locator(".dot")).to_have_text(["Missing its SLO", "Meeting its SLO", "Meeting its SLO"])
        expect(rows.locator("[data-label='TTFT p95'] span")).to_have_class(["bad", "good", "good"])
        names = [row["Model"] for row in table(page, "#models")]
        assert names == ["m\nTTFT 100 ms", "m · class batch\nTTFT 25 s", "patient\nTTFT 20 s"]
        assert page.locator("#tiles .good, #tiles .bad, #ttft .limit").count() == 0

        two.kill()
        expect(rows.first.locator(".dot.bad")).to_have_text("No live replica")
        expect(rows.first).to_contain_text("patient")
        assert rows.first.locator(".good").count() == 0


def test_no_slo_a_rejected_reload_a_drain_and_stale_data_are_each_said(page, tmp_path):
    release = threading.Event()
    with ScriptedReplica() as replica, gateway(*configured(tmp_path), backends=[replica.url]) as weir:
        assert f"its dashboard is at {weir.url}/dashboard" in weir.output()
        page.goto(f"{weir.url}/dashboard")
        assert ask(weir) == 200
        expect(page.locator("#models")).to_contain_text("Answering; no SLO")
        expect(page.locator("#notices")).to_contain_text("No SLO is set")
        assert page.locator("#models .good, #tiles .good").count() == 0

        configured(tmp_path, max_inflght=1)
        expect(page.locator("#notices p", has_text="reload was rejected")).to_contain_text("max_inflght")

        weir.signal(signal.SIGSTOP)
        expect(page.locator("#link")).to_contain_text("does not answer; this data is")
        expect(page.locator("main")).to_have_class("stale")
        weir.signal(signal.SIGCONT)
        expect(page.get_by_role("status")).to_have_text("live")

        replica.next(lambda turn: (release.wait(), answer(turn)))
        with ThreadPoolExecutor() as pool:
            pool.submit(ask, weir)
            try:
                weir.wait_for(lambda: len(replica.received) == 2)
                weir.signal(signal.SIGTERM)
                expect(page.get_by_role("status")).to_have_text("draining")
            finally:
                release.set()


def test_the_hint_starts_an_experiment_and_an_earlier_promotion_stays_in_view(page):
    with ScriptedReplica() as replica, gateway("--admin-key", "KEY", backends=[replica.url]) as weir:
        page.goto(f"{weir.url}/dashboard")
        expect(page.get_by_label("Admin key")).to_be_focused()
        page.keyboard.type("KEY\n")
        started = run_weir(*page.locator("#experiment code").inner_text().split()[1:], "--json")
        first = json.loads(started.stdout)["id"]
        later = {"name": "later", "arms": ["lmetric", "slack"]}
        for path, body in ("/latest/promote", {"arm": "round-robin"}), ("", later), ("/latest/stop", None):
            weir.http.post(f"/admin/experiments{path}", json=body, headers={"x-api-key": "KEY"}).raise_for_status()
        expect(page.locator("#experiment h2")).to_contain_text("later stopped")
        for part in "#facts", "#in-force":
            expect(page.locator(part)).to_contain_text(f"arm round-robin of experiment {first} (promoted)")
        expect(page.locator("#in-force")).to_contain_text("where the policy is slack")


def test_with_no_data_it_says_what_is_missing(page):
    with ScriptedReplica() as replica:
        replica.pages["/v1/models"] = (503, b"")
        with gateway(backends=[replica.url], ready=False) as weir:
            page.set_viewport_size({"width": 320, "height": 800})
            assert page.goto(f"{weir.url}/dashboard").status == 200
            expect(page.locator("#models")).to_contain_text("No replica has listed a model")
            expect(page.locator("#diagnosis")).to_contain_text("No live replica serves any model")
            expect(page.locator("#ttft")).to_contain_text("No streamed answers")
            expect(page.locator("#experiment")).to_contain_text("Starting one needs an admin key")
            assert not any(word in page.locator("main").inner_html() for word in ("NaN", "undefined", "null"))
            assert page.evaluate(OFF_SCREEN) == []


@pytest.fixture
def crowded(page):
    """A real snapshot with its replica 50 times over, under long names. What a test changes in it is then served."""
    flags = "--slo", "ttft=20s", "--experiment", "round-robin,slack"
    with ScriptedReplica([LONG]) as replica, gateway(*flags, backends=[replica.url]) as weir:
        assert [ask(weir, LONG), ask(weir, "absent")] == [200, 404]
        data = weir.wait_for(lambda: (seen := weir.http.get("/admin/dashboard").json())["reasons"] and seen)
        data["replicas"] = [data["replicas"][0] | {"name": f"http://{LONG}-{number}:8000"} for number in range(50)]
        data["reasons"][0]["tenants"] = [[LONG, 1]]
        data["experiment"]["arms"][0]["name"] = LONG
        data["background_errors"] = [{"task": "trend", "count": 3, "error": MARKUP, "time": data["time"] - 4}]
        page.route("**/admin/dashboard", lambda route: route.fulfill(json=data))
        page.goto(f"{weir.url}/dashboard")
        expect(page.locator("#replicas tbody tr")).to_have_count(50)
        yield data


def test_a_crowded_page_fits_any_window_paper_and_the_dark(page, crowded):
    expect(page.locator("#notices")).to_have_text(f"Task trend failed 3 times, last 4 s ago. {MARKUP}")
    for width in 320, 600, 870, 1280:
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OFF_SCREEN) == [], width
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("color", "rgb(229, 235, 241)")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 718, "height": 800})
    expect(page.locator("body")).to_have_css("color", "rgb(22, 32, 43)")
    expect(page.locator("html")).to_have_css("color-scheme", "light")
    assert page.evaluate(OFF_SCREEN) == []
    assert page.locator("#replicas .scrolls").evaluate("box => box.scrollHeight == box.clientHeight")


def test_updates_keep_scroll_focus_and_selection_and_the_keyboard_reaches_all(page, crowded):
    box = page.locator("#replicas .scrolls")
    for _ in range(2):
        page.keyboard.press("Tab")
    page.keyboard.press("ArrowLeft")
    expect(page.locator("#goodput line.zero")).to_have_count(1)
    for _ in range(4):
        page.keyboard.press("Tab")
    expect(box).to_be_focused()

    box.evaluate("box => box.scrollTo(0, 300)")
    page.locator("#diagnosis .finding").evaluate("node => getSelection().selectAllChildren(node)")
    place = "box => [box.scrollTop, scrollY, String(getSelection()), document.activeElement == box]"
    before = box.evaluate(place)
    assert all(before)
    crowded["diagnosis"]["finding"], crowded["replicas"][9]["inflight"] = "Something new.", 77
    expect(box).to_contain_text("77")
    assert box.evaluate(place) == before
    expect(page.locator("#diagnosis.held")).to_be_visible()
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#diagnosis")).to_contain_text("Something new.")
