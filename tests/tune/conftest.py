import json

import pytest

from tests.sizing.configs import DENSE
from tests.studies.conftest import weir  # noqa: F401


@pytest.fixture
def tune(weir, monkeypatch):  # noqa: F811
    """On one core, since starting workers costs more than these searches."""
    monkeypatch.setattr("loadtest.parallel.cores", lambda: 1)
    return lambda line, *more, **options: weir(f"tune {line}", *more, **options)


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "config.json").write_text(json.dumps(DENSE))
    return folder
