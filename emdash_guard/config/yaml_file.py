"""Reading a user's YAML file, so that each error names its line."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

import yaml
from pydantic import TypeAdapter, ValidationError

from emdash_guard.config import problems
from emdash_guard.config.problems import list_problems
from emdash_guard.config.values import Loc
from emdash_guard.errors import InputError
from emdash_guard.files import read_text

MAX_CHARS = 4_000_000
MAX_DEPTH = 32
MAX_ALIASED_CHARS = 1_000_000

T = TypeVar("T")

_PROBLEMS_SHOWN = 20
_TOO_DEEP = f"this is nested deeper than the limit of {MAX_DEPTH} levels."
_LINE_BREAK = re.compile("[\n\x85\u2028\u2029]")
_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,2})?")


@dataclass(frozen=True, slots=True)
class Node:
    """A value in the file, with its line."""

    value: Any
    """A scalar, a list of nodes, or a dict of nodes by key."""
    line: int
    """In a mapping, the line of the key."""
    size: int = 2
    """About how many characters it would take, with its aliases written out."""
    height: int = 0

    def plain(self) -> Any:
        """The value as plain lists and dicts. Each use of an alias gets a copy of its own."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


def parse_yaml(path: Path, text: str) -> Node:
    lines = _LINE_BREAK.split(text)
    try:
        return _Builder(path, lines, yaml.parse(text, yaml.CSafeLoader)).document()
    except yaml.MarkedYAMLError as error:
        line, message = problems.explain_syntax(error, lines)
        if "nesting depth" in message:  # The parser reads ahead, and can meet its own limit first.
            message = _TOO_DEEP
    except yaml.reader.ReaderError as error:
        character = chr(error.character)
        line = text.count("\n", 0, max(text.find(character), 0)) + 1
        message = f"YAML does not allow the character U+{ord(character):04X}. Remove it."
    raise InputError(f"{path}:{line}: {message}")


def _resolve(text: str) -> Any:
    """As in YAML 1.2, `no`, `1:30` and dates stay text. So do `010` and `.nan`."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


class _Builder:
    """Builds nodes from the parser's events, so that limits apply before aliases are expanded."""

    def __init__(self, path: Path, lines: list[str], events: Iterator[Any]) -> None:
        self._path = path
        self._lines = lines
        self._events = events
        self._anchors: dict[str, Node] = {}
        self._aliased = 0

    def document(self) -> Node:
        root = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), (), None)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    raise self._error(event, "a second document starts here. Remove the '---'.")
        return root

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._path}:{event.start_mark.line + 1}: {message}")

    def _node(self, event: Any, keys: tuple[str | None, ...], line: int | None) -> Node:
        """`keys` leads from the root to this node, with None for a place in a list."""
        line = line or event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            node = self._alias(event, line)
            self._check_depth(event, len(keys) + node.height)
            return node
        self._check_depth(event, len(keys))
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._error(event, f"'!' starts a YAML tag. {problems.QUOTE_IT}")
        if isinstance(event, yaml.ScalarEvent):
            node = self._scalar(event, keys, line)
        else:
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = self._list(keys) if is_list else self._mapping(keys)
            children = value.values() if isinstance(value, dict) else value
            height = 1 + max((child.height for child in children), default=0)
            node = Node(value, line, 2 + sum(child.size for child in children), height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _check_depth(self, event: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise self._error(event, _TOO_DEEP)

    def _alias(self, event: Any, line: int) -> Node:
        node = self._anchors.get(event.anchor)
        if node is None:
            problem = f"'*{event.anchor}' is an alias, and no finished anchor above has that name."
            raise self._error(event, f"{problem} {problems.QUOTE_IT}")
        self._aliased += node.size
        if self._aliased > MAX_ALIASED_CHARS:
            problem = f"aliases expand past the limit of {MAX_ALIASED_CHARS:,} characters."
            raise self._error(event, problem)
        return Node(node.value, line, node.size, node.height)

    def _scalar(self, event: Any, keys: tuple[str | None, ...], line: int) -> Node:
        value = event.value if event.style or event.tag else _resolve(event.value)
        if isinstance(value, str) and (
            problem := problems.explain_misreading(event, keys, self._lines)
        ):
            raise self._error(event, problem)
        return Node(value, line, 2 + len(event.value))

    def _list(self, keys: tuple[str | None, ...]) -> list[Node]:
        items = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            items.append(self._node(event, (*keys, None), None))
        return items

    def _mapping(self, keys: tuple[str | None, ...]) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._key(event, entries)
            entries[key] = self._node(next(self._events), (*keys, key), event.start_mark.line + 1)
        return self._merge(entries) if "<<" in entries else entries

    def _key(self, event: Any, earlier: dict[str, Node]) -> str:
        if not isinstance(event, yaml.ScalarEvent):
            raise self._error(event, f"a key must be plain text. {problems.QUOTE_IT}")
        key: str = event.value
        if key in earlier:
            first = earlier[key].line
            raise self._error(event, f"the key {key!r} is already on line {first}. Keep one.")
        if not event.style and key[:1].isspace():
            raise self._error(event, problems.explain_indent(key[0]))
        return key

    def _merge(self, entries: dict[str, Node]) -> dict[str, Node]:
        merged = entries.pop("<<")
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if not isinstance(source.value, dict):
                raise InputError(f"{self._path}:{merged.line}: '<<' takes an alias of a mapping.")
            for key, node in source.value.items():
                entries.setdefault(key, node)
        return entries


class YamlFile:
    """A parsed file. Its errors name the line, and say how to fix it."""

    def __init__(self, path: Path, root: Node) -> None:
        self.path = path
        self.data: Any = root.plain()
        self._root = root

    def where(self, loc: Loc) -> str:
        """`path:line` of the value at these keys and list positions, or of the nearest above it."""
        return f"{self.path}:{self._line(loc)}"

    def error(self, loc: Loc, message: str) -> InputError:
        return InputError(f"{self.where(loc)}: {message}")

    @overload
    def validate(self, type_: type[T], *, context: Any = None) -> T: ...
    @overload
    def validate(self, type_: Any, *, context: Any = None) -> Any: ...
    def validate(self, type_: Any, *, context: Any = None) -> Any:
        """The data as `type_`, or one InputError with a line for each problem."""
        try:
            return TypeAdapter(type_).validate_python(self.data, context=context)
        except ValidationError as failure:
            if self.data is None:
                raise self.error((), "the file is empty.") from None
            problems = sorted(list_problems(type_, failure), key=lambda p: self._line(p[0]))
        lines = [f"{self.where(loc)}: {message}" for loc, message in problems[:_PROBLEMS_SHOWN]]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"... and {len(problems) - _PROBLEMS_SHOWN} more.")
        raise InputError("\n".join(lines))

    def _line(self, loc: Loc) -> int:
        node = self._root
        # Skip any part that is not in the file, such as a key that took its default.
        for part in loc:
            if isinstance(node.value, dict):
                node = node.value.get(part, node)
            elif isinstance(node.value, list) and part in range(len(node.value)):
                node = node.value[int(part)]
        return node.line


@contextmanager
def located(locate: Callable[[Loc, str], InputError], loc: Loc) -> Iterator[None]:
    """Add the line of `loc` to any InputError raised inside. `locate` is `YamlFile.error`."""
    try:
        yield
    except InputError as error:
        raise locate(loc, str(error)) from error


def load_yaml(path: Path | str) -> YamlFile:
    path = Path(path)
    return YamlFile(path, parse_yaml(path, read_text(path, MAX_CHARS)))
