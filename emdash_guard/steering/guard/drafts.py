"""Taking tokens back: let the model write, and go back when the gate's counter finds a mark.

Tokens are held while they may be part of a dash or a listed word. Once later text cannot change the
count, the counter is asked. If it finds a mark, the model draws again from where the mark began.
"""

import codecs
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Literal, NamedTuple

from emdash_guard.markers import dashes
from emdash_guard.markers.document import deciding_offset
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.prose import Prose, is_json
from emdash_guard.markers.words import WordList
from emdash_guard.steering.guard.automaton import Fence
from emdash_guard.steering.guard.modes import DEFAULT_MODE
from emdash_guard.steering.guard.runner import Guard

Kind = Literal["dashes", "words"]

# An entity or an escape may stand for any character.
_ESCAPE = re.compile(r"&(?:[#\w]|\Z)|\\(?:u|\Z)")
_UNFINISHED_ESCAPE = re.compile(r"(?:&(?:amp;)*#?\w{0,32}|\\(?:u\w{0,3})?)\Z")
_TAG_START = re.compile(r"[<\[◁][^<\[◁]*\Z")
_TAG_END = re.compile(r"\A.*?[>▷\]]")


def joined_words(markers: Sequence[Marker]) -> WordList | None:
    forms = [form for one in markers if one.phrasing for form in one.phrasing.word_list.forms]
    return WordList(forms) if forms else None


class _Step(NamedTuple):
    token: int
    text: str
    """What it adds to the answer."""
    unfinished: bytes
    """The first bytes of a split character."""
    state: int
    forced: bool = False
    """It was drawn although it was ruled out, so another constraint allows nothing else."""


class Draft:
    """One response, whose last few tokens may still be taken back.

    `kept` are tokens that it already has, and `ends` those that end a response. With neither
    `dashes` nor `words`, a draft only follows the guard's state.
    """

    def __init__(
        self,
        guard: Guard,
        prompt: Sequence[int],
        kept: Sequence[int] = (),
        *,
        dashes: bool = False,
        words: WordList | None = None,
        ends: Iterable[int] = (),
    ) -> None:
        self.settled = len(kept)
        """How many tokens are final, and can be shown."""
        self._guard, self._dashes, self._words, self._ends = guard, dashes, words, sorted(ends)
        self._last_settled = _Step(0, "", b"", guard.start(DEFAULT_MODE, prompt, kept))
        self._shown = ""
        """The settled text, back to the last paragraph that can be counted by itself."""
        self._held: list[_Step] = []
        self._held_text = ""
        self._taken_back: dict[int, dict[int, Kind]] = {}
        """For each position, the tokens that began a mark there."""

    def __len__(self) -> int:
        return self.settled + len(self._held)

    @property
    def avoided(self) -> list[int]:
        """The tokens that must not come next. The model meant to go on, so it may not end here."""
        taken = self._taken_back.get(len(self))
        return list(dict.fromkeys([*taken, *self._ends])) if taken else []

    @property
    def retries(self) -> bool:
        """Whether a dash was taken back here, so that no dash of any kind may come next."""
        return "dashes" in self._taken_back.get(len(self), {}).values()

    @property
    def state(self) -> int:
        """The guard's state for the next token, in the first mode."""
        return self._guard.retrying(self._last.state) if self.retries else self._last.state

    def add(self, token: int, *, is_last: bool = False) -> Kind | None:
        """Add a token. If that reveals a mark, go back to before the mark and return its kind."""
        before, step = self._last, self._read(token)
        self._held.append(step)
        self._held_text += step.text
        leaves = not self._guard.is_answer(step.state)
        is_final, is_decided = is_last or leaves, True
        if self._may_hold_a_mark():
            text = self._shown + self._held_text
            if leaves and self._guard.spelling(token):  # a spelled tag is no part of the answer
                text = _TAG_START.sub("", text)
            if not is_final and self._is_open(text):
                return None
            prose = Prose(text)
            undecided = len(prose.text) if is_final else dashes.first_undecided(prose.text)
            for offset, kind in sorted(self._marks(prose, undecided, is_final)):
                if self._go_back(offset - len(self._shown), kind):
                    return kind
            is_decided = undecided == len(prose.text) or not self._dashes
        if is_final or (is_decided and not self._may_begin_a_mark()):
            self._settle(forget=leaves or self._opens_a_paragraph(before))
        return None

    @property
    def _last(self) -> _Step:
        return self._held[-1] if self._held else self._last_settled

    def _read(self, token: int) -> _Step:
        guard, last = self._guard, self._last
        data, state = last.unfinished + guard.spelling(token), guard.after(last.state, token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        if not guard.is_answer(last.state):
            text = _TAG_END.sub("", text) if guard.is_answer(state) else ""
        forced = len(self) in self._taken_back and (
            token in self.avoided or (self.retries and guard.bans(self.state, token))
        )
        return _Step(token, text, data[used:], state, forced)

    def _may_hold_a_mark(self) -> bool:
        """A quick test, so that the counter does not have to run for most tokens."""
        recent, words = (self._shown[-1:] or "\n") + self._held_text, self._words
        if self._dashes and dashes.POSSIBLE_DASH.search(recent, 1):
            return True
        if words and next(words.find(recent, 1), None):
            return True
        return bool((self._dashes or words) and _ESCAPE.search(recent, 1))

    def _may_begin_a_mark(self) -> bool:
        """Such text cannot settle yet: after going back, "del" can still become "delve"."""
        if self._last.unfinished or (self._dashes and self._held_text.endswith(" ")):
            return True
        recent = (self._shown[-1:] or "\n") + self._held_text
        return self._words is not None and self._words.unfinished(recent, 1) < len(recent)

    def _is_open(self, text: str) -> bool:
        """Whether text that is still to come can decide what the prose of this text is."""
        if self._last.unfinished or _UNFINISHED_ESCAPE.search(self._held_text):
            return True
        if isinstance(fence := self._guard.place(self._last.state), Fence) and fence.mark != "-":
            opening, _, body = text[text.rfind(fence.mark * fence.length) :].partition("\n")
            return _may_hold_prose(opening) or is_json(body)
        line = text.rpartition("\n")[2]
        may_be_a_rule = not any(map(str.isalnum, line)) and bool(dashes.POSSIBLE_DASH.search(line))
        return may_be_a_rule or self._guard.is_open(self._last.state)

    def _marks(self, prose: Prose, undecided: int, is_final: bool) -> Iterator[tuple[int, Kind]]:
        """Where each certain mark is decided, in the text that the prose came from."""
        text = prose.text
        for start, _ in dashes.any_prose_dashes(text) if self._dashes else ():
            if start < undecided:
                yield prose.source_offset(start), "dashes"
        for start, end in self._words.find(text) if self._words else ():
            if end < len(text) or is_final:  # or else "vital" may yet become "vitality"
                yield prose.source_offset(deciding_offset(text, start, end)), "words"

    def _go_back(self, offset: int, kind: Kind) -> bool:
        """Take back the held tokens from this character on. Returns False if they have to stay."""
        held = self._held
        at = bisect_right(list(accumulate(len(step.text) for step in held)), offset)
        while at and held[at - 1].unfinished:
            at -= 1
        if offset < 0 or held[at].forced:
            return False
        # A space that only led up to a dash goes with it.
        while kind == "dashes" and at and set(held[at - 1].text) == {" "}:
            if held[at - 1].forced:
                break
            at -= 1
        token = held[at].token
        del held[at:]
        self._held_text = "".join(step.text for step in held)
        self._taken_back = {p: taken for p, taken in self._taken_back.items() if p <= len(self)}
        self._taken_back.setdefault(len(self), {})[token] = kind
        return True

    def _opens_a_paragraph(self, before: _Step) -> bool:
        """Whether the last token begins text whose count does not depend on what came earlier."""
        opening = self._last.text
        if not (opening[:1].isalnum() or opening.startswith(("#", "*"))):
            return False
        earlier = self._shown[-2:] + self._held_text[: -len(opening)]
        return (
            earlier.endswith("\n\n")
            and not self._guard.is_open(before.state)
            and dashes.open_formula(self._shown + self._held_text) is None
        )

    def _settle(self, forget: bool) -> None:
        last = self._last_settled = self._last
        if not forget:
            self._shown += self._held_text
        else:
            self._shown = last.text if self._guard.is_answer(last.state) else ""
        self.settled += len(self._held)
        self._held, self._held_text, self._taken_back = [], "", {}


@lru_cache(maxsize=256)
def _may_hold_prose(opening: str) -> bool:
    """Whether a code fence with this opening line can hold prose. Code need not be held back."""
    sample = f"{opening}\nThe rain did not stop—it only slowed."
    return bool(dashes.em_dashes(Prose(sample).text))
