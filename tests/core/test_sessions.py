from random import Random

import pytest

from gateway.core.prefix import PrefixHasher
from gateway.core.sessions import SessionName, Sessions, Turn
from gateway.core.settings import Settings
from gateway.policies.loading import new_dispatcher

SYSTEM = "You are a careful agent. " * 200
NAME, KEY = SessionName("a"), SessionName("k", cache_key=True)


def chain(prompt):
    return PrefixHasher().chain(b"m", prompt.encode())


@pytest.fixture
def sessions():
    return Sessions(capacity=100)


@pytest.fixture
def ask(sessions):
    return lambda prompt, name=None, tenant=None: sessions.identify(tenant, chain(prompt), prompt.encode(), name)


@pytest.mark.parametrize("head", ["", "x" * 511, SYSTEM])
@pytest.mark.parametrize("step", [1, 512, 3000])
def test_a_prompt_that_continues_another_is_its_next_turn(ask, head, step):
    turns = [ask(head + "q" + "y" * step * n) for n in range(5)]
    assert turns == [Turn(turns[0].session, n) for n in range(5)]


def test_a_shared_head_joins_nobody(ask):
    turns = [ask(f"{SYSTEM}{n}?" + "z" * 37 * n) for n in range(50)]
    assert len({turn.session for turn in turns}) == 50 and not any(turn.turn for turn in turns)
    assert ask(f"{SYSTEM}1?{'z' * 37} and then") == Turn(turns[1].session, 1)


def test_a_document_sent_alone_does_not_gather_its_readers(ask):
    ask(SYSTEM)
    assert len({ask(f"{SYSTEM}{n}?").session for n in range(50)}) == 48


@pytest.mark.parametrize("name", [None, NAME, KEY])
def test_the_same_prompt_is_no_new_turn_and_tenants_are_apart(ask, name):
    assert len({ask(SYSTEM, name) for _ in range(5)}) == 1
    assert {ask(SYSTEM + "more", name).turn for _ in range(5)} == {1}
    other = ask(SYSTEM + "more and more", name, "other")
    assert other.turn == 0 and other.session != ask(SYSTEM, name).session


def test_an_edit_stays_and_a_branch_that_goes_on_parts(ask):
    session = ask(SYSTEM).session
    assert ask(SYSTEM + "left") == ask(SYSTEM + "right") == Turn(session, 1)
    assert ask(SYSTEM + "right on") == Turn(session, 2)
    branch = ask(SYSTEM + "left on")
    assert branch.session != session and ask(SYSTEM + "left on and on") == Turn(branch.session, 3)


def test_a_named_session_outlives_compaction_and_side_requests(ask):
    ask("Write a title", NAME)
    first = ask(SYSTEM * 9, NAME)
    assert (first.turn, first.named) == (0, True)
    side = ask("Sum this up", NAME)
    assert side.session != first.session and side[1:] == (0, first.session, False)
    assert ask(SYSTEM * 9 + "more", NAME) == first._replace(turn=1)
    assert ask("Sum this up, and again", NAME) == side._replace(turn=1)
    assert ask(SYSTEM + "a summary", NAME) == first._replace(turn=2)
    ask("Nothing but a summary", NAME)
    assert ask("Nothing but a summary, continued", NAME) == first._replace(turn=3)


def test_a_subagent_is_a_session_of_its_own(ask):
    parent, child = ask(SYSTEM, NAME), ask(SYSTEM, SessionName("b", parent="a"))
    assert child.session != parent.session and child[1:] == (0, parent.session, True)


def test_a_cache_key_names_one_conversation_but_not_a_crowd(ask):
    own = SessionName("own", cache_key=True)
    turns = [ask(f"{SYSTEM}summary {n // 6}" + "y" * n, own) for n in range(60)]
    assert turns == [Turn(turns[0].session, n, None, True) for n in range(60)]
    crowd = [ask(f"{SYSTEM}{n}?", KEY) for n in range(50)]
    assert len({turn.session for turn in crowd}) == 48 and not any(turn.turn for turn in crowd)
    assert ask(f"{SYSTEM}7? And then?", KEY) == Turn(crowd[7].session, 1)


def test_a_stored_history_is_resumed(sessions, ask):
    session = ask(SYSTEM).session
    assert [sessions.resume(session, [block]).turn for block in (1, 1, 2, 3)] == [1, 1, 2, 3]


def test_blocks_alone_tell_sessions_from_a_shared_head(sessions):
    session = sessions.identify(None, [1, 2, 3, 90]).session
    assert sessions.identify(None, [1, 2, 3, 4, 91]) == Turn(session, 1)
    crowd = [[1, 92], [1, 93], [1, 5, 94], [1, 6, 7, 95], [], []]
    assert len({sessions.identify(None, blocks).session for blocks in crowd}) == len(crowd)


@pytest.mark.parametrize("name", [None, NAME])
def test_gateways_take_turns_at_one_session(name):
    pair, turns = (Sessions(1), Sessions(2)), []
    for n in range(6):
        prompt = SYSTEM + "y" * 700 * n
        turns.append(pair[n % 2].identify("t", chain(prompt), prompt.encode(), name))
        pair[1 - n % 2].learn("t", turns[-1], chain(prompt))
    assert turns == [turns[0]._replace(turn=n) for n in range(6)]


def test_the_table_is_bounded_and_one_offs_evict_no_conversation(sessions, ask):
    ask(SYSTEM)
    second = ask(SYSTEM + "a")
    for n in range(500):
        ask(f"{n}?")
    assert ask(SYSTEM + "ab") == second._replace(turn=2)
    random, prompts = Random(0), [""]
    for n in range(3000):
        prompts.append(random.choice(["", *prompts[-9:]])[:9000] + f"{n} " * random.choice([1, 200]))
        ask(prompts[-1], random.choice([None, SessionName(n // 9, cache_key=n % 2 == 0)]))
    filed = [anchor.prompts for anchors in sessions._anchors.values() for anchor in anchors.values()]
    assert len(sessions._latest) <= sum(map(len, filed)) == len(sessions) <= 200 and all(filed)


def test_the_table_follows_its_setting_and_keeps_the_newest():
    dispatcher = new_dispatcher(Settings(session_table=20))

    def converse(numbers):
        prompts = [f"{n}?{more}" for n in numbers for more in ("", " And?")]
        return [dispatcher.sessions.identify(None, chain(prompt), prompt.encode()) for prompt in prompts]

    newest = converse(range(30))[-6:]
    assert len(dispatcher.sessions) == 40
    dispatcher.configure(Settings(session_table=3))
    assert len(dispatcher.sessions) == 6 and converse(range(27, 30)) == newest
    dispatcher.configure(Settings(session_table=25))
    converse(range(30, 60))
    assert len(dispatcher.sessions) == 50
