"""The instructions under which a half-written sentence is replayed."""

from dataclasses import replace

from emdash_guard.dial.inspection import ReadPassage
from emdash_guard.files.prompts import with_last_user_turn
from emdash_guard.markers.marker import Marker
from emdash_guard.model.exchange import Request

PLAIN_STYLE = "Keep the prose plain and the punctuation simple."
_WORDS_NAMED = 12


def instructions(passage: ReadPassage, marker: Marker, own: str = "") -> dict[str, str]:
    """By name. The one that a test gave is among them, if it is not a standard one."""
    named = {
        "no instruction": "",
        "prohibition": _prohibition(marker),
        "plain style": PLAIN_STYLE,
    }
    if passage.instruction and passage.instruction not in named.values():
        named["the test's"] = passage.instruction
    return named | ({"your own": own.strip()} if own.strip() else {})


def instructed(passage: ReadPassage, marker: Marker, instruction: str) -> Request:
    """The passage's request, with this instruction in place of any known one that it ends with."""
    request = passage.request
    prompt = request.prompt
    for known in filter(None, instructions(passage, marker).values()):
        if prompt.endswith(known):
            prompt = prompt.removesuffix(known).rstrip() or prompt
    # Text to continue has to come last. A chat takes the instruction where a suite puts it.
    parts = (instruction, prompt) if request.format == "raw" else (prompt, instruction)
    turn = "\n\n".join(filter(None, parts))
    return replace(request, messages=with_last_user_turn(request.messages, turn))


def _prohibition(marker: Marker) -> str:
    words = marker.phrasing.words if marker.phrasing and not marker.spellings else ()
    if 0 < len(words) <= _WORDS_NAMED:
        return f"Do not use these words: {', '.join(words)}."
    return f"Do not use {marker.plural}."
