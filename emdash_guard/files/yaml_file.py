"""A YAML file whose errors name the line and the fix."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar, overload

from pydantic import TypeAdapter, ValidationError

from emdash_guard.errors import InputError
from emdash_guard.files.problems import list_problems
from emdash_guard.files.text_file import read_text
from emdash_guard.files.values import Loc
from emdash_guard.files.yaml_tree import Node, parse_yaml

MAX_CHARS = 4_000_000
_PROBLEMS_SHOWN = 20

T = TypeVar("T")


class YamlFile:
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
        adapter = TypeAdapter(type_)
        try:
            return adapter.validate_python(self.data, context=context)
        except ValidationError as failure:
            if self.data is None:
                raise self.error((), "the file is empty.") from None
            problems = sorted(list_problems(adapter, failure), key=lambda p: self._line(p[0]))
        lines = [f"{self.where(loc)}: {message}" for loc, message in problems[:_PROBLEMS_SHOWN]]
        if len(problems) > _PROBLEMS_SHOWN:
            lines.append(f"... and {len(problems) - _PROBLEMS_SHOWN} more.")
        raise InputError("\n".join(lines))

    def _line(self, loc: Loc) -> int:
        node = self._root
        # A part that is not in the file (a default, or a shorthand spelt out) is passed over.
        for part in loc:
            if isinstance(node.value, dict):
                node = node.value.get(part, node)
            elif isinstance(node.value, list) and part in range(len(node.value)):
                node = node.value[int(part)]
        return node.line


@contextmanager
def located(locate: Callable[[Loc, str], InputError], loc: Loc) -> Iterator[None]:
    """Give an InputError the line of this place. `locate` is a YamlFile's `error`."""
    try:
        yield
    except InputError as error:
        raise locate(loc, str(error)) from error


def load_yaml(path: Path | str) -> YamlFile:
    path = Path(path)
    return YamlFile(path, parse_yaml(path, read_text(path, MAX_CHARS)))
