"""Inputs for the property tests. WEIR_FUZZ_EXAMPLES sets how many each test tries."""

import os

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

PROPERTY = settings(
    max_examples=int(os.environ.get("WEIR_FUZZ_EXAMPLES", 60)), deadline=None, suppress_health_check=list(HealthCheck)
)
# Random keys would miss every branch, so these are the ones that the parsers look for.
WORDS = st.sampled_from(
    """choices delta content text finish_reason usage prompt_tokens completion_tokens input_tokens output_tokens error
    code message type id item response content_block role image_url base64 message_delta response.completed
    response.failed response.output_item.added abort prompt_tokens_details cached_tokens include_usage
    continuous_usage_stats true m""".split()  # noqa: SIM905
)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | WORDS | st.text('"\\[]{},é', max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)


def cuts_of(length):
    return st.sets(st.integers(0, length), max_size=8).map(lambda cuts: sorted(cuts | {0, length}))


@st.composite
def damaged(draw, data):
    """With a few stretches removed or replaced."""
    filler = st.binary(max_size=3) | st.sampled_from(
        [b"\n", b"\n\n", b"\r\n", b'"', b"\\", b"{", b"]", b":", b"9" * 30]
    )
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(filler) + data[start + draw(st.integers(0, 12)) :]
    return data
