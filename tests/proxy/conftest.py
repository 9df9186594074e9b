from contextlib import ExitStack

import pytest

from tests.proxy.rig import Rig
from tests.scripted import ScriptedReplica


@pytest.fixture
def start():
    """`start(scripts..., replicas=2, **settings)` gives a Rig."""
    with ExitStack() as stack:

        def start(*scripts, replicas=1, **settings):
            replicas = [ScriptedReplica() for _ in range(replicas)] if isinstance(replicas, int) else replicas
            for replica in replicas:
                stack.enter_context(replica)
            rig = Rig(replicas, settings)
            stack.callback(rig.close)
            if scripts:
                rig.share(*scripts)
            return rig

        yield start
