import pytest

from gateway.core.durations import format_duration, parse_duration
from gateway.core.errors import InputError
from gateway.core.record import Record
from gateway.core.settings import ServiceClass, Settings
from gateway.core.slo import Slo

CHAT = Slo(ttft=1.0, tpot=0.05)


def record(**fields):
    return Record(arrival_s=0, **{"output_tokens": 11, **fields})


@pytest.mark.parametrize(
    ("text", "seconds"), [("50ms", 0.05), ("1.5 S", 1.5), ("1h30m", 5400), ("2min", 120), ("7", 7)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
    assert parse_duration(format_duration(seconds)) == seconds


@pytest.mark.parametrize("text", ["", "fast", "-1s", "1e9s", "nan", "5 parsecs", "1,5s"])
def test_bad_durations(text):
    with pytest.raises(InputError, match="not a duration"):
        parse_duration(text)


def test_an_slo_reads_back():
    slo = Slo.parse(" TTFT=1s, tpot=50ms,e2e=2m,")
    assert slo == Slo(1.0, 0.05, 120.0) == Slo.parse(str(slo))
    assert not Slo.parse("")


@pytest.mark.parametrize("text", ["ttft", "tpot=50", "ttft=0s", "p99=1s", "ttft=1s,ttft=2s"])
def test_bad_slos(text):
    with pytest.raises(InputError):
        Slo.parse(text)


@pytest.mark.parametrize(
    ("fields", "miss"),
    [
        ({"ttft_ms": 1000, "e2e_ms": 1500}, None),
        ({"ttft_ms": 1001, "e2e_ms": 1100}, "ttft"),
        ({"ttft_ms": 100, "e2e_ms": 610}, "tpot"),
        ({"ttft_ms": 100, "e2e_ms": 900, "output_tokens": 1}, None),
        ({"ttft_ms": 100, "e2e_ms": 610, "output_tokens": 22, "choices": 2}, "tpot"),
        ({"stream": False, "e2e_ms": 1500}, None),
        ({"stream": False, "e2e_ms": 1510}, "e2e"),
        ({"outcome": "refused"}, "refused"),
    ],
)
def test_what_is_good(fields, miss):
    assert CHAT.miss(record(**fields)) == miss


def test_an_e2e_limit_rules_a_whole_response():
    assert Slo(1.0, 0.05, 5.0).miss(record(stream=False, e2e_ms=4000)) is None


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"outcome": "failed"}, True),
        ({"outcome": "invalid"}, False),
        ({"outcome": "cancelled", "total_ms": 900}, False),
        ({"outcome": "cancelled", "total_ms": 1100}, True),
        ({"outcome": "cancelled", "total_ms": 9000, "ttft_ms": 200}, False),
    ],
)
def test_what_counts_as_offered(fields, counts):
    assert CHAT.counts(record(**fields)) is counts


def test_a_class_overrides_a_model_which_overrides_the_gateway():
    classes = {"batch": ServiceClass(slo=Slo()), "gold": ServiceClass(priority=-1)}
    settings = Settings(slo=CHAT, model_slos={"big": Slo(ttft=5.0)}, classes=classes)
    assert settings.slo_for("small", None) == CHAT
    assert settings.slo_for("big", "gold") == Slo(ttft=5.0)
    assert not settings.slo_for("big", "batch")


@pytest.mark.parametrize(
    ("seconds", "text"), [(0, "0s"), (0.0005, "0.5ms"), (0.05, "50ms"), (1, "1s"), (90.5, "90.5s")]
)
def test_durations_are_written_in_the_unit_that_suits_them(seconds, text):
    assert format_duration(seconds) == text


@pytest.mark.parametrize(("e2e_ms", "counts"), [(600, False), (610, True)])
def test_a_cancelled_stream_counts_once_it_is_behind_its_tpot_limit(e2e_ms, counts):
    record = Record(arrival_s=0.0, outcome="cancelled", ttft_ms=100, e2e_ms=e2e_ms, output_tokens=11)
    assert Slo(ttft=1.0, tpot=0.05).counts(record) is counts


def test_a_whole_response_has_its_ttft_and_a_tpot_for_each_later_token():
    assert [CHAT.whole_limit(tokens) for tokens in (0, 1, 2, 11)] == [1.0, 1.0, 1.05, 1.5]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("ms", "miss"), [(5000, None), (5001, "e2e")])
def test_an_e2e_limit_may_be_reached_but_not_passed(stream, ms, miss):
    slo = Slo(e2e=5.0)
    assert slo.miss(record(stream=stream, e2e_ms=ms)) == miss
    assert slo.counts(record(stream=stream, outcome="cancelled", total_ms=ms)) is bool(miss)
