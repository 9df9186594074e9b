"""docs/configuration.md against the schema."""

import re
from pathlib import Path

import pytest

from gateway.config import pools, schema
from gateway.config.reader import ConfigSource
from gateway.serve import command

MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text()


def test_the_example_is_valid(monkeypatch):
    example = MANUAL.split("```yaml")[1].split("```")[0]
    for name in re.findall(r"\$\{(\w+)\}", example):
        monkeypatch.setenv(name, name.lower())
    config = ConfigSource(Path("weir.yaml")).parse_for_serving(example.encode())
    assert config.settings().slo_for("qwen-27b", None).ttft == 3


@pytest.mark.parametrize("section", [schema.Config, pools.BackendConfig, schema.ClassConfig, schema.TenantConfig])
def test_every_key_is_described(section):
    keys = [field.alias or name for name, field in section.model_fields.items()]
    assert [key for key in keys if f"`{key}`" not in MANUAL] == []


def test_the_page_on_the_gateway_has_every_limit():
    page = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    assert [key for key in schema.LimitsConfig.model_fields if f"`{key}`" not in page] == []


def test_the_page_on_pools_has_a_valid_example_and_every_key(monkeypatch):
    page = (Path(__file__).parents[2] / "docs/pools.md").read_text()
    monkeypatch.setenv("KEY", "key")
    assert ConfigSource(Path("weir.yaml")).parse_for_serving(page.split("```yaml")[1].split("```")[0].encode()).pools
    assert [
        key for key in pools.PoolConfig.model_fields | pools.ModelConfig.model_fields if f"`{key}`" not in page
    ] == []


def test_keys_marked_as_flags_are_flags():
    paragraph = MANUAL.split("These are also flags")[1].split("\n\n")[0]
    marked = {"--" + key.replace("_", "-") for key in re.findall(r"`(\w+)`", paragraph)}
    assert "--max-inflight" in marked
    assert marked <= {flag for option in command.params for flag in option.opts}
