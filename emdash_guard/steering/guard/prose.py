"""The guard's rules for a line of prose, a byte at a time.

A step returns None for a byte that is banned. The guard cannot see what the model means to write
next, so wherever a sign, a range, a flag or an address may begin, it bans nothing.
"""

from dataclasses import dataclass, replace
from enum import Enum, IntEnum, auto
from string import ascii_letters, digits

from emdash_guard.markers.dashes import BOX_LINE, EM_DASHES, EN_DASHES, HORIZONTAL_BAR, SPACES

_LONG_DASHES = EM_DASHES + HORIZONTAL_BAR
_CLOSERS = ")]\"'*”’"
_OPENERS = "([{\"'*_~“‘"
_TERM_SIGNS = digits + "/@#<$%°"
_FORMULA_SIGNS = "=^\\+×−"
_BOX_DRAWING = "".join(map(chr, range(0x2500, 0x2580)))
_KNOWN = _LONG_DASHES + EN_DASHES + SPACES + _CLOSERS + _OPENERS + _TERM_SIGNS + _FORMULA_SIGNS
_WIDE = {c.encode(): c for c in _KNOWN + _BOX_DRAWING if not c.isascii()}
_WIDE_STARTS = {spelling[:end] for spelling in _WIDE for end in range(1, len(spelling))}
_CYRILLIC = (0xD0, 0xD1)
# The first letters of every entity that is a dash. Any numeric one might be.
_ENTITIES = {b"&mdas", b"&ndas", b"&horb", b"&boxh", b"&Hori", b"&#x", b"&#X"}
_ENTITIES |= {b"&#%d" % digit for digit in range(10)}
_AMPERSAND = b"&amp;"
_STARTS = _WIDE_STARTS | {e[:end] for e in (*_ENTITIES, _AMPERSAND) for end in range(1, len(e))}
_BEFORE_A_NUMBER = (
    *("to", "of", "at", "by", "from", "about", "around", "below", "above", "between", "than"),
    *("is", "was", "are", "were", "be", "and", "or"),
)
_WATCHED = {word[:end] for word in (*_BEFORE_A_NUMBER, "www", "xn") for end in range(1, 8)}


class Tail(Enum):
    """What was written last."""

    LINE = auto()  # nothing but indentation
    SPACE = auto()
    WORD = auto()
    NAME = auto()  # "Monday"
    TERM = auto()  # "2x", "$20", "src/a": a run without spaces that is more than a word
    URL = auto()
    OPEN = auto()  # "(", "| ", ": ", "2x ": a sign, a flag or a rule may begin
    COLON = auto()
    BEFORE_NUMBER = auto()  # "to "
    OTHER = auto()
    SEMICOLON = auto()  # may have ended "&nbsp;"
    HYPHEN = auto()  # "word-"
    LOOSE_HYPHEN = auto()  # "word -"
    SPACED_HYPHEN = auto()  # "word - "
    FLAG = auto()  # "word --"
    BOX = auto()


class Lead(Enum):
    """How far the line has got through what may come before a code fence."""

    INDENT = auto()
    NUMBER = auto()
    MARKER = auto()
    AFTER_MARKER = auto()
    PAST = auto()


class Free(IntEnum):
    """What the rest of the line may hold."""

    NOTHING = auto()
    SIGNS = auto()  # hyphens and en dashes, in a formula or a line such as "-----BEGIN"
    DASHES = auto()  # all of them, in Cyrillic or in dialogue


_IN_A_TERM = (Tail.TERM, Tail.URL)
_AT_AN_OPENING = (Tail.LINE, Tail.OPEN, Tail.COLON)
_AFTER_A_SPACE = (Tail.SPACE, Tail.BEFORE_NUMBER, Tail.SPACED_HYPHEN)
_TAKE_AN_EN_DASH = (*_IN_A_TERM, *_AT_AN_OPENING, Tail.NAME, Tail.BEFORE_NUMBER)
_AFTER_PUNCTUATION = {"|": Tail.OPEN, ":": Tail.COLON, ";": Tail.SEMICOLON}


@dataclass(frozen=True)
class InProse:
    tail: Tail = Tail.OTHER
    word: str = ""
    """The run so far, while it matters: one letter, a watched word's start, a line's first sign."""
    pending: bytes = b""
    """The start of an entity, or of a wide character that the rules care about."""
    lead: Lead = Lead.PAST
    free: Free = Free.NOTHING
    blank: bool = False
    """The whole answer is still whitespace."""

    @property
    def after_a_space(self) -> bool:
        return self.tail in _AFTER_A_SPACE


LINE_START = InProse(Tail.LINE, lead=Lead.INDENT)
ANSWER_START = replace(LINE_START, blank=True)


def step(state: InProse, byte: int) -> InProse | None:
    written = state.pending + bytes([byte])
    if written in _ENTITIES:
        return None
    if written == _AMPERSAND:  # an entity may be escaped twice
        return InProse(Tail.SEMICOLON, pending=b"&", free=state.free)
    if written in _WIDE:
        return _character(replace(state, pending=b""), _WIDE[written])
    if state.pending and written in _STARTS:
        return replace(state, pending=written)
    if state.pending:
        plain = InProse(state.tail, free=state.free)
        return step(plain if state.pending.isascii() else _wide_byte(plain, written[0]), byte)
    if byte >= 0x80 and (state.tail, state.free) == (Tail.FLAG, Free.NOTHING):
        return None
    if written in _WIDE_STARTS:
        return InProse(state.tail, pending=written, free=state.free)
    return _character(state, chr(byte)) if byte < 0x80 else _wide_byte(state, byte)


def after_ban(state: InProse) -> InProse:
    """Where a banned byte leads, if it is written all the same. At a line's start it is speech."""
    return InProse(free=Free.DASHES if state.tail is Tail.LINE else state.free)


def _wide_byte(state: InProse, byte: int) -> InProse:
    free, tail = Free.DASHES if byte in _CYRILLIC else state.free, state.tail
    # Two-byte characters are mostly letters of scripts that use the Latin comma.
    is_letter = 0xC3 <= byte <= 0xD7
    if tail in _IN_A_TERM or (tail in (Tail.WORD, Tail.NAME) and byte <= 0xD7):
        return InProse(tail, free=free)
    return InProse(Tail.WORD if is_letter else Tail.OTHER, free=free)


def _character(state: InProse, character: str) -> InProse | None:
    if _is_banned(state, character):
        return None
    if character == "\n":
        return ANSWER_START if state.blank else LINE_START
    tail, free = _tail(state, character), state.free
    is_a_formula = character in _FORMULA_SIGNS and state.tail not in (Tail.LINE, Tail.URL)
    if is_a_formula or state.word + character == "--":
        free = max(free, Free.SIGNS)
    return InProse(
        tail,
        word=_word(state, character, tail),
        pending=b"&" if character == "&" and tail is not Tail.URL else b"",
        lead=_lead(state.lead, character),
        free=free,
        blank=state.blank and character in " \t",
    )


def _is_banned(state: InProse, character: str) -> bool:
    tail = state.tail
    if character in _LONG_DASHES:
        return state.free < Free.DASHES
    if state.free >= Free.SIGNS:
        return False
    if character in EN_DASHES:
        return tail not in _TAKE_AN_EN_DASH
    if tail is Tail.FLAG:
        return character not in ascii_letters + digits + ">"
    if tail is Tail.SPACED_HYPHEN:  # a number stays free, or "Price - 5" would turn negative
        return character in ascii_letters + _OPENERS + SPACES
    if character == "-":
        return tail in (Tail.HYPHEN, Tail.SEMICOLON)
    return character == BOX_LINE and tail not in (Tail.BOX, *_AT_AN_OPENING)


def _tail(state: InProse, character: str) -> Tail:
    before, word = state.tail, state.word
    if character in SPACES:
        return _space_tail(state)
    if character in _LONG_DASHES + EN_DASHES:
        return before if before is Tail.URL else Tail.OTHER
    if (before, character) == (Tail.COLON, "/") or word + character in ("www.", "xn-"):
        return Tail.URL
    if before in _IN_A_TERM:
        return before
    if character in _TERM_SIGNS or (_is_variable(state) and character in "-()_"):
        return Tail.TERM
    if character == "-":
        return _hyphen_tail(before)
    in_word = before in (Tail.WORD, Tail.NAME)
    if character.isalpha():
        return before if in_word else Tail.NAME if character.isupper() else Tail.WORD
    if in_word:
        if character in _CLOSERS:
            return Tail.WORD
    elif character in _OPENERS and before in (*_AFTER_A_SPACE, *_AT_AN_OPENING):
        return Tail.OPEN
    if character in ">+" and before is Tail.LINE:
        return Tail.LINE if character == ">" else Tail.OPEN
    return Tail.BOX if character in _BOX_DRAWING else _AFTER_PUNCTUATION.get(character, Tail.OTHER)


def _hyphen_tail(before: Tail) -> Tail:
    if before in _AT_AN_OPENING:
        return Tail.OPEN
    if before is Tail.LOOSE_HYPHEN:
        return Tail.FLAG
    return Tail.LOOSE_HYPHEN if before in _AFTER_A_SPACE else Tail.HYPHEN


def _space_tail(state: InProse) -> Tail:
    if state.tail in (Tail.LINE, Tail.BEFORE_NUMBER):
        return state.tail
    if state.tail in (Tail.TERM, *_AT_AN_OPENING) or _is_variable(state):
        return Tail.OPEN
    if state.tail is Tail.LOOSE_HYPHEN:
        return Tail.SPACED_HYPHEN
    return Tail.BEFORE_NUMBER if state.word in _BEFORE_A_NUMBER else Tail.SPACE


def _is_variable(state: InProse) -> bool:
    is_a_word = state.word == "a" or (state.word, state.tail) == ("i", Tail.NAME)
    return len(state.word) == 1 and state.word.isalpha() and not is_a_word


def _word(state: InProse, character: str, tail: Tail) -> str:
    if state.tail is Tail.LINE and character in "-+@":
        return character
    if tail not in (Tail.WORD, Tail.NAME) or not character.isalpha():
        return ""
    letter = character.lower()
    if state.tail in (*_AFTER_A_SPACE, *_AT_AN_OPENING):
        return letter if letter in _WATCHED else "z"  # all other variables are alike
    return state.word + letter if state.word and state.word + letter in _WATCHED else ""


def _lead(lead: Lead, character: str) -> Lead:
    if lead is Lead.INDENT and character in " \t>":
        return Lead.INDENT
    if lead in (Lead.INDENT, Lead.NUMBER) and character in digits:
        return Lead.NUMBER
    if (lead is Lead.INDENT and character in "-*+") or (lead is Lead.NUMBER and character in ".)"):
        return Lead.MARKER
    if lead in (Lead.MARKER, Lead.AFTER_MARKER) and character == " ":
        return Lead.AFTER_MARKER
    return Lead.PAST
