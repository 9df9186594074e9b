import json

import pytest

from loadtest.workload.formats import ReadOptions
from loadtest.workload.spec import WorkloadSpec


@pytest.fixture
def save(tmp_path):
    """Write text, bytes, or a list of objects as JSON Lines, to a file whose name says nothing of its format."""

    def save(content):
        if isinstance(content, list):
            content = "".join(json.dumps(row) + "\n" for row in content)
        path = tmp_path / f"trace-{len(list(tmp_path.iterdir()))}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture
def load(save):
    def load(content, reading=None, **spec):
        return WorkloadSpec(trace=save(content), reading=ReadOptions(**reading or {}), **spec).build()

    return load


@pytest.fixture
def rows(load):
    def rows(content, reading=None, **spec):
        return [(r.arrival_s, r.input_tokens, r.output_tokens) for r in load(content, reading, **spec).requests]

    return rows
