"""Making text from models and users safe to show in a terminal."""

import re

# Control characters other than newline and tab, direction overrides, and lone surrogates.
_UNSAFE = re.compile(
    "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text with each character that could drive a terminal written as an escape, like `\\x1b`.

    Rich reads a plain string as markup, so give it the result inside `rich.text.Text`.
    """
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
