import pytest

from gateway.core.errors import InputError
from gateway.fleet.backend import parse_backend


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("http://gpu:8000", "http://gpu:8000"),
        ("http://gpu:8000/", "http://gpu:8000"),
        ("http://gpu:8000/v1", "http://gpu:8000"),
        (" HTTP://GPU:8000/v1/ ", "http://gpu:8000"),
        ("gpu:8000", "http://gpu:8000"),
        ("http://my_vllm:80", "http://my_vllm"),
        ("https://gpu/team/llama/v1", "https://gpu/team/llama"),
        ("http://[::1]:8000/v1", "http://[::1]:8000"),
        ("dns+http://vllm.ns.svc.:8000", "dns+http://vllm.ns.svc.:8000"),
    ],
)
def test_spellings_of_a_url(text, name):
    assert parse_backend(text).name == name


@pytest.mark.parametrize(
    "text",
    ["", "http://", "ftp://gpu", "http://gpu:port", "http://gpu:70000", "http://a b", "http://a:1,http://b:2", "a..b"],
)
def test_what_is_no_url_is_refused_with_an_example(text):
    with pytest.raises(InputError, match="http://HOST:PORT"):
        parse_backend(text)


@pytest.mark.parametrize("text", ["http://user:hunter2@gpu", "http://gpu?key=hunter2"])
def test_a_secret_in_a_url_is_refused_and_not_repeated(text):
    with pytest.raises(InputError, match="--backend-api-key") as refused:
        parse_backend(text)
    assert "hunter2" not in str(refused.value)


def test_an_address_from_dns_keeps_the_name_for_tls_and_the_host_header():
    backend = parse_backend("dns+https://vllm:8443", api_key="hunter2").at("127.0.0.9")
    assert (backend.name, backend.server_name) == ("https://127.0.0.9:8443", "vllm")
    assert backend.headers == {"host": "vllm:8443", "authorization": "Bearer hunter2"}
    assert "hunter2" not in repr(backend)
