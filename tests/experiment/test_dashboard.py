import pytest

from tests.browser import MARKUP, browser_page, expect
from tests.processes import gateway
from tests.scripted import ScriptedReplica

pytestmark = pytest.mark.services

KEY = "admin-secret"


def test_an_operator_logs_in_and_watches(uneven_fleet, traffic):
    flags = ["--experiment", "round-robin,least-inflight", "--slice", "1s", "--max-inflight", 4, "--max-queue", 0]
    with (
        browser_page() as page,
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
        expect(page.locator("#reasons")).to_contain_text("its first token came too late")
        assert "L" in page.locator("#ttft path").last.get_attribute("d")
        assert "NaN" not in page.locator("main").inner_html()
        page.locator("#goodput svg").hover()
        expect(page.locator("#ttft line.zero")).to_have_count(1)

        odd.kill()
        expect(page.locator("#replicas tr", has_text=MARKUP)).to_contain_text("down")
        assert weir.http.post("/v1/completions", json={"model": MARKUP, "prompt": "x"}).status_code == 503
        expect(page.locator("#reasons")).to_contain_text("no_replica")

        spec = {"name": MARKUP, "arms": [{"policy": "slack", "name": MARKUP}, "lmetric"]}
        for path, body in (("/latest/stop", None), ("", spec)):
            weir.http.post(f"/admin/experiments{path}", json=body, headers={"x-api-key": KEY}).raise_for_status()
        expect(page.locator("#experiment h2")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 0

        weir.kill()
        expect(page.get_by_role("status")).to_contain_text("does not answer")
        assert page.fetched == {f"{weir.url}/dashboard", f"{weir.url}/admin/dashboard"}
