import json

import pytest

from tests.browser import browser_page, check_against_log, expect, table
from tests.vllm.servers import CONTEXT, MODEL, REAL_VLLM
from tests.vllm.streams import CHAT, chat

pytestmark = [*REAL_VLLM, pytest.mark.services]


def test_the_dashboard_shows_what_the_log_says(pair, serve, tmp_path):
    tenants = {"search": {"api_keys": ["s"]}, "reports": {"api_keys": ["r"], "requests_per_minute": 1}}
    (tmp_path / "weir.yaml").write_text(json.dumps({"slo": "ttft=500ms", "tenants": tenants}))
    weir = serve(pair, "--config", tmp_path / "weir.yaml", "--policy", "round-robin")

    def ask(key, text="Count."):
        return weir.http.post(CHAT, json=chat(text, 4, stream=True), headers={"x-api-key": key}).status_code

    with browser_page() as page:
        page.goto(f"{weir.url}/dashboard")
        assert [ask(key) for key in "ssssssrrrx"] == [200] * 7 + [429, 429, 401]
        assert [ask("s", "word " * 3000), ask("s", "word " * 2 * CONTEXT)] == [200, 400]  # a prefill of 900 ms

        shown = check_against_log(page, tmp_path / "requests-0.jsonl", 12)
        assert shown["Refused", "request_rate_limit", "reports"] == 2
        assert shown["Late", "ttft", "search"] >= 1
        expect(page.locator("#models tr", has_text=MODEL)).to_contain_text("2 of 2 replicas live")
        replicas = {row["Replica"].split()[0]: (row["Health"], row["KV use"][-1]) for row in table(page, "#replicas")}
        assert replicas == {server.url: ("up", "%") for server in pair}
