"""Which session a request belongs to: the one its client names, or that of the earlier prompt which it continues.

Only whole prompts are remembered, so a head that many share joins nobody. Each is filed under its anchor, the block
before its last: a later prompt holds that block too, whereas the last is partial and will have grown.
"""

from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import chain, count, islice
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct
from xxhash import xxh3_64_hexdigest

from gateway.core.prefix import BLOCK_BYTES
from gateway.core.settings import SESSION_TABLE

MOST_ANCHORS = 4  # tried for one prompt
MOST_NEIGHBOURS = 4  # tried at one anchor: only its other continuations sort between a prompt and one that continues it
MOST_EDITS = 2  # a prompt that is continued in still more ways is a shared document
SIDE_RATIO = 4  # an unrelated prompt this many times smaller than its session's is a side request
MOST_STRAYS = 2  # prompts out of line that a cache key is forgiven
FORGIVEN = 0.25  # strays, for each prompt in line
ROOT = -1  # the anchor of a prompt of one block


class SessionName(NamedTuple):
    """What a client calls its session. Session ids are only as secret as these values and the blocks, so key both."""

    own: Hashable
    parent: Hashable | None = None
    cache_key: bool = False  # unrelated requests may share it


class Turn(NamedTuple):
    """The fields of `Request` that have these names."""

    session: str | None = None
    turn: int = 0
    parent: str | None = None
    named: bool = False


class _Seen(Struct, eq=False, gc=False):
    """A whole prompt."""

    turn: Turn
    scope: str  # the named session it came under, or else its tenant
    length: int  # in blocks
    first: int
    anchor: int
    last: int
    rest: bytes  # the last block's text, if that was at hand
    before: int | None  # `last` of the prompt that it continued
    beside: int | None = None  # for a side request, `last` of its session's latest prompt at the time
    continued: int = 0
    strays: float = 0.0


class _Anchor(Struct):
    start: int  # of the next block, in bytes
    only: _Seen | None  # None once a second prompt has ended here
    prompts: list[_Seen]  # in the order of their `rest`


_REST = attrgetter("rest")


class Sessions:
    def __init__(self, gateway: int = 0, capacity: int = SESSION_TABLE) -> None:
        """For `capacity` first turns and as many later ones, so that one-offs cannot push conversations out."""
        self._gateway, self._capacity, self._serial = gateway, capacity, count()
        self._openers: OrderedDict[tuple[str, int], _Seen] = OrderedDict()  # by scope and last block
        self._later: OrderedDict[tuple[str, int], _Seen] = OrderedDict()
        self._anchors: dict[str, dict[int, _Anchor]] = {}  # by scope
        self._latest: dict[str | None, _Seen] = {}  # by session
        self._shared_keys: OrderedDict[str, None] = OrderedDict()

    def __len__(self) -> int:
        """Prompts remembered."""
        return len(self._openers) + len(self._later)

    def resize(self, capacity: int) -> None:
        """The least recently used go."""
        self._capacity = capacity
        for table in (self._openers, self._later):
            while len(table) > capacity:
                self._forget(*next(iter(table)))
        while len(self._shared_keys) > capacity:
            self._shared_keys.popitem(last=False)

    def identify(
        self,
        tenant: str | None,
        blocks: Sequence[int],
        text: bytes = b"",
        name: SessionName | None = None,
        *,
        anew: bool = False,
    ) -> Turn:
        """Ask once for each request. Without the `text` behind `blocks`, a last block is taken on trust.

        With `anew`, a first prompt that was seen before begins another session, which gets what continues it.
        """
        if name and (session := named_session(tenant, name.own)) not in self._shared_keys:
            parent = None if name.parent is None else named_session(tenant, name.parent)
            if turn := self._named(Turn(session, 0, parent, True), blocks or [ROOT], text, name.cache_key):
                return turn
        if not blocks:
            return Turn(_id(self._gateway, next(self._serial)))
        scope = _scope_of(tenant)
        if same := self._recall(scope, blocks[-1]):
            if not anew or same.turn.turn:
                return same.turn
            self._forget(scope, same.last)
            return self._file(Turn(_id(self._gateway, next(self._serial))), scope, blocks, text, None).turn
        earlier = self._continued(scope, blocks, text)
        if earlier is None or earlier.continued > (MOST_EDITS if earlier.rest or earlier.turn.turn else 0):
            turn, earlier = Turn(self._new_id(scope, blocks)), None
        elif self._in_line(earlier):
            turn = Turn(earlier.turn.session, earlier.turn.turn + 1)
        else:  # what looked like an edit was a branch, and both go on
            turn = Turn(self._new_id(scope, blocks), earlier.turn.turn + 1)
        return self._file(turn, scope, blocks, text, earlier).turn

    def resume(self, session: str, blocks: Sequence[int]) -> Turn:
        """A turn whose history the replica has stored, so that `blocks` only tell it from a retry."""
        latest = self._latest.get(session)
        if same := self._recall(session, blocks[-1]):
            return same.turn
        turn = Turn(session, latest.turn.turn + 1, latest.turn.parent, True) if latest else Turn(session, 1, None, True)
        return self._file(turn, session, blocks, b"", latest).turn

    def learn(self, tenant: str | None, turn: Turn, blocks: Sequence[int]) -> None:
        """Another gateway has placed this request."""
        if not blocks or not turn.session:
            return
        scope = turn.session if turn.named else turn.parent or _scope_of(tenant)
        if not self._recall(scope, blocks[-1]):
            latest = self._latest.get(turn.session)
            self._file(turn, scope, blocks, b"", latest if latest and latest.turn.turn < turn.turn else None)

    def _named(self, opening: Turn, blocks: Sequence[int], text: bytes, cache_key: bool) -> Turn | None:
        """None once a cache key proves to be shared."""
        session = opening.session or ""
        if same := self._recall(session, blocks[-1]):
            return same.turn
        if not (latest := self._latest.get(session)):
            return self._file(opening, session, blocks, text, None).turn
        earlier = self._continued(session, blocks, text)
        strays = max(latest.strays - FORGIVEN, 0.0) if earlier and self._in_line(earlier) else latest.strays + 1
        if cache_key and strays > MOST_STRAYS:
            self._shared_keys[session] = None
            if len(self._shared_keys) > self._capacity:
                self._shared_keys.popitem(last=False)
            return None
        unrelated = not earlier and blocks[0] != latest.first
        if unrelated and len(blocks) * SIDE_RATIO <= latest.length:
            side = self._file(Turn(self._new_id(session, blocks), 0, session), session, blocks, text, None)
            side.beside, latest.strays = latest.last, strays
            return side.turn
        # A side request that is continued while its session stands still was a compaction.
        if earlier and not earlier.turn.named and earlier.beside != latest.last:
            turn = earlier.turn._replace(turn=earlier.turn.turn + 1)
            return self._file(turn, session, blocks, text, earlier).turn
        side_came_first = unrelated and latest.length * SIDE_RATIO <= len(blocks)
        opens = not latest.turn.turn and (side_came_first or (cache_key and not earlier))
        seen = self._file(opening._replace(turn=0 if opens else latest.turn.turn + 1), session, blocks, text, earlier)
        seen.strays = strays
        return seen.turn

    def _new_id(self, scope: str, blocks: Sequence[int]) -> str:
        """Gateways agree on it, unless an earlier session began with the same prompt."""
        session = _id(scope, blocks[-1])
        return _id(self._gateway, next(self._serial)) if session in self._latest else session

    def _in_line(self, earlier: _Seen) -> bool:
        """Whether to continue it is to take its session's next turn, or to edit the last."""
        latest = self._latest.get(earlier.turn.session)
        return latest is None or earlier.last in (latest.last, latest.before)

    def _continued(self, scope: str, blocks: Sequence[int], text: bytes) -> _Seen | None:
        """The longest remembered prompt that this one begins with."""
        if not (anchors := self._anchors.get(scope)):
            return None
        for block in islice(filter(anchors.__contains__, chain(reversed(blocks), [ROOT])), MOST_ANCHORS):
            anchor = anchors[block]
            if text:
                rest = text[anchor.start : anchor.start + BLOCK_BYTES]
                place = bisect_right(anchor.prompts, rest, key=_REST)
                for seen in reversed(anchor.prompts[max(place - MOST_NEIGHBOURS, 0) : place]):
                    if seen.rest and rest.startswith(seen.rest):
                        return seen
            only = anchor.only
            if only and not (text and only.rest) and 1 < only.length < len(blocks):
                return only
        return None

    def _recall(self, scope: str, last: int) -> _Seen | None:
        for table in (self._later, self._openers):
            if seen := table.get((scope, last)):
                table.move_to_end((scope, last))
                return seen
        return None

    def _file(self, turn: Turn, scope: str, blocks: Sequence[int], text: bytes, earlier: _Seen | None) -> _Seen:
        start = (len(blocks) - 1) * BLOCK_BYTES
        rest, block = text[start : start + BLOCK_BYTES], blocks[-2] if len(blocks) > 1 else ROOT
        seen = _Seen(turn, scope, len(blocks), blocks[0], block, blocks[-1], rest, earlier.last if earlier else None)
        if earlier:
            earlier.continued += 1
            if earlier.before is not None:  # two prompts a session are enough to tell an edit
                self._forget(earlier.scope, earlier.before)
        anchors = self._anchors.setdefault(scope, {})
        if anchor := anchors.get(block):
            anchor.only = None
            insort(anchor.prompts, seen, key=_REST)
        else:
            anchors[block] = _Anchor(start, seen, [seen])
        table = self._later if turn.turn else self._openers
        table[scope, seen.last] = self._latest[turn.session] = seen
        if len(table) > self._capacity:
            self._forget(*next(iter(table)))
        return seen

    def _forget(self, scope: str, last: int) -> None:
        if not (seen := self._later.pop((scope, last), None) or self._openers.pop((scope, last), None)):
            return
        if self._latest.get(seen.turn.session) is seen:
            del self._latest[seen.turn.session]
        anchors = self._anchors[scope]
        prompts = anchors[seen.anchor].prompts
        del prompts[prompts.index(seen, bisect_left(prompts, seen.rest, key=_REST))]
        if not prompts:
            del anchors[seen.anchor]
        if not anchors:
            del self._anchors[scope]


def named_session(tenant: str | None, name: Hashable) -> str:
    return _id(tenant, "name", name)


@lru_cache(maxsize=4096)
def _scope_of(tenant: str | None) -> str:
    return _id(tenant)


def _id(*parts: Hashable) -> str:
    return xxh3_64_hexdigest(repr(parts).encode())
