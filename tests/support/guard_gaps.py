"""The gaps in the guard that docs/guard.md lists."""

import re

from emdash_guard.markers.dashes import any_prose_dashes
from emdash_guard.markers.prose import Prose

BACKTICK_IN_A_LINK_TARGET = re.compile(r"\]\([^\s()]*`")
URL_AT_A_RANGE_OR_FLAG = re.compile(r"www\.\S*\d(?:[–‒]| - )|(?:\d[–‒]|--)www\.")
FENCE_IN_INDENTED_CODE = re.compile(r"^(?: {4}|\t).*\n(?: {4}|\t).*(?:```|~~~)", re.MULTILINE)
LEFT_TO_THE_MODEL = re.compile(r"(?<=[a-zà-ÿ]{2})-\s|[\u2010\u2011\uff0d\ufe63]")


def escaped_dashes(text):
    """The dashes that are counted, but for those in a documented gap."""
    gaps = (FENCE_IN_INDENTED_CODE, URL_AT_A_RANGE_OR_FLAG, BACKTICK_IN_A_LINK_TARGET)
    if any(gap.search(text) for gap in gaps):
        return []
    prose = Prose(text).text  # any backtick left in it was never closed
    return [
        at
        for at, _ in any_prose_dashes(prose)
        if "`" not in prose[:at].rpartition("\n")[2] and not LEFT_TO_THE_MODEL.match(prose, at)
    ]
