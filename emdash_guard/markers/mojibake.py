"""Signs that text was decoded wrongly, which hides its dashes from the counters."""

import re

_CODECS = {
    "cp1252": "Windows-1252",
    "latin-1": "Latin-1",
    "mac-roman": "Mac Roman",
    "cp1251": "Windows-1251",
    "cp437": "code page 437",
    "cp850": "code page 850",
    "gbk": "GBK",
    "cp932": "Shift JIS",
}
# The dashes, curly quotes and the ellipsis all begin with these bytes in UTF-8.
_MISREAD = {b"\xe2\x80".decode(codec): f"UTF-8 read as {name}" for codec, name in _CODECS.items()}
_MISREAD["Ã¢â"] = "UTF-8 read as Windows-1252 twice"
_MISREAD |= dict.fromkeys(("âĢ", "Ġ", "Ċ"), "a byte-level token left undecoded")
# Maltese has the letters Ġ and Ċ, and Chinese and Japanese the others, but not after a to z.
_SIGN = re.compile("|".join(sign if len(sign) > 1 else f"(?<=[a-z.]){sign}" for sign in _MISREAD))
_LOST = "U+FFFD (bytes that could not be decoded)"
_LOST_BETWEEN_WORDS = re.compile("[A-Za-z]{2} ?\ufffd{1,3} ?[A-Za-z]{2}")


def misread(text: str) -> str | None:
    """The first sign, in words, that the whole text went through the wrong decoder."""
    # `in` is many times faster than the pattern, and rules out nearly every text.
    found = any(sign[0] in text for sign in _MISREAD) and _SIGN.search(text)
    return f"{found[0]!r} ({_MISREAD[found[0]]})" if found else None


def garbled(text: str) -> str | None:
    """The first sign of wrong decoding or of lost bytes, in words."""
    return misread(text) or (_LOST if "\ufffd" in text else None)


def hides_marks(text: str) -> str | None:
    """A model may sample a broken character by itself, so one counts only where a dash could be."""
    lost = "\ufffd" in text and _LOST_BETWEEN_WORDS.search(text)
    return misread(text) or (_LOST if lost else None)
