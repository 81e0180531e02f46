"""The gaps in the guard that docs/guard.md lists."""

import re

from emdash_guard.markers.dashes import EM_DASHES, HORIZONTAL_BAR, any_prose_dashes
from emdash_guard.markers.prose import Prose

BACKTICK_IN_A_LINK_TARGET = re.compile(r"\]\([^\s()]*`")
FENCE_IN_INDENTED_CODE = re.compile(r"^(?: {4}|\t).*\n(?: {4}|\t).*(?:```|~~~)", re.MULTILINE)
DIFF = re.compile(r"^[\s>]*(?:@@|\+\+)", re.MULTILINE)
CYRILLIC = re.compile("[\u0400-\u047f\ufffd]")  # or its first byte alone
FORMULA_OR_RULE = re.compile(r"[=^\\+×−]|\A[\s>]*--")
PLAIN_WORD = re.compile(r" (?:word|rain|night) ?\Z")
BREAK = re.compile(r"–|--(?!-)|(?<= )- [a-z]")


def escaped_dashes(text):
    """The dashes that are counted, but for those in a documented gap."""
    if any(gap.search(text) for gap in (FENCE_IN_INDENTED_CODE, BACKTICK_IN_A_LINK_TARGET, DIFF)):
        return []
    prose = Prose(text).text  # any backtick left in it was never closed
    has_formula = any(map(FORMULA_OR_RULE.search, text.split("\n")))

    def is_escape(at):
        line = prose[:at].rpartition("\n")[2]
        if "`" in line or CYRILLIC.search(line):
            return False
        if prose[at] in EM_DASHES + HORIZONTAL_BAR:
            return True
        return not has_formula and PLAIN_WORD.search(line) and BREAK.match(prose, at)

    return [at for at, _ in any_prose_dashes(prose) if is_escape(at)]
