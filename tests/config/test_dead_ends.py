import pytest

from gateway.config.dead_ends import dead_ends
from gateway.config.schema import Config
from tests.processes import gateway
from tests.scripted import ScriptedReplica

POOLS = {"a": {"backends": "http://a"}, "b": {"backends": "http://b"}}
SERVED = {"a": ["Llama"], "b": ["llama-fp8"]}
RENAMED = POOLS | {"b": POOLS["b"] | {"model": "llama-fp8"}}


def tenant(*models):
    return {"tenants": {"t": {"api_keys": "k", "models": models}}}


def found(served=SERVED, **config):
    return [end.found for end in dead_ends(Config.model_validate({"pools": POOLS} | config), served)]


@pytest.mark.parametrize(
    ("config", "place", "fix"),
    [
        ({"models": {"Lama": {"slo": "ttft=1s"}}}, "models.Lama:", "Llama"),
        ({"models": {"llama": {"aliases": "gpt"}}}, "models.llama, and so its aliases:", "Llama"),
        ({"models": {"Llama": {"pools": ["a", "b"]}}}, "models.Llama.pools: the pool b", "llama-fp8"),
        ({"models": {"Llama": {"overflow": "b"}}}, "models.Llama.overflow: the pool b", "llama-fp8"),
        ({"pools": POOLS | {"b": POOLS["b"] | {"model": "llama-f8"}}}, "pools.b.model:", "llama-fp8"),
        (tenant("Llama", "gtp-4o") | {"models": {"Llama": {"aliases": "gpt-4o"}}}, "tenants.t.models:", "gpt-4o"),
    ],
)
def test_each_name_that_leads_nowhere_is_found_once(config, place, fix):
    (end,) = found(**config)
    assert end.startswith(place) and end.endswith(f"did you mean {fix}?")


def test_aliases_adapters_and_pools_own_names_lead_somewhere():
    models = {"Llama": {"pools": ["a", "b"], "aliases": ["gpt", "claude-*"], "adapters": "sql-*"}}
    assert found(pools=RENAMED, models=models, **tenant("Llama", "gpt", "claude-x", "sql-1")) == []


def test_nothing_is_said_of_what_a_silent_pool_may_serve():
    assert found({"a": ["Llama"]}, models={"qwen": {}, "phi": {"pools": "b"}}, **tenant("gemma")) == []


def test_the_gateway_warns(tmp_path):
    (tmp_path / "weir.yaml").write_text("models: {lama: {slo: ttft=1s}}")
    with (
        ScriptedReplica(["llama"]) as replica,
        gateway("--config", tmp_path / "weir.yaml", backends=[replica.url]) as weir,
    ):
        weir.wait_for(lambda: "models.lama: no replica serves 'lama'; did you mean llama?" in weir.output())
