"""The instructions under which a half-written sentence is replayed."""

from dataclasses import replace

from emdash_guard.dial.inspection import ReadPassage
from emdash_guard.files.prompts import with_last_user_turn
from emdash_guard.markers.built_in import token_marker
from emdash_guard.model.exchange import Request

PLAIN_STYLE = "Keep the prose plain and the punctuation simple."


def instructions(passage: ReadPassage, marker: str, own: str = "") -> dict[str, str]:
    """By name. The one that a test gave is among them, if it is not a standard one."""
    named = {
        "no instruction": "",
        "prohibition": f"Do not use {token_marker(marker).plural}.",
        "plain style": PLAIN_STYLE,
    }
    if passage.instruction and passage.instruction not in named.values():
        named["the test's"] = passage.instruction
    return named | ({"your own": own.strip()} if own.strip() else {})


def instructed(passage: ReadPassage, marker: str, instruction: str) -> Request:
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
