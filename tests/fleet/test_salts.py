"""Warnings of a vLLM that ignores salts."""

import json

import pytest

from gateway.fleet.backend import parse_backend
from gateway.fleet.salts import salt_warning
from tests.processes import gateway, run_weir


@pytest.mark.parametrize(
    ("page", "words"),
    [
        ({"version": "0.26.0"}, "cache_salt on /v1/messages (before 0.27), /generative_scoring"),
        ({"version": "0.35.1.dev3"}, "cache_salt on /v2/embed"),
        ({}, "may ignore"),
        ({"version": "0.36.0"}, ""),
        ({"version": "0.1.0", "simulated": True}, ""),
    ],
)
async def test_each_release(a, page, words):
    a.pages["/version"] = 200, page
    warning = await salt_warning(parse_backend(a.url))
    assert words in warning and bool(warning) == bool(words)


def test_the_gateway_and_the_doctor_warn_of_a_salt_that_is_ignored(a, tmp_path):
    a.pages["/version"] = 200, {"version": "0.26.0"}
    config, warning = tmp_path / "weir.yaml", "vLLM 0.26 ignores tenants' cache_salt on /v1/messages"
    config.write_text(json.dumps({"backends": [a.url], "tenants": {"t": {"api_keys": "t", "cache_salt": "s"}}}))
    with gateway("--config", config) as weir:
        weir.wait_for(lambda: warning in weir.output())
    assert warning in run_weir("doctor", "--config", config, "--json").stdout
