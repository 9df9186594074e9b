from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.scripted import ScriptedReplica


@pytest.fixture
def a():
    with ScriptedReplica() as replica:
        yield replica


@pytest.fixture
def b():
    with ScriptedReplica() as replica:
        yield replica


@pytest.fixture
def background():
    with ThreadPoolExecutor() as pool:
        yield pool.submit
