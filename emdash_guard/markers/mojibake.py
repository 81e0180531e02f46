"""Signs that text was decoded wrongly, which hides its dashes from the counters."""

_SIGNS = {
    "\ufffd": "U+FFFD (bytes that could not be decoded)",
    "â€": "'â€' (UTF-8 read as Windows-1252)",
    "â\x80": "'â' before U+0080 (UTF-8 read as Latin-1)",
    "âĢ": "'âĢ' (a byte-level token left undecoded)",
    "Ġ": "'Ġ' (a byte-level token left undecoded)",
    "Ċ": "'Ċ' (a byte-level token left undecoded)",
}


def garbled(text: str) -> str | None:
    """The first sign of wrong decoding that the text holds, in words, or None."""
    return next((meaning for sign, meaning in _SIGNS.items() if sign in text), None)
