"""Fails on an import cycle, or on two classes with one name.

import-linter's contract for cycles misses one between a package's `__init__` and a module inside it.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp


def cycles(packages: Sequence[str]) -> Iterator[str]:
    """Imports inside a function or under TYPE_CHECKING count too."""
    graph = grimp.build_graph(*packages, cache_dir=None)
    try:
        TopologicalSorter(
            {module: graph.find_modules_that_directly_import(module) for module in graph.modules}
        ).prepare()
    except CycleError as error:
        yield "import cycle: " + " -> ".join(error.args[1])


def namesakes(packages: Sequence[str]) -> Iterator[str]:
    places = defaultdict(list)
    for file in sorted(file for package in packages for file in Path(package).rglob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(f"{file}:{node.lineno}")
    yield from (f"several classes are named {name}: {', '.join(at)}" for name, at in places.items() if len(at) > 1)


if __name__ == "__main__":
    sys.path.insert(0, ".")
    sys.exit("\n".join([*cycles(sys.argv[1:]), *namesakes(sys.argv[1:])]) or None)
