"""The check behind `make lint` catches each kind of fault."""

import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("grimp")
CHECK = Path(__file__).parents[2] / ".ci/structure.py"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a": "import p.b", "b": "class B: ..."}, ""),
        ({"a": "import p.b", "b": "if TYPE_CHECKING:\n    import p.a"}, "cycle"),
        ({"a": "import p.b", "b": "def late():\n    from . import a"}, "cycle"),
        ({"__init__": "from p.a import A\nB = 1", "a": "from p import B"}, "cycle"),
        ({"a": "class Call: ...", "b": "class Call: ..."}, "named Call"),
    ],
)
def test_the_check_finds(tmp_path, files, words):
    (tmp_path / "p").mkdir()
    for name, text in ({"__init__": ""} | files).items():
        (tmp_path / f"p/{name}.py").write_text(text)
    done = subprocess.run([sys.executable, CHECK, "p"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, words in done.stderr) == (bool(words), True), done.stderr
