import pytest

from gateway.config.reader import ConfigSource
from gateway.core.errors import InputError
from tests.proxy.rig import CHAT, HELLO, STREAM
from tests.scripted import status

APP = "https://app.example.com"
ASKING = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}


def granted(response):
    return {name[15:]: value for name, value in response.headers.items() if name.startswith("access-control-")}


def test_a_listed_origin_may_ask_without_a_key_and_read_every_answer(start):
    rig = start(api_keys=["k"], cors_origins=["https://App.example.com:443/"])
    preflight = rig.http.options(CHAT, headers=ASKING | {"origin": APP})
    assert (preflight.status_code, rig.received) == (200, [])
    assert granted(preflight)["allow-methods"] == "POST"
    assert granted(preflight)["allow-headers"] == "authorization,x-stainless-os"
    keyed = {"origin": APP, "authorization": "Bearer k"}
    answers = [
        rig.http.post(CHAT, json=HELLO, headers=keyed),
        rig.http.post(CHAT, json=STREAM, headers=keyed),
        rig.http.get("/v1/models", headers=keyed),
        rig.http.post(CHAT, content=b"{", headers=keyed),
        rig.http.post(CHAT, json=HELLO, headers=ASKING | {"origin": APP}),
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 400, 401]
    for answer in (preflight, *answers):
        assert (granted(answer)["allow-origin"], answer.headers["vary"]) == (APP, "origin")
        assert {"x-request-id", "retry-after", "x-weir-replica"} <= set(granted(answer)["expose-headers"].split(", "))


@pytest.mark.parametrize("origins", [[], [APP]])
def test_other_origins_and_admin_routes_get_nothing_whatever_the_replica_allows(start, origins):
    rig = start(status(200, {}, access_control_allow_origin="*"), cors_origins=origins)
    other = ASKING | {"origin": APP + ".example.net"}
    assert granted(rig.http.post(CHAT, json=HELLO, headers=other)) == {}
    refused = rig.http.options(CHAT, headers=other)
    assert (refused.status_code, granted(refused)) == (405, {})
    for method in ("GET", "OPTIONS"):
        assert granted(rig.http.request(method, "/admin/status", headers=ASKING | {"origin": APP})) == {}


@pytest.mark.parametrize("origin", ["app.example.com", APP + "/chat", "https://*.example.com", "null"])
def test_what_no_browser_would_send_is_refused(origin):
    source = ConfigSource(None, {"cors_origins": [origin]})
    with pytest.raises(InputError, match="write an origin as"):
        source.parse(source.read())
