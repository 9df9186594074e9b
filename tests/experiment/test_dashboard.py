import shutil

import pytest

from tests.processes import gateway
from tests.scripted import ScriptedReplica

pytestmark = pytest.mark.services

KEY = "admin-secret"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"


@pytest.fixture(scope="module")
def playwright():
    from playwright import sync_api  # only the dev extra has it

    sync_api.expect.set_options(timeout=90_000)
    return sync_api


@pytest.fixture
def page(playwright):
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.faults, page.fetched = [], set()
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and page.faults.append(message))
        page.on("request", lambda request: page.fetched.add(request.url))
        yield page


def test_an_operator_logs_in_and_watches(page, playwright, uneven_fleet, traffic):
    expect = playwright.expect
    flags = ["--experiment", "round-robin,least-inflight", "--slice", "1s", "--max-inflight", 4, "--max-queue", 0]
    with (
        ScriptedReplica(models=[MARKUP]) as odd,
        gateway(*uneven_fleet, *flags, "--admin-key", KEY, backends=[odd.url]) as weir,
    ):
        assert page.goto(f"{weir.url}/dashboard").status == 401
        for key, answer in (("wrong", "That key is wrong."), (KEY, "3 of 3 usable")):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("Admin key").fill(key)
            page.get_by_role("button").click()
            expect(page.get_by_text(answer)).to_be_visible()

        with traffic(weir):
            expect(page.locator("#experiment")).to_contain_text("95% interval")
        expect(page.locator("#experiment tr")).to_contain_text(["Attainment", "round-robin", "least-inflight"])
        expect(page.locator("#ttft")).to_contain_text("SLO 500 ms")
        expect(page.locator("#misses")).to_contain_text("over the TTFT limit")
        assert "L" in page.locator("#ttft path").last.get_attribute("d")
        assert "NaN" not in page.locator("main").inner_html()
        page.locator("#goodput svg").hover()
        expect(page.locator("#ttft line.zero")).to_have_count(1)

        odd.kill()
        expect(page.locator("#replicas tr", has_text=MARKUP)).to_contain_text("down")
        assert weir.http.post("/v1/completions", json={"model": MARKUP, "prompt": "x"}).status_code == 503
        expect(page.locator("#refusals")).to_contain_text("no_replica")

        spec = {"name": MARKUP, "arms": [{"policy": "slack", "name": MARKUP}, "lmetric"]}
        for path, body in (("/latest/stop", None), ("", spec)):
            weir.http.post(f"/admin/experiments{path}", json=body, headers={"x-api-key": KEY}).raise_for_status()
        expect(page.locator("#experiment h2")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0

        weir.kill()
        expect(page.get_by_role("status")).to_contain_text("does not answer")
        assert page.fetched == {f"{weir.url}/dashboard", f"{weir.url}/admin/dashboard"}
        assert not page.faults


def test_without_a_key_it_opens_at_once_and_fits_a_phone(page, playwright):
    with ScriptedReplica() as replica, gateway(backends=[replica.url]) as weir:
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.goto(f"{weir.url}/dashboard").status == 200
        playwright.expect(page.locator("#experiment")).to_contain_text("None has run")
        assert "NaN" not in page.locator("main").inner_html()
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        assert not page.faults

        failure = {"task": "trend", "count": 3, "error": MARKUP, "time": 0}
        snapshot = weir.http.get("/admin/dashboard").json() | {"time": 4, "background_errors": [failure]}
        page.route("**/admin/dashboard", lambda route: route.fulfill(json=snapshot))
        playwright.expect(page.get_by_text("Task trend failed 3 times, last 4 s ago")).to_have_attribute(
            "title", MARKUP
        )
