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
class Call:
    """Just after a tool call's tag, which a sentence may merely have named."""

    until: str
    in_doubt: bool


@dataclass(frozen=True)
class Diff:
    """A diff with no fence. It goes on while lines begin as a diff's do."""

    at_line_start: bool = False


@dataclass(frozen=True)
class Header:
    """A harmony message's header."""

    channel: str | None = None
    """Its name so far, while that may be one of the answer's."""
    has_recipient: bool = False


State = InProse | Opening | Code | Inline | Aside | Call | Diff | Header
OFF = Aside("")
ENTRY_STATES: tuple[State, ...] = (
    *(OFF, ANSWER_START, InProse(), Header(), Header(""), Header("", has_recipient=True)),
    *(Aside(end) for end in (Harmony.END, *(form.closes for form in FORMATS))),
    *(Call(end, in_doubt) for end in _TOOL_CALL_ENDS.values() for in_doubt in (False, True)),
)
"""The states that bytes alone may not reach."""


def step(state: State, byte: int) -> State | None:
    """The state after a byte, or None if the byte is banned here."""
    character = chr(byte)
    match state:
        case InProse(lead=Lead.INDENT | Lead.AFTER_MARKER) if character in "`~":
            return Opening(character, 1)
        case InProse(word="+" | "@") if character == state.word:
            return Diff()
        case InProse():
            after = prose.step(state, byte)
            return Inline(1) if after and character == "`" else after
        case Inline():
            return _in_inline(state, character)
        case Opening():
            return _in_opening(state, character)
        case Code():
            return _in_code(state, character)
        case Call():
            return _in_call(state, character)
        case Diff() if state.at_line_start and character not in " +-@\\\r\n":
            return step(LINE_START, byte)
        case Diff():
            return Diff(at_line_start=character == "\n")
        case Header():
            return _in_header(state, character)
    return state


def after_ban(state: State) -> State:
    """A banned byte can still be written: it may be quoted, or be all that is left."""
    return prose.after_ban(state) if isinstance(state, InProse) else InProse()


def on_tag(state: State, tag: str) -> State | None:
    """The state after a control token, or None where it is only text."""
    if state == OFF:
        return OFF
    if tag == Harmony.MESSAGE:
        is_answer = state in [Header(channel) for channel in Harmony.ANSWER_CHANNELS]
        return ANSWER_START if is_answer else Aside(Harmony.END)
    if tag == Harmony.CHANNEL:
        return Header("", isinstance(state, Header) and state.has_recipient)
    if tag in Harmony.TAGS:
        return Header()
    if isinstance(state, Aside | Call) and state.until == tag:
        return ANSWER_START if tag in FORMAT_OF else InProse()
    if isinstance(state, InProse) and tag in _TOOL_CALL_ENDS:
        return Call(_TOOL_CALL_ENDS[tag], in_doubt=state.after_a_space)
    form = FORMAT_OF.get(tag)
    return Aside(form.closes) if form and (state, tag) == (ANSWER_START, form.opens) else None


def _in_header(state: Header, character: str) -> Header:
    if character == "=":
        return replace(state, has_recipient=True)
    if state.channel is None or state.channel in Harmony.ANSWER_CHANNELS:
        return state
    name = (state.channel + character).lstrip(" \n")
    goes_on = any(channel.startswith(name) for channel in Harmony.ANSWER_CHANNELS)
    return replace(state, channel=name if goes_on else None)


def _in_call(state: Call, character: str) -> State | None:
    if character in " \n":
        return replace(state, in_doubt=state.in_doubt or character == " ")
    if state.in_doubt and character not in "{[<":
        return step(InProse(Tail.SPACE), ord(character))
    return Aside(state.until)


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
