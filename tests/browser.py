"""Chromium on the dashboard, and what the page shows beside what the request log says."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager
from math import ceil

import pytest

from tests.processes import wait_for

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
_ROWS = """rows => rows.map(row => Object.fromEntries([...row.cells].map(c => [c.dataset.label, c.innerText])))"""
_KINDS = {"refused": "Refused", "failed": "Failed", "invalid": "Caller's error"}


def expect(locator):
    from playwright import sync_api  # only the dev extra has it

    sync_api.expect.set_options(timeout=90_000)
    return sync_api.expect(locator)


@contextmanager
def browser_page():
    """It has `fetched`, the URLs that it asked for. A script's error or a broken content policy fails the test."""
    from playwright import sync_api

    with sync_api.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        faults, page.fetched = [], set()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Content Security" in message.text and faults.append(message))
        page.on("request", lambda request: page.fetched.add(request.url))
        yield page
        assert not faults


def table(page, section):
    return page.locator(f"{section} tbody tr").evaluate_all(_ROWS)


def check_against_log(page, log, count):
    """The log has `count` rows, all of the last 30 seconds. They are judged here, by limits on TTFT in ms alone."""
    wait_for(lambda: log.read_text().count("\n") == count, what=f"{count} rows")
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    offered = [row for row in rows if row["outcome"] != "invalid"]
    for row in rows:
        limit = float(row["slo"].removeprefix("ttft=").removesuffix("ms"))
        late = row["outcome"] == "ok" and (row.get("ttft_ms") or 0) > limit
        row["why"] = ("Late", "ttft") if late else (_KINDS.get(row["outcome"]), row.get("reason"))
    good = [row for row in offered if row["why"] == (None, None)]
    wanted = Counter((*row["why"], row.get("tenant") or "no tenant") for row in rows if row not in good)

    def reasons():
        shown = Counter()
        for row in table(page, "#reasons"):
            words = row["By tenant"].split("\n")
            tenants = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            assert sum(tenants.values()) == int(row["Requests"])
            why = row["Why"].partition(":")[0], row["Why"].split()[-1]
            shown.update({(*why, tenant): requests for tenant, requests in tenants.items()})
        return shown

    def counted():
        return sum(int(row["Good in 5 min"].split()[-1]) for row in table(page, "#models"))

    wait_for(lambda: counted() >= len(offered) and reasons().total() >= wanted.total(), what="the page to catch up")
    models, tiles = table(page, "#models"), page.locator("#tiles").inner_text()
    assert reasons() == wanted
    assert f"Attainment\n\n{len(good) / len(offered):.1%}" in tiles
    for shown in models:
        name = shown["Model"].split("\n")[0].replace("Refused before a model was read", "")
        own = [row for row in offered if (row.get("model") or "") == name]
        met = sum(row in good for row in own)
        assert (shown["Good in 5 min"], shown["Attainment"]) == (f"{met} of {len(own)}", f"{met / len(own):.1%}")
        if ttfts := sorted(row["ttft_ms"] for row in own if row["outcome"] == "ok" and row.get("ttft_ms")):
            value, unit = shown["TTFT p95"].split()
            p95 = ttfts[ceil(0.95 * len(ttfts)) - 1]
            assert float(value) * (1000 if unit == "s" else 1) == pytest.approx(p95, rel=0.06)  # two digits are shown
    return wanted
