from pathlib import Path

import pytest

from gateway.config.reader import ConfigSource
from gateway.core.errors import InputError


def parse(text):
    return ConfigSource(Path("weir.yaml")).parse_for_serving(text.encode())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("pools: {stable: {backends: a}}\nmodels: {m: {pools: stabel}}", "did you mean stable"),
        ("backends: a\nmodels: {m: {overflow: [out]}}", "models.m.overflow: there is no pool 'out'"),
        ("backends: a\nmodels: {m: {pools: {default: 0}}}", "leads nowhere"),
        ("backends: a\nmodels: {m: {aliases: x}, n: {aliases: x}}", "also in models.m.aliases"),
        ("backends: a\nmodels: {m: {aliases: n}, n: {}}", "also in models.n"),
        ("backends: a\npools: {p: {backends: 'http://a/v1'}}", "also in the pool default"),
        ("backends: a\npools: {p: {}}", "the pool is empty"),
        ("pools: {p: {backends: a, apis: chat}}", "external"),
        ("pools: {p: {backends: a, external: true}}\nmodels: {m: {aliases: x}}", "list its `pools`"),
        ("pools: {'a b': {backends: a}}", "travels in a header"),
    ],
)
def test_a_name_that_leads_nowhere_is_an_error(text, error):
    with pytest.raises(InputError, match=error):
        parse(text)


def test_a_provider_may_be_in_a_pool_for_each_of_its_models_and_never_gets_the_fleets_key():
    pools = "pools: {p: {backends: a, external: true, model: x}, q: {backends: a, external: true, model: y}}"
    providers = parse(f"backend_api_key: fleet\n{pools}").providers()
    assert {name: backend.api_key for name, backend in providers.items()} == {"http://a#p": None, "http://a#q": None}
