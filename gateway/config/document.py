"""YAML text as plain values, with environment variables filled in and the line of every key.

Scalars stay text and the schema converts them, so a key such as 0123, a model named 1.10 or a tenant named `no`
keeps its spelling.
"""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from gateway.core.errors import InputError

MAX_VALUES = 200_000  # with every alias written out
MAX_DEPTH = 32
_VARIABLE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_]\w*)(?::-([^${}]*))?\})?")
_NO_BREAK_SPACE = re.compile("^[^#\n\xa0]*\xa0", re.MULTILINE)  # YAML would take it for part of a word
_TAG = "tag:yaml.org,2002:"

Place = tuple[str | int, ...]


class Document:
    def __init__(self, text: str, environment: Mapping[str, str]) -> None:
        self.lines: dict[Place, int] = {}
        self._environment = environment
        self._count = 0
        if pasted := _NO_BREAK_SPACE.search(text):
            line = text.count("\n", 0, pasted.start()) + 1
            raise InputError(f"line {line}: a no-break space, as pasted from a web page; type a plain space")
        root = _compose(text)
        if root is None:
            raise InputError("the file is empty; write settings such as `backends: [http://HOST:PORT]`")
        if not isinstance(root, yaml.MappingNode):
            raise InputError("the file must hold `key: value` lines, such as `backends: [http://HOST:PORT]`")
        self.values: dict[str, Any] = self._value(root, (), 0)

    def _value(self, node: yaml.Node, place: Place, depth: int) -> Any:
        self._count += 1
        self.lines.setdefault(place, node.start_mark.line + 1)
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise _error(node, place[:1], f"over {MAX_VALUES} values or {MAX_DEPTH} levels; check the aliases")
        if not node.tag.startswith(_TAG):
            raise _error(node, place, "a value that starts with ! needs quotes; write a variable as ${NAME}")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
        if node.tag == _TAG + "null":
            return None
        return _VARIABLE.sub(lambda match: self._variable(match, node, place), node.value)

    def _mapping(self, node: yaml.MappingNode, place: Place, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error(key, place, "a key must be a plain name")
            if key.tag == _TAG + "merge":
                merged = self._merged(value, place, depth) | merged
            elif key.value in own:
                first = self.lines[(*place, key.value)]
                raise _error(key, (*place, key.value), f"already set on line {first}; keep one")
            else:
                self.lines[(*place, key.value)] = key.start_mark.line + 1
                own[key.value] = self._value(value, (*place, key.value), depth)
        return merged | own

    def _merged(self, node: yaml.Node, place: Place, depth: int) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for part in node.value if isinstance(node, yaml.SequenceNode) else [node]:
            if not isinstance(part, yaml.MappingNode):
                raise _error(part, place, "<< takes an alias of a mapping")
            merged = self._value(part, place, depth) | merged
        return merged

    def _variable(self, match: re.Match[str], node: yaml.Node, place: Place) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None:
            raise _error(node, place, "write a variable as ${NAME} or ${NAME:-default}, or a plain ${ as $${")
        value = self._environment.get(name) or default
        if value is None:
            fix = f"set it, or give a default with ${{{name}:-default}}"
            raise _error(node, place, f"the environment variable {name} is unset or empty; {fix}")
        return value


def dotted(place: Place) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place).removeprefix(".")


def _error(node: yaml.Node, place: Place, message: str) -> InputError:
    return InputError(f"line {node.start_mark.line + 1}: {dotted(place) or 'top level'}: {message}")


def _compose(text: str) -> yaml.Node | None:
    """PyYAML's own messages quote the line, which may hold a key."""
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = "an alias or anchor is wrong" if "alias" in str(error.problem) else error.problem
        raise InputError(f"line {line + 1}: not valid YAML ({problem}); {_likely_fix(text, line)}") from None
    except yaml.YAMLError:
        raise InputError("the file has control characters; save it as UTF-8 text") from None
    except RecursionError:
        raise InputError(f"the file is nested more than {MAX_DEPTH} levels deep") from None
    return root


def _likely_fix(text: str, line: int) -> str:
    content = "".join(text.splitlines()[line : line + 1])
    if "\t" in content:
        return "use spaces, not tabs"
    if "${" in content:
        return 'inside [...] or {...}, put quotes around "${NAME}"'
    if content.startswith("```"):
        return "remove the Markdown fence"
    if content.startswith("---"):
        return "keep all settings in one document"
    return "check the indentation, colons and quotes there and on the line before"
