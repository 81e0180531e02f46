"""Where an answer's opening ends, and where its ending starts."""

import re

from emdash_guard.markers.prose import LIST_ITEM

_LONGEST_OPENING = 300
_LONGEST_ENDING = 1_500
_SENTENCES_IN_AN_ENDING = 2
# From a letter to a line's end, or to a stop and the space after it.
_SENTENCE = re.compile(r"[^\W\d_](?:[^.!?。！？\n]++|[.!?]++(?![\"'”’)*_]*+\s))*+")


def opening_end(text: str) -> int:
    """The opening is the first sentence."""
    sentence = _SENTENCE.search(text)
    return min(sentence.end(), sentence.start() + _LONGEST_OPENING) if sentence else len(text)


def ending_start(text: str) -> int:
    """The ending is the last two sentences, and any list among or after them."""
    line_end = len(text.rstrip())
    floor = max(line_end - _LONGEST_ENDING, 0)
    wanted = _SENTENCES_IN_AN_ENDING
    for line in reversed(text[floor:line_end].split("\n")):
        line_start = line_end - len(line)
        if not LIST_ITEM.match(line):
            starts = [sentence.start() for sentence in _SENTENCE.finditer(line)]
            if len(starts) >= wanted:
                return line_start + (starts[-wanted] if len(starts) > wanted else 0)
            wanted -= len(starts)
        line_end = line_start - 1
    return floor
