import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gateway.config.reader import ConfigSource, read_config
from gateway.config.schema import Config
from gateway.core.errors import InputError
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo
from gateway.proxy.limits import Limits

FULL = """\
backends:
  - http://a:8000/v1
  - url: dns+http://b:8000
    api_key: ${REPLICA_KEY}
    ranks: auto
backend_api_key: shared
slo: ttft=1s,tpot=50ms
shedding: size-blind
session_table: 500
stall_timeout: 1m
limits: {max_body_bytes: 2MiB, max_queued_bytes: 1GB}
models:
  big: {slo: {ttft: 5s}}
classes:
  batch: {priority: 10, slo: none, queue_timeout: 5m}
  plain:
tenants:
  acme:
    api_keys: acme-key
    class: batch
    models: [big]
    tokens_per_minute: 1e6
    cache_salt: any/text
"""


@pytest.fixture
def read(tmp_path):
    def read(content, **flags):
        source = ConfigSource(tmp_path / "weir.yaml", flags)
        return source.parse(content if isinstance(content, bytes) else content.encode())

    return read


@pytest.fixture(autouse=True)
def replica_key(monkeypatch):
    monkeypatch.setenv("REPLICA_KEY", "own: #key\n")


def test_no_settings_give_the_parts_their_own_defaults():
    assert (Config().settings(), Config().proxy_limits(), Config().host) == (Settings(), Limits(), "127.0.0.1")


def test_each_part_gets_its_settings(read):
    config = read(FULL)
    assert config.settings() == Settings(
        slo=Slo(ttft=1, tpot=0.05),
        model_slos={"big": Slo(ttft=5)},
        classes={"batch": ServiceClass(Slo(), 10, 300), "plain": ServiceClass()},
        shedding="size-blind",
        max_queued_bytes=10**9,
        session_table=500,
    )
    assert config.proxy_limits() == Limits(max_body_bytes=2 << 20, stall_timeout=60)
    sources = [config.source(entry) for entry in config.backends]
    assert [(s.backend.name, s.backend.api_key, s.ranks) for s in sources] == [
        ("http://a:8000", "shared", 1),
        ("dns+http://b:8000", "own: #key", "auto"),
    ]
    acme = config.callers()[-1]
    assert (acme.keys, acme.service_class, acme.models, acme.tokens_per_minute) == (
        ("acme-key",),
        "batch",
        {"big"},
        1e6,
    )
    assert acme.cache_salt.isalnum()


@pytest.mark.parametrize(
    "saved",
    [FULL.encode("utf-8-sig"), FULL.replace("\n", "\r\n"), f"---\n{FULL}...\n", FULL.replace("\n", "  \n\n").strip()],
)
def test_the_way_a_file_was_saved_changes_nothing(read, saved):
    assert read(saved) == read(FULL)


def test_flags_override_the_file_key_by_key(read):
    config = read("port: 1\nmax_queue: 5\nexperiment: {arms: [slack, lmetric]}", port=2, experiment={"slice": "5s"})
    assert (config.port, config.max_queue, config.experiment.slice, len(config.experiment.arms)) == (2, 5, 5, 2)


def test_text_that_looks_like_another_type_keeps_its_spelling(read):
    config = read("tenants:\n  no: {api_keys: [0123, 1e3], models: [1.10, 2024-01-01]}")
    assert (config.tenants["no"].api_keys, config.tenants["no"].models) == (("0123", "1e3"), ("1.10", "2024-01-01"))


def test_variables(read, monkeypatch):
    monkeypatch.setenv("PORT", "81")
    config = read("port: ${PORT:-82}\nmax_queue: ${UNSET:-7}\nadmin_key: ${UNSET:-}\napi_keys: a$b$${c}")
    assert (config.port, config.max_queue, config.admin_key, config.api_keys) == (81, 7, None, ("a$b${c}",))


def test_tenants_can_share_settings_by_anchor(read):
    config = read("tenants:\n  a: &a {api_keys: x, share: 3}\n  b: {api_keys: y, <<: *a}")
    assert (config.tenants["b"].api_keys, config.tenants["b"].share) == (("y",), 3)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("port: 1\nmax_inflght: 3", "line 2: max_inflght: unknown key; did you mean max_inflight?"),
        ("max-queue: 3", "did you mean max_queue?"),
        ("tenants:\n  a:\n    api_keys: k\n    rpm: 3", "line 4: tenants.a.rpm: unknown key; use one of: api_keys,"),
        ("policy: round_robin", "policy: unknown policy 'round_robin'; did you mean round-robin?"),
        ("slo: {ttft: 500}", "slo: SLO limit ttft: '500' is not a duration"),
        ("models: {m: {slo: [1s]}}", "models.m.slo: write it as ttft=1s"),
        ("session_table: 0", "session_table: must be greater than or equal to 1"),
        ("max_inflight: 0", "max_inflight: must be greater than or equal to 1"),
        ("max_inflight: many", "max_inflight: write a whole number"),
        ("stall_timeout: 0s", "stall_timeout: must be greater than 0"),
        ("shedding: blind", "shedding: must be 'goodput', 'size-blind' or 'none'"),
        ("limits: {max_body_bytes: big}", "limits.max_body_bytes: write a size, such as 64MiB"),
        ("backends:\n- http://a\n- ftp://b", "line 3: backends[1]: 'ftp://b' is not an http or https URL"),
        ("backends: [{url: 'https://a', ca_file: /no/such.pem}]", "cannot load certificates from /no/such.pem"),
        ("tenants: {a: }", "tenants.a.api_keys: this is required"),
        ("tenants: {a: {api_keys: k, class: bach}}\nclasses: {batch: }", "tenants.a.class: there is no class 'bach'"),
        ("tenants: {a: {api_keys: k}, b: {api_keys: k}}", "tenants.b.api_keys: the same key is in tenants.a"),
        ("api_keys: k\nadmin_key: k", "admin_key: the same key is in api_keys"),
        ("api_keys:\n- ${UNSET:-}", "api_keys[0]: the key is empty"),
        ("admin_key: ${UNSET}", "line 1: admin_key: the environment variable UNSET is unset or empty"),
        ("admin_key: ${UN SET}", "write a variable as ${NAME}"),
        ("api_keys: [${KEY}]", 'put quotes around "${NAME}"'),
        ("admin_key: !ENV KEY", "write a variable as ${NAME}"),
        ("redis: localhost:6379", "redis: write it as redis://HOST:PORT"),
        ("redis: redis://host?no_such=option", "redis: write it as"),
        ("port: 1\nport: 2", "line 2: port: already set on line 1"),
        ("limits:\n\tmax_attempts: 1", "use spaces, not tabs"),
        ("host: a\nport:\xa01", "line 2: a no-break space"),
        ("```yaml\nport: 1\n```", "remove the Markdown fence"),
        ("version: 2\nnew_key: 1", "version: this weir reads version 1, not 2; upgrade weir"),
        ("# nothing", "the file is empty"),
        ("- http://a", "must hold `key: value` lines"),
        ("port: 1".encode("utf-16"), "save it as UTF-8"),
        pytest.param(BOMB, "check the aliases", id="aliases"),
        pytest.param("a: &a [*a]", "check the aliases", id="cycle"),
        pytest.param("a: " + "[" * 5000, "levels deep", id="deep"),
        pytest.param("#" * 2**21, "at most 1 MiB", id="large"),
    ],
)
def test_an_error_names_the_place_and_the_fix(read, content, message):
    with pytest.raises(InputError) as refused:
        read(content)
    assert message in str(refused.value)
    assert "weir.yaml: " in str(refused.value)
    assert "\n" not in str(refused.value)


def test_all_errors_are_shown_at_once_and_a_flag_is_named_as_one(read):
    with pytest.raises(InputError) as refused:
        read("port: x\nmax_queue: y", backends=("ftp://a",), experiment={"slice": "long"})
    places = ("line 1: port", "line 2: max_queue", "--backend: ", "--slice: ")
    assert all(place in str(refused.value) for place in places)
    with pytest.raises(InputError, match="--experiment: give either arms"):
        read("port: 1", backends=("http://a",), experiment={"slice": "5s"})


@pytest.mark.parametrize(
    "content",
    [
        "admin_key: hunter2: x",
        "admin_key: [hunter2]",
        "admin_key: *hunter2",
        "admin_key: !hunter2",
        'admin_key: "hunter2',
        "admin_key: hunter2é",
        "api_keys: {hunter2: acme}",
        "admin_kye: hunter2",
        "redis: rdis://:hunter2@host",
        "tenants: {a: {api_keys: hunter2}, b: {api_keys: hunter2}}",
    ],
)
def test_no_error_repeats_a_secret(read, content):
    with pytest.raises(InputError) as refused:
        read(content)
    assert "hunter2" not in str(refused.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"absent\.yaml: cannot read"):
        read_config(tmp_path / "absent.yaml")


EDITS = st.tuples(st.integers(0, len(FULL)), st.integers(0, 12), st.text("[]{}:-&*<!$?,'\"\n\t ~0é\0", max_size=4))


@settings(suppress_health_check=list(HealthCheck), deadline=None)
@given(st.lists(EDITS, min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(read, edits):
    text = FULL
    for start, length, insert in edits:
        text = text[:start] + insert + text[start + length :]
    try:
        config = read(text)
    except InputError as error:
        assert "weir.yaml: " in str(error)
    else:
        assert all(config.source(entry).backend.url.startswith("http") for entry in config.backends)
