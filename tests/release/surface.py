"""What a program sees of a running gateway and of the commands: statuses, headers, JSON fields and metrics."""

import json
from contextlib import contextmanager
from pathlib import Path

import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.processes import gateway, run_weir, sim
from tests.sizing.configs import DENSE

STORED = Path(__file__).with_name("stored")
ADMIN, TENANT, PLAIN = ({"authorization": f"Bearer {name}-key"} for name in ("admin", "reports", "plain"))
CHAT = {"model": "llama", "messages": [{"role": "user", "content": "word " * 400}], "max_tokens": 4}
HEADERS = ("x-request-id", "x-weir-queue-ms", "x-weir-replica", "retry-after", "www-authenticate", "allow")


def fields(value, at=""):
    """The path of every key, as in `replicas[].url`."""
    if isinstance(value, list):
        return {path for each in value for path in fields(each, f"{at}[]")}
    if not isinstance(value, dict):
        return set()
    paths = {f"{at}.{key}".removeprefix("."): each for key, each in value.items()}
    return set(paths).union(*(fields(each, path) for path, each in paths.items()))


def facts(response):
    body = response.json() if "json" in response.headers.get("content-type", "") else None
    found = {f"status={response.status_code}", *(f"header={name}" for name in HEADERS if name in response.headers)}
    if isinstance(body, dict) and isinstance(error := body.get("error"), dict):
        found |= {f"error.{key}={error[key]}" for key in ("type", "code") if key in error}
    return found | fields(body)


@contextmanager
def configured(folder, redis=""):
    """The stored configuration, served in front of two of three simulated replicas."""
    trustme.CA().cert_pem.write_to_path(folder / "ca.pem")
    with sim("llama-8b-h100", "--model", "llama", replicas=3) as fleet:
        env = dict(zip(("FIRST", "SECOND"), fleet.urls[:2], strict=True), REDIS_URL=redis)
        env |= {"CA_FILE": str(folder / "ca.pem"), "REQUEST_LOG": str(folder / "requests.jsonl")}
        with gateway("--config", STORED / "weir.yaml", env=env) as weir:
            weir.replicas, weir.log = fleet.urls, folder / "requests.jsonl"
            yield weir


def chat(weir, headers=TENANT, **changes):
    return weir.http.post("/v1/chat/completions", json=CHAT | changes, headers=headers)


def of_clients(weir):
    get, post, slow = weir.http.get, weir.http.post, {"x-api-key": "slow-key"}
    chat(weir, slow)
    return {
        "chat": chat(weir),
        "chat stream": chat(weir, PLAIN, stream=True),
        "no key": chat(weir, {}),
        "no key, Anthropic": post("/v1/messages", json=CHAT),
        "forbidden model": chat(weir, model="other"),
        "unknown model": chat(weir, PLAIN, model="other"),
        "rate limit": chat(weir, slow),
        "bad JSON": post("/v1/completions", content=b"{", headers=PLAIN),
        "wrong method": get("/v1/completions", headers=PLAIN),
        **{f"GET {path}": get(path, headers=PLAIN) for path in ("/v1/models", "/v1/models/llama", "/health", "/ready")},
    }


def of_operators(weir):
    def call(route, body=None):
        return {route: weir.http.request(*route.split(), json=body, headers=ADMIN)}

    def dashboard_is_filled():
        chat(weir, PLAIN, stream=True)
        page = weir.http.get("/admin/dashboard", headers=ADMIN).json()
        return page["steps"] and page["recent"]

    weir.wait_for(dashboard_is_filled)
    seen = {"no admin key": weir.http.get("/admin/status")}
    for path in ("status", "replicas", "dashboard", "experiments", "experiments/latest", "experiments/absent"):
        seen |= call(f"GET /admin/{path}")
    seen |= call("GET /dashboard") | call("POST /admin/reload")
    for path in ("replicas", "replicas/drain", "replicas/resume", "replicas/remove"):
        seen |= call(f"POST /admin/{path}", {"url": weir.replicas[2]})
    seen |= call("POST /admin/experiments/latest/stop")
    seen |= call("POST /admin/experiments", {"arms": ["lmetric", "slack:max_inflight=8"], "slice": "1s"})
    return seen | call("POST /admin/experiments/latest/promote", {"arm": "slack"})


def of_metrics(weir):
    families = text_string_to_metric_families(weir.http.get("/metrics").text)
    return {
        f"metric {family.name}": {f"type={family.type}", *(label for each in family.samples for label in each.labels)}
        for family in families
        if family.name.startswith("weir_")
    }


def of_commands(weir, folder):
    (folder / "config.json").write_text(json.dumps(DENSE))
    commands = {
        "experiment status": ("--url", weir.url, "--admin-key", "admin-key"),
        "doctor": ("--backend", weir.replicas[0]),
        "size": (folder / "config.json", "--gpu", "h100"),
        "trace": (STORED / "bench",),
    }
    printed = {name: run_weir(*name.split(), *flags, "--json").stdout for name, flags in commands.items()}
    return {f"weir {name} --json": fields(json.loads(text)) for name, text in printed.items()}


def observe(folder):
    with configured(folder) as weir:
        responses = of_clients(weir)
        seen = of_metrics(weir)
        responses |= of_operators(weir)
        seen |= {name: facts(response) for name, response in responses.items()} | of_commands(weir, folder)
        weir.stop()
        return seen | {"request log": fields([json.loads(line) for line in weir.log.read_text().splitlines()])}
