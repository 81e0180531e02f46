"""Where one prompt lifts the guard: at a dash that it holds itself, or that its language needs.

An exemption is the few bytes of text after which nothing is banned for one token.
"""

import re

from emdash_guard.markers.dashes import EM_DASHES, EN_DASHES, HORIZONTAL_BAR

CONTEXT_BYTES = 7
"""So that a context fits one integer on the device."""
MOST_EXEMPTIONS = 256
_FEWEST_BYTES = 3
_LANGUAGE_BYTES = 2000

_ANY_DASH = "|".join(EM_DASHES + EN_DASHES + HORIZONTAL_BAR)
_DASH = re.compile(rf"(?:{_ANY_DASH})+|--+ ?|- (?<= - )".encode())
_QUOTATION_START = re.compile('["\n]|“|«|: '.encode())
_ASKS_FOR = r"\b(?:in|into|to) (?:%s)\b"
_CYRILLIC = re.compile(
    r"(?:[а-яёіїє]{2,}\W+){2}[а-яёіїє]|" + _ASKS_FOR % "russian|ukrainian|belarusian|bulgarian"
)
_WITH_DIALOGUE = "french|spanish|portuguese|italian|polish|catalan|romanian|hungarian"
_NAMES_ONE = re.compile(
    _ASKS_FOR % _WITH_DIALOGUE
    + rf"|\b(?:{_WITH_DIALOGUE}) (?:dialog|conversation|story|scene)"
    + r"|[¿¡ąężł]|\b(?:français|español|diálogo|écri|escrib|escrev|scrivi|napisz)"
)
_SMALL_WORDS = re.compile(r"\b(?:le|la|les|un|une|des|du|est|entre|el|los|las|una|uma|que|por)\b")
_DIALOGUE = (b"\n", b"\n\xe2", b"\n\xe2\x80")


def exemptions(prompt: bytes) -> tuple[bytes, ...]:
    """Of a long prompt's dashes, the last are kept."""
    latest = prompt[-_LANGUAGE_BYTES:].decode(errors="ignore").lower()
    if _CYRILLIC.search(latest):
        return (b"",)
    found = [context for dash in _DASH.finditer(prompt) for context in _contexts(dash)]
    if _NAMES_ONE.search(latest) or len(set(_SMALL_WORDS.findall(latest))) >= 3:
        found += _DIALOGUE
    return tuple(dict.fromkeys(reversed(found)))[:MOST_EXEMPTIONS]


def _contexts(dash: re.Match[bytes]) -> list[bytes]:
    """One for each byte at which a token of it may begin."""
    text, (start, end) = dash.string, dash.span()
    before = _QUOTATION_START.split(text[max(0, start - CONTEXT_BYTES - 1) : start])[-1]
    lead = before.rstrip(b" ")
    if len(lead) < _FEWEST_BYTES:
        return []
    whole = before + text[start : min(end, start + CONTEXT_BYTES)]
    # After hyphens, it is the token that follows which is banned.
    last = len(whole) + dash[0].startswith(b"-")
    return [whole[:cut][-CONTEXT_BYTES:] for cut in range(len(lead), last)]
