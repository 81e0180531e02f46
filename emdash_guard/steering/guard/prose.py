"""The guard's rules for a line of prose, a byte at a time.

A step returns None for a byte that is banned. Text may be cut off anywhere, so a byte is banned as
soon as stopping right after it could leave a dash that `emdash_guard.markers.dashes` counts.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from string import ascii_letters, digits

from emdash_guard.markers.dashes import (
    BOX_LINE,
    EM_DASHES,
    EN_DASHES,
    FLAG_OPENERS,
    HORIZONTAL_BAR,
    RANGE_DASHES,
    SPACES,
)

_DASHES = EM_DASHES + EN_DASHES + HORIZONTAL_BAR
_CLOSERS = ")]\"'*”’"
_BOX_DRAWING = "".join(map(chr, range(0x2500, 0x2580)))
_WIDE = {c.encode(): c for c in _DASHES + SPACES + _CLOSERS + _BOX_DRAWING if not c.isascii()}
_WIDE_STARTS = {spelling[:end] for spelling in _WIDE for end in range(1, len(spelling))}
# The first letters of every entity that is a dash. Any numeric one might be.
_ENTITIES = {b"&mdas", b"&ndas", b"&horb", b"&boxh", b"&Hori", b"&#x", b"&#X"}
_ENTITIES |= {b"&#%d" % digit for digit in range(10)}
_AMPERSAND = b"&amp;"
_ENTITY_STARTS = {
    entity[:end] for entity in (*_ENTITIES, _AMPERSAND) for end in range(1, len(entity))
}
_YEAR_DIGITS = 4


class Tail(Enum):
    """What was written last."""

    SPACE = auto()
    WORD = auto()
    OTHER = auto()
    NUMBER = auto()
    RANGE = auto()  # a digit and an en dash
    OPENER = auto()  # "("
    SEMICOLON = auto()  # may have ended "&nbsp;"
    CELL = auto()  # "| "
    HYPHEN = auto()  # "word-"
    OPENING_HYPHEN = auto()  # "(-", or the first thing in a line or a cell
    LOOSE_HYPHEN = auto()  # "word -"
    FLAG = auto()  # "word --"
    AFTER_NUMBER = auto()  # "10 "
    MINUS = auto()  # "10 -"
    OPERAND = auto()  # "10 - "
    BOX = auto()


class Lead(Enum):
    """How far the line has got through what may come before a code fence."""

    INDENT = auto()
    NUMBER = auto()
    MARKER = auto()
    AFTER_MARKER = auto()
    PAST = auto()


_HALF_A_FLAG = {Tail.OPENING_HYPHEN, Tail.LOOSE_HYPHEN, Tail.MINUS}
# These are dashes unless the right thing comes next.
_MUST_GO_ON_WITH = {
    Tail.RANGE: digits + ascii_letters + "$",
    Tail.FLAG: ascii_letters,
    Tail.OPERAND: digits + "\n",
}
_MATTERS_TO_WIDE = {Tail.WORD, Tail.NUMBER, Tail.LOOSE_HYPHEN, Tail.BOX}
_AFTER_PUNCTUATION = {"|": Tail.CELL, ";": Tail.SEMICOLON} | dict.fromkeys(RANGE_DASHES, Tail.RANGE)
_AFTER_PUNCTUATION |= dict.fromkeys(FLAG_OPENERS, Tail.OPENER)


@dataclass(frozen=True)
class InProse:
    tail: Tail = Tail.OTHER
    digits: int = 0
    pending: bytes = b""
    """The start of an entity, or of a wide character that the rules care about."""
    lead: Lead = Lead.PAST
    may_be_bullet: bool = False
    may_be_rule: bool = False
    is_rule: bool = False
    """The line holds "--", so it must stay a rule or a table's separator."""
    blank: bool = False
    """The whole answer is still whitespace."""


LINE_START = InProse(Tail.SPACE, lead=Lead.INDENT, may_be_bullet=True, may_be_rule=True)
ANSWER_START = replace(LINE_START, blank=True)


def step(state: InProse, byte: int) -> InProse | None:
    written = state.pending + bytes([byte])
    if written in _ENTITIES:
        return None
    if written == _AMPERSAND:  # an entity may be escaped twice
        return InProse(Tail.SEMICOLON, pending=b"&")
    if written in _WIDE:
        return _character(replace(state, pending=b""), _WIDE[written])
    if state.pending and written in _WIDE_STARTS | _ENTITY_STARTS:
        return replace(state, pending=written)
    if state.pending:
        return step(InProse(state.tail if state.pending.isascii() else Tail.OTHER), byte)
    return _character(state, chr(byte)) if byte < 0x80 else _wide_byte(state, byte)


def _wide_byte(state: InProse, byte: int) -> InProse | None:
    if state.is_rule or state.tail in _MUST_GO_ON_WITH:
        return None
    if bytes([byte]) in _WIDE_STARTS:
        tail = Tail.LOOSE_HYPHEN if state.tail is Tail.MINUS else state.tail
        return InProse(tail if tail in _MATTERS_TO_WIDE else Tail.OTHER, pending=bytes([byte]))
    # Two-byte characters are mostly letters of scripts that use the Latin comma.
    in_word = 0xC3 <= byte <= 0xD7 or (byte < 0xC0 and state.tail is Tail.WORD)
    return InProse(Tail.WORD if in_word else Tail.OTHER)


def _character(state: InProse, character: str) -> InProse | None:
    if _makes_a_rule(state, character):
        return InProse(_tail(state, character), is_rule=True)
    if _is_banned(state, character):
        return None
    if character == "\n":
        return ANSWER_START if state.blank else LINE_START
    tail = _tail(state, character)
    return InProse(
        tail,
        digits=min(state.digits, _YEAR_DIGITS) + 1 if tail is Tail.NUMBER else 0,
        pending=b"&" if character == "&" else b"",
        lead=_lead(state.lead, character),
        may_be_bullet=state.may_be_bullet and character in " \t>*+-",
        may_be_rule=state.may_be_rule and character in " \t|:-",
        blank=state.blank and character in " \t",
    )


def _makes_a_rule(state: InProse, character: str) -> bool:
    if state.is_rule or (state.may_be_rule and state.tail is Tail.FLAG):
        return character in ("\r|:-" if state.tail is Tail.LOOSE_HYPHEN else " \t\r|:-")
    return state.may_be_rule and state.tail is Tail.HYPHEN and character == "-"


def _is_banned(state: InProse, character: str) -> bool:
    if state.is_rule:
        return character != "\n"
    if state.tail in _MUST_GO_ON_WITH:
        return character not in _MUST_GO_ON_WITH[state.tail]
    if character in _DASHES:
        return not (state.tail is Tail.NUMBER and character in RANGE_DASHES)
    if character == "-":
        return state.tail in (Tail.HYPHEN, Tail.SEMICOLON)
    if character in SPACES + "&":
        return state.tail is Tail.LOOSE_HYPHEN or (state.tail is Tail.MINUS and character != " ")
    return character == BOX_LINE and state.tail is not Tail.BOX


def _tail(state: InProse, character: str) -> Tail:
    before = state.tail
    if character == "-":
        return _hyphen_tail(state)
    if character in SPACES:
        return _space_tail(state, character)
    if character.isdigit():
        return Tail.NUMBER
    if character.isalpha() or (character in _CLOSERS and before is Tail.WORD):
        return Tail.WORD
    if character in _BOX_DRAWING:
        return Tail.BOX
    return _AFTER_PUNCTUATION.get(character, Tail.OTHER)


def _hyphen_tail(state: InProse) -> Tail:
    if state.tail is Tail.AFTER_NUMBER:
        return Tail.MINUS
    if state.tail in _HALF_A_FLAG:
        return Tail.FLAG
    if state.tail is Tail.SPACE and not state.may_be_bullet:
        return Tail.LOOSE_HYPHEN
    opens = state.tail in (Tail.SPACE, Tail.CELL, Tail.OPENER)
    return Tail.OPENING_HYPHEN if opens else Tail.HYPHEN


def _space_tail(state: InProse, space: str) -> Tail:
    if state.tail is Tail.MINUS:
        return Tail.OPERAND
    if state.tail is Tail.NUMBER and space == " " and state.digits != _YEAR_DIGITS:
        return Tail.AFTER_NUMBER
    return Tail.CELL if state.tail is Tail.CELL else Tail.SPACE


def _lead(lead: Lead, character: str) -> Lead:
    if lead is Lead.INDENT and character in " \t>":
        return Lead.INDENT
    if lead in (Lead.INDENT, Lead.NUMBER) and character.isdigit():
        return Lead.NUMBER
    if (lead is Lead.INDENT and character in "-*+") or (lead is Lead.NUMBER and character in ".)"):
        return Lead.MARKER
    if lead in (Lead.MARKER, Lead.AFTER_MARKER) and character == " ":
        return Lead.AFTER_MARKER
    return Lead.PAST
