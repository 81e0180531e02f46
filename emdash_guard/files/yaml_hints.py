"""What to tell someone whose YAML does not parse, or parses as something they did not mean."""

import re
from typing import Any

import yaml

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
