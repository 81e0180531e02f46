"""Errors in YAML and in its values, reworded for someone who is editing the file."""

import difflib
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from emdash_guard.config.values import Loc
from emdash_guard.errors import did_you_mean

# What to tell someone whose YAML does not parse, or parses as something they did not mean.

QUOTE_IT = "If this is text, quote it, or use '|' and put it on the next line."
SPACE_AFTER_COLON = "Write 'key: value', with a plain colon and a space after it."
_NO_OPERATORS = "'>' starts a block of text in YAML. Give a bound with the keys 'min' and 'max'."

# Where a value is a sentence for a model, and so may well hold a '#'.
_SENTENCE_KEYS = {"prompt", "content", "system", "instruction"}
_ESCAPES = re.compile(r"(\\u[0-9a-fA-F]{4})+")
_LINE_HINTS = [
    (re.compile(pattern), hint)
    for pattern, hint in [
        (r"^ *\t", "Indent with spaces, not tabs."),
        (r"^ *[\u3000\xa0]", "Indent with plain spaces, not wide or no-break ones."),
        (r":[\u3000\xa0]", "Put a plain space after the colon, not a wide or no-break one."),
        (r"^```", "Remove the Markdown fence."),
        (r": +>=? *[\d.]", _NO_OPERATORS),
        (r"^ *\w+(：|:[^\s/])", SPACE_AFTER_COLON),
        (r"^ *-\w", "Put a space after the '-' of a list item."),
        (r"(^ *-|:) +([-:?] *$|[*@`%\"'|>]|- )|: [^:]*:( |$)", QUOTE_IT),
        (r"[\[{]", f"Check the brackets and commas. {QUOTE_IT}"),
    ]
]


def explain_syntax(error: yaml.MarkedYAMLError, lines: list[str]) -> tuple[int, str]:
    """The line to look at, and what is wrong there."""
    problem = error.problem or "cannot be parsed"
    marks = [mark.line for mark in (error.problem_mark, error.context_mark) if mark]
    # What was left open is noticed late; the line that opened it is the one to mend.
    if re.search("simple key|quoted scalar|flow", error.context or "") and "escape" not in problem:
        marks.reverse()
    number = min(marks[0], len(lines) - 1)
    if "escape" in problem or "hex" in problem:
        hint = "A backslash is special in double quotes: use single quotes."
    elif "quoted scalar" in (error.context or ""):
        hint = "Close the quote that opens on this line."
    else:
        hints = (hint for pattern, hint in _LINE_HINTS if pattern.search(lines[number][:500]))
        hint = next(hints, f"Check the indentation here and on the line above. {QUOTE_IT}")
    return number + 1, f"not valid YAML ({problem}). {hint}"


def odd_indent(character: str) -> str:
    return f"this line is indented with U+{ord(character):04X}. Indent with plain spaces."


def misread(event: Any, keys: tuple[str | None, ...], lines: list[str]) -> str | None:
    """Why this valid piece of text is probably not what its writer meant, if so."""
    text: str = event.value
    if event.style == ">" and not text:
        return _NO_OPERATORS
    if event.style != '"' and "pattern" not in keys and _ESCAPES.fullmatch(text):
        return f"{text[:24]} is an escape only in double quotes. Use those, or type the character."
    end = event.end_mark
    if event.style or end.line >= len(lines):
        return None
    after = lines[end.line][end.column : end.column + 30]
    if after.startswith(" #") and _reads_on(text, after[2:3], keys):
        return (
            f"' #' starts a comment, which cuts off {after.strip()!r}. "
            "Quote the text, or put two spaces before a comment."
        )
    return None


def _reads_on(text: str, after_hash: str, keys: tuple[str | None, ...]) -> bool:
    glued = bool(after_hash.strip())
    is_sentence = keys == (None,) or keys[-2:] == ("prompts", None)
    if is_sentence or _SENTENCE_KEYS.intersection(keys[-1:]):
        return glued or not text.endswith((".", "?", "!", "。"))
    return glued and (" " in text or after_hash.isdigit())


# Following the location of a pydantic error through the schema that raised it.

Schema = Mapping[str, Any]

_UNKNOWN: Schema = {"type": "any"}
_WRAPPED = ("schema", "lax_schema", "python_schema")


@dataclass(frozen=True)
class Place:
    loc: Loc
    """Keys and list positions only, without the names of union members."""
    siblings: tuple[str, ...]
    """The keys that the mapping around this place allows."""
    allowed: tuple[Any, ...]
    """The values that a Literal here allows."""


def locate(root: Schema, loc: Loc) -> Place:
    definitions = {schema["ref"]: schema for schema in root.get("definitions", ())}
    schema = _unwrap(root, definitions)
    kept: list[str | int] = []
    fields: dict[str, Schema] = {}
    for part in loc:
        if schema["type"] == "tagged-union":
            schema = schema["choices"].get(part, _UNKNOWN)
        elif schema["type"] == "union":
            schema = _member(schema, str(part), definitions)
        elif part != "[key]":
            kept.append(part)
            fields = _fields(schema)
            schema = fields.get(str(part)) or _item(schema)
        schema = _unwrap(schema, definitions)
    return Place(tuple(kept), tuple(fields), tuple(schema.get("expected", ())))


def _unwrap(schema: Schema, definitions: Mapping[str, Schema], stop: str = "") -> Schema:
    while stop not in schema:
        if schema["type"] == "definition-ref":
            schema = definitions[schema["schema_ref"]]
        elif inner := next((schema[key] for key in _WRAPPED if key in schema), None):
            schema = inner
        else:
            break
    return schema


def _fields(schema: Schema) -> dict[str, Schema]:
    fields = schema.get("fields", {})
    named = fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
    return {
        alias if isinstance(alias := field.get("validation_alias"), str) else name: field
        for name, field in named
    }


def _item(schema: Schema) -> Schema:
    item: Schema | list[Schema] = (
        schema.get("items_schema") or schema.get("values_schema") or _UNKNOWN
    )
    return item[0] if isinstance(item, list) else item


def _member(union: Schema, label: str, definitions: Mapping[str, Schema]) -> Schema:
    """The member that pydantic calls `label`, such as `list[Prompt]`: the one named first in it."""
    best, best_rank = _UNKNOWN, (len(label), 0)
    for choice in union["choices"]:
        member, tag = choice if isinstance(choice, tuple) else (choice, None)
        inner = _unwrap(member, definitions, stop="cls")
        name = tag or (inner["cls"].__name__ if "cls" in inner else inner["type"])
        if name in label and (rank := (label.index(name), -len(name))) < best_rank:
            best, best_rank = member, rank
    return best


# Pydantic's errors, reworded for someone who is editing a file.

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
