from hypothesis import given
from hypothesis import strategies as st

from gateway.core.prefix import PrefixHasher, PrefixIndex


def test_chains_agree_as_far_as_prompts_do():
    one, other = (PrefixHasher().chain(b"m", b"a" * 1024 + tail * 600) for tail in (b"x", b"y"))
    assert len(one) == 4
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, True, False, False]


def test_scope_and_key_keep_chains_apart():
    chains = [PrefixHasher(key).chain(scope, b"text") for key in (b"k", b"l") for scope in (b"m", b"n")]
    assert len({chain[0] for chain in chains}) == 4


def test_the_least_recently_used_is_forgotten():
    index = PrefixIndex(600)
    for blocks in ([1, 2, 3], [4, 5, 6], [1, 2], [7, 8]):
        index.add(blocks, 100)
    assert [index.match(blocks) for blocks in ([1, 2, 3], [4, 5, 6], [7, 8, 9])] == [2, 0, 2]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=12), max_size=60), st.integers(0, 40))
def test_the_index_is_bounded_and_holds_no_tail_without_its_head(prompts, room):
    index = PrefixIndex(room * 100)
    chains = [[hash(tuple(prompt[: end + 1])) for end in range(len(prompt))] for prompt in prompts]
    for chain in chains:
        index.add(chain, 100)
        assert len(index) <= room
    for chain in chains:
        matched = index.match(chain)
        assert [index.match([block]) for block in chain] == [1] * matched + [0] * (len(chain) - matched)


def test_hashes_stay_those_of_the_release():
    """Gateways of two releases exchange them, and logs keep them."""
    assert PrefixHasher().chain(b"m", b"abcd", 2) == [270901098515254, 36114999989768]


def test_its_room_is_counted_in_blocks_of_the_mean_size():
    index = PrefixIndex(1600)
    index.add(range(500), 1)  # a block counts as 16 tokens at least
    assert len(index) == 100
    index = PrefixIndex(1000)
    index.add([1, 2, 3], 100)
    index.add([4, 5], 300)  # a mean of 200
    assert len(index) == 5
    index.add([6], 200)
    assert [index.match(blocks) for blocks in ([1, 2, 3], [4, 5], [6])] == [0, 2, 1]


def test_it_forgets_a_thirty_second_at_a_time():
    index = PrefixIndex(6400)
    for block in range(65):
        index.add([block], 100)
    assert (len(index), index.match([1]), index.match([2])) == (63, 0, 1)
