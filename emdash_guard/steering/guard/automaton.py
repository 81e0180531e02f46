"""The whole automaton: prose, and the places where the guard stands aside."""

from dataclasses import dataclass, replace
from typing import Literal

from emdash_guard.markers.reasoning import FORMAT_OF, FORMATS, Harmony
from emdash_guard.steering.guard import prose
from emdash_guard.steering.guard.prose import ANSWER_START, LINE_START, InProse, Lead, Tail

_SHORTEST_FENCE, _LONGEST_FENCE = 3, 4
_LONGEST_INLINE = 3
_TOOL_CALL_ENDS = {
    "<tool_call>": "</tool_call>",
    "[TOOL_CALLS]": "",
    "<|python_tag|>": "",
}
TOOL_CALL_TAGS = tuple(filter(None, (*_TOOL_CALL_ENDS, *_TOOL_CALL_ENDS.values())))


@dataclass(frozen=True)
class Opening:
    """A line that opens a code fence, unless it turns out to be inline code."""

    mark: str
    length: int
    rest: Literal["none", "plain", "unchecked"] = "none"


@dataclass(frozen=True)
class Code:
    mark: str
    length: int
    closing: int | None = 0
    """How many marks this line has, or None if it cannot close the fence."""
    trailing: bool = False


@dataclass(frozen=True)
class Inline:
    """Code in backticks. It ends at as many backticks as opened it, or with the line."""

    length: int
    closing: int | None = None
    """How many backticks were written last, or None while they are the opening ones."""


@dataclass(frozen=True)
class Aside:
    """Reasoning or a tool call. With no end tag, the rest of the response."""

    until: str


@dataclass(frozen=True)
class Header:
    """A harmony message's header."""

    matched: int | None = None
    """How many letters of the final channel's name have been seen, or None for another."""


State = InProse | Opening | Code | Inline | Aside | Header
OFF = Aside("")
ENTRY_STATES: tuple[State, ...] = (
    *(OFF, ANSWER_START, Header(), Header(0)),
    *(Aside(end) for end in (Harmony.END, *filter(None, _TOOL_CALL_ENDS.values()))),
    *(Aside(form.closes) for form in FORMATS),
)
"""The states that bytes alone may not reach."""


def step(state: State, byte: int) -> State | None:
    """The state after a byte, or None if the byte is banned here."""
    character = chr(byte)
    match state:
        case InProse(lead=Lead.INDENT | Lead.AFTER_MARKER) if character in "`~":
            return Opening(character, 1)
        case InProse():
            after = prose.step(state, byte)
            return Inline(1) if after and character == "`" else after
        case Inline():
            return _in_inline(state, character)
        case Opening():
            return _in_opening(state, character)
        case Code():
            return _in_code(state, character)
        case Header(matched=int(matched)) if matched < len(Harmony.FINAL):
            if matched == 0 and character in " \n":
                return state
            return Header(matched + 1 if character == Harmony.FINAL[matched] else None)
    return state


def on_tag(state: State, tag: str) -> State | None:
    """The state after a control token, or None where it is only text."""
    if state == OFF:
        return OFF
    if tag in Harmony.TAGS:
        if tag == Harmony.MESSAGE:
            return ANSWER_START if state == Header(len(Harmony.FINAL)) else Aside(Harmony.END)
        return Header(0 if tag == Harmony.CHANNEL else None)
    if state == Aside(tag):
        return ANSWER_START if tag in FORMAT_OF else InProse()
    if isinstance(state, InProse) and tag in _TOOL_CALL_ENDS:
        return Aside(_TOOL_CALL_ENDS[tag])
    form = FORMAT_OF.get(tag)
    return Aside(form.closes) if form and (state, tag) == (ANSWER_START, form.opens) else None


def _in_opening(state: Opening, character: str) -> State | None:
    ticks = state.mark == "`"
    if character == state.mark:
        if state.rest == "none":
            longer = replace(state, length=state.length + 1)
            return longer if longer.length <= _LONGEST_FENCE else None
        if ticks:
            return Inline(_LONGEST_INLINE, closing=1)
        # Another tilde makes the line prose, which is safe only if it holds nothing like a dash.
        return InProse() if state.rest == "plain" else None
    if state.length < _SHORTEST_FENCE:
        return step(Inline(state.length) if ticks else InProse(), ord(character))
    if character == "\n":
        return Code(state.mark, state.length)
    plain = state.rest != "unchecked" and character.isascii() and character not in "-&`"
    return replace(state, rest="plain" if plain and not ticks else "unchecked")


def _in_inline(state: Inline, character: str) -> State | None:
    if character == "`":
        if state.closing is None:
            return Inline(min(state.length + 1, _LONGEST_INLINE))
        return replace(state, closing=min(state.closing, state.length) + 1)
    if state.closing == state.length:
        return prose.step(InProse(Tail.WORD), ord(character))
    return LINE_START if character == "\n" else replace(state, closing=0)


def _in_code(state: Code, character: str) -> State:
    closed = state.closing == state.length
    line_start = Code(state.mark, state.length)
    if character == "\n":
        return LINE_START if closed else line_start
    if character in " \t\r>" and (closed or state.closing == 0):
        return replace(state, trailing=closed)
    if character == state.mark and state.closing is not None and not state.trailing:
        return replace(state, closing=min(state.closing + 1, state.length))
    return replace(line_start, closing=None)
