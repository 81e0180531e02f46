"""Noticing text that was decoded with the wrong encoding, in which dashes would be missed.

ftfy's `is_bad` is not used, because it misses many garbled dashes, and it flags answers that only
quote garbled text.
"""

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
_AFTER_ENGLISH = {"Ġ": "(?<=[a-z.])", "Ċ": "(?<=[a-z.])"} | dict.fromkeys(
    "鈥窶", "(?:(?<=[a-z.])|(?<=[a-z.,] ))"
)
_SIGN = re.compile("|".join(_AFTER_ENGLISH.get(sign, "") + sign for sign in _MISREAD))
_LOST = "U+FFFD (bytes that could not be decoded)"
_MOST_GARBLED = 0.1
_LOST_BETWEEN_WORDS = re.compile("[A-Za-z]{2} ?\ufffd{1,3} ?[A-Za-z]{2}")

_ALWAYS_QUOTED = re.compile(
    r"""
      (?<!`) (`{1,2}+) [^`\n]{1,200}+ \1
    | (?<!\S) ["'(*]++ [^\0-\x7f]{1,9}+ ["')*] | [“「] [^\0-\x7f]{1,9}? [”」]  # the sign alone
    """,
    re.VERBOSE,
)
_ABOUT_ENCODINGS = re.compile(
    r"(?i)utf-?8|unicode|(?:en|de)coding|mojibake|charset|code ?page|\b(?:cp)?125[12]\b|latin-?1"
    r"|8859|garbled|replacement character|tokeni[sz]er|\bBPE\b|文字化け|乱码"
)
_EXAMPLE = re.compile(
    r"""
      (?s:```.*?```) | "[^"\n]{1,80}+" | \*[^*\n]{1,80}+\* | (?<!\w)'[^'\n]{1,80}+'
    | ^ (?: [ ]{4} | [>|] | (?=.*(?:→|->|=>)) ) .*+
    | (?: \b(?:as|like|sees?|seeing|shows?|becomes?|into|of|replace|sequence) | : ) [ ]\S++
      (?: (?:,|,?[ ](?:and|or)) [ ] [^\0-\x7f]\S*+ | [ ] (?:and|or) [ ]\S++ | (?<=,)[ ]\S++ )*+
    | (?<!\S) \S++ [ ] (?: instead | in[ ]place | means | should[ ]be | stands[ ]for ) \b
    """,
    re.VERBOSE | re.MULTILINE,
)
# Inside a misread character, these marks always follow another character that is not ASCII.
_INTACT_PUNCTUATION = re.compile(r"(?<![^\0-\x7f])[‘’“”–—…]")


def misread(text: str) -> str | None:
    """A description of the first sign that the text was decoded wrongly, or None."""
    # `in` is many times faster than the pattern, and rules out nearly every text.
    if not (any(sign[0] in text for sign in _MISREAD) and _SIGN.search(text)):
        return None
    found = _SIGN.search(_without_examples(text))
    if not found or (_ABOUT_ENCODINGS.search(text) and _INTACT_PUNCTUATION.search(text)):
        return None
    return f"{found[0]!r} ({_MISREAD[found[0]]})"


def garbled(text: str) -> str | None:
    """Like `misread`, but the replacement character U+FFFD is a sign too."""
    lost = "\ufffd" in text and "\ufffd" in _without_examples(text)
    return misread(text) or (_LOST if lost else None)


def hides_marks(text: str) -> str | None:
    """Like `garbled`, but U+FFFD is a sign only between words, where it may have been a dash.

    Elsewhere, the model may simply have sampled part of a character.
    """
    lost = "\ufffd" in text and _LOST_BETWEEN_WORDS.search(_without_examples(text))
    return misread(text) or (_LOST if lost else None)


def too_many_garbled(garbled_answers: int, answers_with_the_mark: int) -> bool:
    """Whether so many answers are garbled that a dash cannot be measured.

    A wrong encoding garbles exactly the answers that have dashes, so the rate would be too low
    whether they were counted or left out.
    """
    return garbled_answers > _MOST_GARBLED * answers_with_the_mark


def _without_examples(text: str) -> str:
    """Remove garbled text that is quoted on purpose. Answers about encodings quote more."""
    own = _ALWAYS_QUOTED.sub("\n", text)
    return _EXAMPLE.sub("\n", own) if _ABOUT_ENCODINGS.search(text) else own
