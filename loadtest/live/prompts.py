"""Prompts of a given length that share a prefix exactly where their hashes do. No tokenizer is involved."""

from hashlib import shake_128

from loadtest.live.endpoint import Counting
from loadtest.workload.model import Arrival

# With a space before it, each is one token in the common vocabularies, and four bytes as a token of English is.
WORDS = (
    "ago air all and any are art bad big but can car day due end far few for get got had has her his how its job key "
    "law let lot low man may men new not now off old one our out own pay per put red run say see set the top try two "
    "use war was way who why yet you"
)
WORD_BYTES = 4
# For each of a word's three letters, a table from a random byte to that letter.
_LETTERS = [WORDS[place::WORD_BYTES].encode() * 4 for place in range(3)]


def words(picks: bytes) -> bytearray:
    """One word for each byte."""
    text = bytearray(b" ") * (WORD_BYTES * len(picks))
    for place, letters in enumerate(_LETTERS, 1):
        text[place::WORD_BYTES] = picks.translate(letters)
    return text


def prompt(request: Arrival, index: int, salt: bytes, counting: Counting) -> bytes:
    """A block's words follow from its hash and the salt. What the hashes do not cover belongs to `index` alone."""
    length = max(WORD_BYTES, round((request.input_tokens - counting.fixed) / counting.per_word * WORD_BYTES))
    count = -(-length // WORD_BYTES)
    block = min(count, max(1, round(request.block_tokens / counting.per_word)))
    hashes = request.hash_ids[: -(-count // block)]
    picks = b"".join([shake_128(b"%b block %d" % (salt, block_id)).digest(block) for block_id in hashes])
    if len(picks) < count:
        picks += shake_128(b"%b request %d" % (salt, index)).digest(count - len(picks))
    return bytes(words(picks)[:length])
