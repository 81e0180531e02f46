"""Explaining the mistakes in a user's YAML file: what is wrong, and how to fix it."""

import difflib
import re
import reprlib
from functools import cache
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from emdash_guard.config.values import Loc
from emdash_guard.errors import did_you_mean

# Mistakes of syntax: YAML that does not parse, or that parses as something else than was meant.

QUOTE_IT = "If this is text, quote it, or use '|' and put it on the next line."
SPACE_AFTER_COLON = "Write 'key: value', with a plain colon and a space after it."
_NO_OPERATORS = "'>' starts a block of text in YAML. Give a bound with the keys 'min' and 'max'."

# The values of these keys are sentences for a model, so a '#' in them is rarely a comment.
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
    # The parser notices an unclosed quote or bracket late. Report the line that opened it.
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


def explain_indent(character: str) -> str:
    return f"this line is indented with U+{ord(character):04X}. Indent with plain spaces."


def explain_misreading(event: Any, keys: tuple[str | None, ...], lines: list[str]) -> str | None:
    """A message if this scalar is valid YAML but is probably not what its writer meant."""
    text: str = event.value
    if event.style == ">" and not text:
        return _NO_OPERATORS
    if event.style != '"' and "pattern" not in keys and _ESCAPES.fullmatch(text):
        return f"{text[:24]} is an escape only in double quotes. Use those, or type the character."
    end = event.end_mark
    if event.style or end.line >= len(lines):
        return None
    after = lines[end.line][end.column : end.column + 30]
    if after.startswith(" #") and _continues_the_text(text, after[2:3], keys):
        return (
            f"' #' starts a comment, which cuts off {after.strip()!r}. "
            "Quote the text, or put two spaces before a comment."
        )
    return None


def _continues_the_text(text: str, after_hash: str, keys: tuple[str | None, ...]) -> bool:
    """Whether what YAML takes for a comment looks like the rest of the text, as in "is #1"."""
    has_no_space = bool(after_hash.strip())
    is_sentence = keys == (None,) or keys[-2:] == ("prompts", None)
    if is_sentence or _SENTENCE_KEYS.intersection(keys[-1:]):
        return has_no_space or not text.endswith((".", "?", "!", "。"))
    return has_no_space and (" " in text or after_hash.isdigit())


# Mistakes in the values, which pydantic finds.

_Schema = dict[str, Any]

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
_COLON_WITHOUT_SPACE = re.compile(r"\w(：|:[^\s/])")
_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def list_problems(type_: Any, failure: ValidationError) -> list[tuple[Loc, str]]:
    """Each problem's place in the data, and a message that names the place and the fix."""
    mismatches: dict[Loc, list[ErrorDetails]] = {}
    problems: list[tuple[Loc, str]] = []
    misspelt: set[Loc] = set()
    for error in failure.errors(include_url=False):
        loc, allowed_keys = _locate(_json_schema(type_), error["loc"])
        if error["type"] in _EXPECTED:
            mismatches.setdefault(loc, []).append(error)
            continue
        problems.append((loc, _describe(error, loc, allowed_keys)))
        if error["type"] in _UNKNOWN_KEY:
            meant = difflib.get_close_matches(str(loc[-1]).casefold(), allowed_keys, n=1)
            misspelt.update((*loc[:-1], key) for key in meant)
    # Each member of a union reports an error. The user meant the member that matched the deepest.
    entered = {loc[:n] for loc, _ in problems for n in range(len(loc) + 1)}
    entered |= {loc[:n] for loc in mismatches for n in range(len(loc))}
    problems = [
        (loc, text) for loc, text in problems if loc not in misspelt or "missing" not in text
    ]
    problems += [
        (loc, _mismatch(loc, each)) for loc, each in mismatches.items() if loc not in entered
    ]
    return list(dict.fromkeys(problems))


@cache
def _json_schema(type_: Any) -> _Schema:
    return TypeAdapter(type_).json_schema()


def _locate(root: _Schema, error_loc: Loc) -> tuple[Loc, list[str]]:
    """An error's place in the data, and the keys that the mapping around that place allows.

    At each union, pydantic's location also names the member that it tried. Those names are dropped.
    """
    members, is_named = _members(root, root), False
    loc: Loc = ()
    allowed_keys: list[str] = []
    for part in error_loc:
        if len(members) > 1 and isinstance(part, str) and not is_named:
            is_named = True
        elif part != "[key]":
            loc, is_named = (*loc, part), False
            allowed_keys = [key for member in members for key in member.get("properties", ())]
            members = [each for member in members for each in _members(root, _child(member, part))]
    return loc, allowed_keys


def _members(root: _Schema, schema: Any) -> list[_Schema]:
    """The members of a union, apart from null. Any other schema is its own only member."""
    if not isinstance(schema, dict) or schema.get("type") == "null":
        return []
    if "$ref" in schema:
        return _members(root, root["$defs"][schema["$ref"].rpartition("/")[2]])
    union = schema.get("anyOf") or schema.get("oneOf")
    if not union or "properties" in schema:
        return [schema]
    return [member for each in union for member in _members(root, each)]


def _child(schema: _Schema, part: str | int) -> Any:
    if isinstance(part, int):
        return schema.get("items")
    any_key = [*schema.get("patternProperties", {}).values(), schema.get("additionalProperties")]
    return schema.get("properties", {}).get(part, any_key[0])


def _at(loc: Loc, message: str) -> str:
    """The message with its place before it, such as `tests[0].rate.max`."""
    name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in loc)
    return f"{name.removeprefix('.')}: {message}" if loc else message


def _describe(error: ErrorDetails, loc: Loc, allowed_keys: list[str]) -> str:
    kind, given, context = error["type"], error["input"], error.get("ctx", {})
    if kind in _UNKNOWN_KEY:
        key = str(loc[-1])
        fix = (
            SPACE_AFTER_COLON
            if _COLON_WITHOUT_SPACE.search(key)
            else did_you_mean(key, allowed_keys)
        )
        return _at(loc[:-1], f"unknown key {_show(key)}. {fix}")
    if kind == "missing":
        return _at(loc[:-1], f"the key {loc[-1]!r} is missing. Add it.")
    if kind == "literal_error":
        choices = [choice.strip("'") for choice in re.split(", | or ", context["expected"])]
        return _at(loc, f"{_show(given)} is not allowed here. {did_you_mean(str(given), choices)}")
    if kind in ("too_short", "string_too_short") and not given:
        return _at(loc, "this is empty. Fill it in.")
    message = str(context["error"]) if kind == "value_error" else error["msg"]
    if message.startswith("Input should"):
        message = _show(given) + message.removeprefix("Input")
    return _at(loc, message if message.endswith((".", "?")) else f"{message}.")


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
    """The first problem only, which is enough for a file that a program wrote."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'its top level'}: {first['msg']}"
