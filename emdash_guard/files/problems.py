"""Pydantic's errors, reworded for someone who is editing a file."""

import difflib
import re
import reprlib
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from emdash_guard.errors import did_you_mean
from emdash_guard.files.schema_walk import Place, locate
from emdash_guard.files.values import Loc
from emdash_guard.files.yaml_hints import QUOTE_IT, SPACE_AFTER_COLON

_TEXT, _NUMBER, _WHOLE = "text", "a number", "a whole number"
_BOOLEAN, _LIST, _MAPPING = "true or false", "a list", "'key: value' entries"
_EXPECTED = {
    "string_type": _TEXT,
    **dict.fromkeys(["float_type", "float_parsing", "finite_number"], _NUMBER),
    **dict.fromkeys(["int_type", "int_parsing", "int_from_float"], _WHOLE),
    **dict.fromkeys(["bool_type", "bool_parsing"], _BOOLEAN),
    **dict.fromkeys(["list_type", "tuple_type", "set_type", "frozen_set_type"], _LIST),
    **dict.fromkeys(
        ["dict_type", "model_type", "model_attributes_type", "dataclass_type"], _MAPPING
    ),
}
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")
_GLUED_COLON = re.compile(r"\w(：|:[^\s/])")
_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def list_problems(adapter: TypeAdapter[Any], failure: ValidationError) -> list[tuple[Loc, str]]:
    """Each problem's place in the data, and a message that names the place and the fix."""
    mismatches: dict[Loc, list[ErrorDetails]] = {}
    problems: list[tuple[Loc, str]] = []
    misspelt: set[Loc] = set()
    for error in failure.errors(include_url=False):
        place = locate(adapter.core_schema, error["loc"])
        if error["type"] in _EXPECTED:
            mismatches.setdefault(place.loc, []).append(error)
            continue
        problems.append((place.loc, _describe(error, place)))
        if error["type"] in _UNKNOWN_KEY:
            meant = difflib.get_close_matches(str(place.loc[-1]).casefold(), place.siblings, n=1)
            misspelt.update((*place.loc[:-1], key) for key in meant)
    # Every member of a union complains. The one that got furthest is the one that was meant.
    entered = {loc[:n] for loc, _ in problems for n in range(len(loc) + 1)}
    entered |= {loc[:n] for loc in mismatches for n in range(len(loc))}
    problems = [
        (loc, text) for loc, text in problems if loc not in misspelt or "missing" not in text
    ]
    problems += [
        (loc, _mismatch(loc, each)) for loc, each in mismatches.items() if loc not in entered
    ]
    return list(dict.fromkeys(problems))


def _at(loc: Loc, message: str) -> str:
    """Prefix a place such as `tests[0].rate.max`."""
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in loc)
    return f"{name.removeprefix('.')}: {message}" if loc else message


def _describe(error: ErrorDetails, place: Place) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if kind in _UNKNOWN_KEY:
        key = str(place.loc[-1])
        fix = SPACE_AFTER_COLON if _GLUED_COLON.search(key) else did_you_mean(key, place.siblings)
        return _at(place.loc[:-1], f"unknown key {_show(key)}. {fix}")
    if kind == "missing":
        return _at(place.loc[:-1], f"the key {place.loc[-1]!r} is missing. Add it.")
    if kind == "literal_error" and place.allowed:
        fix = did_you_mean(str(given), map(str, place.allowed))
        return _at(place.loc, f"{_show(given)} is not allowed here. {fix}")
    if kind == "union_tag_invalid":
        fix = did_you_mean(context["tag"], re.findall("'(.*?)'", context["expected_tags"]))
        return _at(place.loc, f"{_show(context['tag'])} is not allowed here. {fix}")
    if kind in ("too_short", "string_too_short") and not given:
        return _at(place.loc, "this is empty. Fill it in.")
    message = str(context["error"]) if kind == "value_error" else error["msg"]
    if message.startswith("Input should"):
        message = _show(given) + message.removeprefix("Input")
    return _at(place.loc, message if message.endswith((".", "?")) else f"{message}.")


def _mismatch(loc: Loc, errors: list[ErrorDetails]) -> str:
    expected = list(dict.fromkeys(_EXPECTED[error["type"]] for error in errors))
    given = errors[0]["input"]
    message = f"expected {' or '.join(expected)}, but found {_show(given)}. {_fix(expected, given)}"
    return _at(loc, message.rstrip())


def _fix(expected: list[str], given: Any) -> str:
    if given is None:
        return "Give it a value."
    if _TEXT in expected:
        return QUOTE_IT
    if _MAPPING in expected and isinstance(given, str):
        return SPACE_AFTER_COLON
    if _LIST in expected:
        return "Write [a, b], or start each item's line with '- '."
    if isinstance(given, str) and {_NUMBER, _WHOLE}.intersection(expected):
        example = "0.5" if _NUMBER in expected else "1000"
        return f"Write it like {example}: no quotes, commas, units or leading zeros."
    return ""


def _show(value: Any) -> str:
    if value is None:
        return "nothing"
    return str(value).lower() if isinstance(value, bool) else _SHORT.repr(value)


def first_problem(error: ValidationError) -> str:
    """For files that a program wrote, where one fault is enough to name."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'its top level'}: {first['msg']}"
