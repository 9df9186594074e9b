import pytest

from tests.cluster.control_plane import control_plane


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("cluster")) as started:
        yield started
