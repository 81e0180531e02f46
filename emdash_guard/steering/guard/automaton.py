"""Where a response stands: in reasoning, in plain prose, or inside something that is still open.

The gate's counter decides what a mark is (see `drafts.py`). This automaton only says when the
counter's verdict can no longer change, in a form that a GPU can follow. In plain prose an em dash
counts whatever follows it, so it is banned before it is drawn. When in doubt, nothing is banned.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Literal

from emdash_guard.markers.dashes import ALL_DASHES, EM_DASHES, HORIZONTAL_BAR
from emdash_guard.markers.reasoning import ASIDE_TAGS, FORMATS, Harmony

_SHORTEST_FENCE, _LONGEST_FENCE, _LONGEST_INLINE, _CODE_INDENT = 3, 6, 3, 4
_CLOSERS = ")\"'*"
_UNIT_LETTERS = "%.ABCDEFKMPadhkmnprst"
"""What a number's unit may be spelled with, as in "9 a.m.—11 a.m."."""
_JSON_SIGNS = " \t\r\n[]{},.:+-0123456789Eaeflnrstu"

_REASONING = {form.opens: form.closes for form in FORMATS}
_HIDDEN_ELEMENTS = ("script", "style", "svg", "math", "select", "pre", "code", "kbd", "samp", "var")
_HIDDEN = {"<!--": "-->", "{{": "}}", "{%": "%}"} | {
    f"<{name}{after}": f"</{name}>" for name in _HIDDEN_ELEMENTS for after in " >"
}
TAGS = frozenset({*ASIDE_TAGS, *ASIDE_TAGS.values()})
"""The tags of reasoning and tool calls. A special token for one is read as if it were spelled."""
_TAG_STARTS = {tag[:end] for tag in (*ASIDE_TAGS, *_HIDDEN) for end in range(1, len(tag))}

_EM_DASH, _OTHER_DASH = "—", "–"
OTHER_LETTER, OTHER_SIGN = "é", "§"
_ZEROS = (0x660, 0x6F0, 0x966, 0x9E6, 0xE50, 0xFF10)
READ_AS = {
    **{dash: _OTHER_DASH for dash in ALL_DASHES if not dash.isascii()},
    **dict.fromkeys(EM_DASHES + HORIZONTAL_BAR, _EM_DASH),
    **{chr(zero + digit): "0" for zero in _ZEROS for digit in range(10)},
    **dict.fromkeys("”’", "'"),
    **{sign: sign for sign in sorted("".join(TAGS)) if not sign.isascii()},
}
"""The characters beyond ASCII that the rules tell apart. Any other is a letter or a sign."""


class Tail(Enum):
    """What was written last, in a line of prose."""

    WORD = auto()
    OTHER = auto()
    BRACKET = auto()  # a link's target may follow
    NUMBER = auto()  # a range may follow
    NUMBER_AND_SPACE = auto()
    UNIT = auto()  # "5°", "1990年"
    RANGE = auto()  # "1990—"
    RULE = auto()  # the line holds nothing but dashes


@dataclass(frozen=True)
class Prose:
    tail: Tail = Tail.OTHER


@dataclass(frozen=True)
class Margin:
    """The whitespace that opens a line."""

    after: Literal["nothing", "text", "a blank line", "indented code"]
    width: int = 0


@dataclass(frozen=True)
class Lead:
    """The marks of a quotation or a list item, which may stand before a fence."""

    last: Literal["quote", "number", "marker", "space"] = "quote"
    indented: bool = False


@dataclass(frozen=True)
class OpenLine:
    """The rest of a line that may turn out to be code."""

    indented: bool = False


@dataclass(frozen=True)
class Opening:
    """A line that opens a fence, unless it turns out to be inline code."""

    mark: str
    indented: bool
    length: int = 1
    has_label: bool = False


@dataclass(frozen=True)
class Fence:
    mark: str
    length: int
    indented: bool = False
    closing: int | None = 0
    """How many marks this line has, or None if it cannot close the fence."""
    after_space: bool = False


@dataclass(frozen=True)
class Inline:
    """Code in backticks. It ends at as many backticks as opened it, or with the line."""

    length: int = 1
    closing: int | None = None
    """How many backticks were written last, or None while they are the opening ones."""


@dataclass(frozen=True)
class LinkTarget:
    pass


@dataclass(frozen=True)
class FrontMatter:
    """The answer so far, while it is a start of `---` and a line break."""

    written: str


@dataclass(frozen=True)
class Json:
    """An answer that is JSON so far. Its values count as prose, and its keys do not."""

    place: Literal["between", "after a colon", "value", "in doubt"] = "between"
    escaped: bool = False


@dataclass(frozen=True)
class Maybe:
    """The start of a tag, which may yet turn out to be ordinary text."""

    written: str
    opens_the_answer: bool = False


@dataclass(frozen=True)
class HtmlTag:
    in_quotes: bool = False
    at_line_start: bool = False


@dataclass(frozen=True)
class Hidden:
    """Markup that a reader does not see, such as a script. With no end, the rest of the answer."""

    until: str
    matched: int = 0


@dataclass(frozen=True)
class Aside:
    """Reasoning or a tool call. With no end tag, the rest of the response."""

    until: str
    matched: int = 0


@dataclass(frozen=True)
class Call:
    """Just after the tag of a tool call or of later reasoning, which a sentence may only name."""

    until: str
    after_space: bool = False


@dataclass(frozen=True)
class Header:
    """A harmony message's header."""

    channel: str | None = None
    """Its name so far, while that may be one of the answer's."""
    has_recipient: bool = False


@dataclass(frozen=True)
class Retry:
    """For the one token at which a dash was taken back: no other dash may begin there."""

    after_a_word: bool


Place = (
    Prose | Margin | Lead | OpenLine | Opening | Fence | Inline | LinkTarget | FrontMatter | Json
) | (Maybe | HtmlTag | Hidden | Aside | Call | Header | Retry)


OFF, ANSWER_START = Aside(""), Margin("nothing")
RANGE = Prose(Tail.RANGE)
"""A token such as "—and" is banned after a number, but no token is once the dash is written."""
_UNKNOWN = Hidden("")
"""Where an answer's structure is too odd to follow. The counter then judges it at its end."""
ENTRY_PLACES: tuple[Place, ...] = (
    *(OFF, ANSWER_START, Retry(False), Retry(True), Aside(Harmony.END)),
    *(Header(), Header(""), Header("", has_recipient=True)),
)
"""The places that bytes alone may not reach."""


def is_answer(place: Place) -> bool:
    return not isinstance(place, Aside | Call | Header)


def is_open(place: Place) -> bool:
    """Whether text that is still to come can decide if the text here is prose."""
    if isinstance(place, Margin):
        return place.after == "indented code"
    return place.indented if isinstance(place, Lead) else not isinstance(place, Prose)


def step(place: Place, character: str) -> tuple[Place, bool]:
    """The place after a character, and whether a token that holds it is banned."""
    after = _next(place, character)
    if isinstance(place, Retry):
        return after, character in ALL_DASHES
    if place == RANGE:
        return after, not character.isdecimal()
    return after, character == _EM_DASH and after in (Prose(), Json("value"))


def on_harmony_tag(place: Place, tag: str) -> Place:
    if place == OFF:
        return OFF
    if tag == Harmony.MESSAGE:
        answers = place in [Header(channel) for channel in Harmony.ANSWER_CHANNELS]
        return ANSWER_START if answers else Aside(Harmony.END)
    if tag == Harmony.CHANNEL:
        return Header("", isinstance(place, Header) and place.has_recipient)
    return Header()


def _next(place: Place, character: str) -> Place:
    return _READERS[type(place)](place, character)


def _after_all(place: Place, text: str) -> Place:
    for character in text:
        place = _next(place, character)
    return place


def _new_line(indented: bool = False) -> Margin:
    return Margin("indented code" if indented else "text")


def _in_prose(place: Prose, character: str) -> Place:
    tail = place.tail
    if character in _TAG_STARTS:
        return Maybe(character)
    if character in "\n`":
        return Inline() if character == "`" else _new_line()
    if (tail, character) == (Tail.BRACKET, "("):
        return LinkTarget()
    if tail is Tail.RULE and character in (" ", _EM_DASH):
        return place
    if tail in (Tail.NUMBER, Tail.UNIT) and character == _EM_DASH:
        return RANGE
    if character.isdecimal():
        return Prose(Tail.NUMBER)
    if character == " ":
        return Prose(Tail.NUMBER_AND_SPACE if tail is Tail.NUMBER else Tail.OTHER)
    if tail in (Tail.NUMBER, Tail.NUMBER_AND_SPACE, Tail.UNIT) and character in _UNIT_LETTERS:
        return Prose(Tail.UNIT)
    if (tail, character) == (Tail.NUMBER, OTHER_SIGN):
        return Prose(Tail.UNIT)
    if character.isalpha() or (tail is Tail.WORD and character in _CLOSERS):
        return Prose(Tail.WORD)
    return Prose(Tail.BRACKET if character == "]" else Tail.OTHER)


def _in_margin(place: Margin, character: str) -> Place:
    if character == "\n":
        return Margin("a blank line" if place.after == "text" else place.after)
    if character in " \t\r":
        width = place.width + {" ": 1, "\t": _CODE_INDENT, "\r": 0}[character]
        return replace(place, width=min(width, _CODE_INDENT))
    if place.after == "nothing" and character in "<[◁":
        return Maybe(character, opens_the_answer=True)
    if place.after == "nothing" and character == "{":
        return Json()
    if place.after == "nothing" and place.width < _CODE_INDENT and character == _EM_DASH:
        return Prose()  # This is no horizontal rule: it may continue the prompt's last sentence.
    if (place, character) == (ANSWER_START, "-"):
        return FrontMatter(character)
    return _in_lead(Lead(indented=place.width == _CODE_INDENT and place.after != "text"), character)


def _in_lead(place: Lead, character: str) -> Place:
    last = place.last
    if last in ("quote", "space") and character in "`~":
        return Opening(character, place.indented)
    if last == "quote" and character in " \t>":
        return place
    if last in ("quote", "number") and character.isdecimal():
        return replace(place, last="number")
    if character in {"quote": "-*+", "number": ".)"}.get(last, ""):
        return replace(place, last="marker")
    if last in ("marker", "space") and character == " ":
        return replace(place, last="space")
    if place.indented:
        return _in_open_line(OpenLine(indented=True), character)
    if last == "quote" and character == _EM_DASH:
        return Prose(Tail.RULE)
    return _next(Prose(Tail.NUMBER if last == "number" else Tail.OTHER), character)


def _in_open_line(place: OpenLine, character: str) -> Place:
    return _new_line(place.indented) if character == "\n" else place


def _in_link_target(place: LinkTarget, character: str) -> Place:
    if character in "`(":
        return OpenLine()
    return _in_prose(Prose(), character) if character in " \t\n)" else place


def _in_opening(place: Opening, character: str) -> Place:
    if character == place.mark and not place.has_label:
        longer = replace(place, length=place.length + 1)
        return longer if longer.length <= _LONGEST_FENCE else _UNKNOWN
    if place.length < _SHORTEST_FENCE and not place.indented:
        return _next(Inline(place.length) if place.mark == "`" else Prose(), character)
    if place.length < _SHORTEST_FENCE or character == place.mark:
        return _next(OpenLine(place.indented), character)
    if character == "\n":
        return Fence(place.mark, place.length, place.indented)
    return replace(place, has_label=True)


def _in_fence(place: Fence, character: str) -> Place:
    closed = place.closing == place.length
    line_start = Fence(place.mark, place.length, place.indented)
    if character == "\n":
        return _new_line(place.indented) if closed else line_start
    if character in " \t\r>" and (closed or place.closing == 0):
        return replace(place, after_space=closed or place.indented)
    if place.indented and place == line_start:  # so it may have been indented code, and no fence
        return _UNKNOWN
    if character == place.mark and place.closing is not None and not (closed and place.after_space):
        return replace(line_start, closing=min(place.closing + 1, place.length))
    return replace(line_start, closing=None)


def _in_inline(place: Inline, character: str) -> Place:
    if character != "`":
        if place.closing == place.length:
            return _next(Prose(Tail.WORD), character)
        return _new_line() if character == "\n" else replace(place, closing=0)
    if place.closing is not None:
        return replace(place, closing=min(place.closing, place.length) + 1)
    return Inline(place.length + 1) if place.length < _LONGEST_INLINE else OpenLine()


def _in_front_matter(place: FrontMatter, character: str) -> Place:
    if "---\n".startswith(written := place.written + character):
        return FrontMatter(written)
    if re.fullmatch("---\n[a-z_]", written):
        return Fence("-", 3, closing=None)
    return _after_all(_new_line(), written)


def _in_json(place: Json, character: str) -> Place:
    if place.place in ("between", "after a colon"):
        if character == '"':
            return Json("in doubt" if place.place == "between" else "value")
        if character not in _JSON_SIGNS:
            return OpenLine()
        return (
            place if character.isspace() else Json("after a colon") if character == ":" else Json()
        )
    if character == "\n":
        return _UNKNOWN
    if character == '"' and not place.escaped:
        return Json()
    in_doubt = character.isdecimal() or character in "`]<{"
    return Json("in doubt" if in_doubt else place.place, character == "\\" and not place.escaped)


def _in_maybe(place: Maybe, character: str) -> Place:
    written, is_first = place.written + character, place.opens_the_answer
    if until := ASIDE_TAGS.get(written):
        is_certain = (is_first and written in _REASONING) or character not in ">]"
        return Aside(until) if is_certain else Call(until)
    if written in _HIDDEN:
        return Hidden(_HIDDEN[written])
    if written in _TAG_STARTS:
        return Maybe(written, is_first and any(tag.startswith(written) for tag in _REASONING))
    if re.match("<[a-zA-Z!?]", written):
        return _after_all(HtmlTag(), written[2:])
    return _after_all(Json() if is_first and written[0] == "[" else Prose(), written[1:])


def _in_html_tag(place: HtmlTag, character: str) -> Place:
    if character == "`":
        return OpenLine()
    if place.at_line_start and not character.isspace():  # it was a sign, as in "a<b"
        return _next(_new_line(), character)
    if character == "\n":
        return Margin("a blank line") if place.at_line_start else replace(place, at_line_start=True)
    if character == ">" and not place.in_quotes:
        return Prose()
    return HtmlTag(place.in_quotes != (character == '"'))


def _until_its_end(place: Hidden | Aside, character: str) -> Place:
    written = place.until[: place.matched] + character
    if written == place.until:
        return ANSWER_START if written in _REASONING.values() else Prose()
    while not place.until.startswith(written):
        written = written[1:]
    return type(place)(place.until, len(written))


def _in_call(place: Call, character: str) -> Place:
    if character == " ":
        return Call(place.until, after_space=True)
    is_named = character.islower() if place.after_space else character in ".,;:)\"'*`"
    return _next(Prose() if is_named else Aside(place.until), character)


def _in_header(place: Header, character: str) -> Header:
    if character == "=":
        return replace(place, has_recipient=True)
    if place.channel is None or place.channel in Harmony.ANSWER_CHANNELS:
        return place
    name = (place.channel + character).lstrip(" \n")
    goes_on = any(channel.startswith(name) for channel in Harmony.ANSWER_CHANNELS)
    return replace(place, channel=name if goes_on else None)


_READERS: dict[type, Callable[[Any, str], Place]] = {
    Prose: _in_prose,
    Margin: _in_margin,
    Lead: _in_lead,
    OpenLine: _in_open_line,
    Opening: _in_opening,
    Fence: _in_fence,
    Inline: _in_inline,
    LinkTarget: _in_link_target,
    FrontMatter: _in_front_matter,
    Json: _in_json,
    Maybe: _in_maybe,
    HtmlTag: _in_html_tag,
    Hidden: _until_its_end,
    Aside: _until_its_end,
    Call: _in_call,
    Header: _in_header,
    Retry: lambda place, character: place if character == " " else OFF,
}
