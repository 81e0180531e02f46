"""Telling code from prose that is only set as code: in a fence, indented, or in a JSON string."""

import re
from functools import cache

_MARKDOWN_LABELS = ("markdown", "md")

# Pygments has a lexer for each of these, and none is a programming language.
_TEXT_LABELS = (
    *("text", "raw", "email", "eml", "mime", "irc", "rst", "rest", "restructuredtext"),
    *("org", "orgmode", "org-mode", "bbcode", "mediawiki", "wikitext", "typst"),
)
_MOST_CODE_LINES = 0.25
_SIGN_OF_CODE = re.compile(
    r"""
      [{}\\\u2502-\u257f] | [^\W_]_[^\W_] | \w\((?!e?s\)) | \w\[\D | = | :: | [<-]> | </ | && | \|\|
    | "{3} | '{3} | \s--\w | [a-z]{2}\.[a-z]{2,}[(.]\w | [)\]]; | ;\s(?:--|//) | \d:\d\d:\d\d
    | ^\s*(?: [$%@] \s?[a-zA-Z./] | \#[!a-z] | // | /\* | >>> | --\s | [a-z]+:(?!\S) )
    """,
    re.VERBOSE,
)
_NOT_A_SIGN = re.compile(r"`[^`]*+`|https?://\S++|\{\{?[\w ]++\}\}?")
_SIGN_OF_A_SENTENCE = re.compile(
    r"""
      [^\W\d_] [)*_"'”’»]{0,3} (?: [.!?…।؟](?![^\s.!?"'”’»)*_]) | \s?[—–―] | --[a-z]+\s )
    | [。！？、，]
    | (?: [ ][a-z]++,? ){10}  # a sentence that was cut off
    """,
    re.VERBOSE,
)
_TWO_WORDS = re.compile(r"[^\W\d_][,;]?\s[^\W\d_]|[^\W\x00-\u0dff]{2}|[a-z]{2}—[a-z]{2}")

# The last string may be open, in an answer that was cut off.
JSON_STRING = re.compile(r'"(?P<text>(?:[^"\\]++|\\.)*+)(?:"(?P<key>\s*+:)?|\\?\Z)', re.DOTALL)
_JSON = re.compile(
    rf"\s*+[\[{{](?:[\s\[\]{{}},.]++|{JSON_STRING.pattern}|-?\d[\d.eE+-]*+|true|false|null)*+",
    re.DOTALL,
)


def is_json(text: str) -> bool:
    """Whether this is an object or a list, or several, or the start of one."""
    return _JSON.fullmatch(text) is not None


def names_a_language(label: str) -> bool:
    """Whether a fence's label says what it holds, as `python` does and `text` does not."""
    return bool(label) and label in _languages()


def is_prose(block: str, label: str = "") -> bool:
    """Prose has sentences, and few lines with the signs of code. `label` is a fence's."""
    if names_a_language(label):
        return label in _MARKDOWN_LABELS
    lines = [line for line in _NOT_A_SIGN.sub("x", block).split("\n") if line.strip()]
    plain = [line for line in lines if not _SIGN_OF_CODE.search(line)]
    # A paragraph is one long line, and may well hold one such sign.
    paragraphs = [line for line in lines if _is_paragraph_with_a_sign(line)]
    if len(lines) - len(plain) - len(paragraphs) > _MOST_CODE_LINES * len(lines):
        return False
    # What follows a '#' may be a heading or a comment, so it shows nothing.
    text = "\n".join(line.partition("# ")[0] for line in plain + paragraphs)
    return bool(_SIGN_OF_A_SENTENCE.search(text) and _TWO_WORDS.search(text))


def _is_paragraph_with_a_sign(line: str) -> bool:
    return 0 < len(_SIGN_OF_CODE.findall(line)) <= len(line.split()) // 25


@cache
def _languages() -> frozenset[str]:
    from pygments.lexers import get_all_lexers

    names = {name for _, aliases, _, _ in get_all_lexers(plugins=False) for name in aliases}
    return frozenset(names - set(_TEXT_LABELS))
