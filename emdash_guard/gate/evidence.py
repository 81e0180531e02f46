"""Which responses are evidence of a model's style. The rules need no model, and know no language.

A response that a rule sets aside counts against `max_unanswered`.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import get_args

from emdash_guard.errors import BackendError
from emdash_guard.gate.result import Rule, SetAside, TextRule
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.document import Counting, Document, is_answer
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import hides_marks, misread
from emdash_guard.model.exchange import Request, Response

# In scripts that put no space between words, each character stands for one.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_INTACT_PUNCTUATION = re.compile("[\u2010-\u2019\u201c\u201d\u2026]")

_LOOP_WINDOW = 16
_LOOP_IF_CUT, _LOOP_IF_FINISHED = 1 / 4, 1 / 8
"""The most new text in a loop. An answer that ends by itself may have a refrain."""
_ECHOED, _LEAST_ECHO = 0.85, 8
_PHRASE, _EDGE = 5, 3
_COMMON_ANSWERS, _COMMON_PROMPTS, _ALIKE = 0.02, 3, 2 / 3
_SHOWN = 160

_MEANINGS: dict[Rule, str] = {
    "fault": "were refused, filtered or cut by a fault",
    "empty": "hold no answer (they are empty, or only reasoning or code)",
    "garbled": "are garbled",
    "loop": "repeat themselves in a loop",
    "echo": "echo their prompt",
    "alike": "are alike, whatever the prompt",
}
_TEXT_RULES = get_args(TextRule)


class _Wording:
    """What the rules read in one answer. Tests share responses, so they share this."""

    def __init__(self, text: str, turns: tuple[str, ...]) -> None:
        self._words = _WORD.findall(text.casefold())
        self._asked = _WORD.findall(" ".join(turns).casefold())

    @cached_property
    def novelty(self) -> float:
        """The share of its letters that do not repeat earlier ones. Numbering hides no loop."""
        letters = "".join(word for word in self._words if not word.isdigit())
        windows = [letters[at : at + _LOOP_WINDOW] for at in range(len(letters) - _LOOP_WINDOW)]
        return len(set(windows)) / len(windows) if windows else 1

    @cached_property
    def echoes(self) -> bool:
        """Taking a few words from the prompt, as a choice between two does, is no echo."""
        own, asked = set(pairwise(self._words)), set(pairwise(self._asked))
        shared = len(own & asked)
        if not shared:
            return bool(self._words) and self._words == self._asked
        return shared >= max(_ECHOED * len(own), min(_LEAST_ECHO, len(asked)))

    @cached_property
    def phrases(self) -> list[int]:
        """Every run of five words. Each end counts as three, so that short answers have some."""
        padded = [*[""] * _EDGE, *self._words, *[""] * _EDGE]
        return list(map(hash, zip(*(padded[at:] for at in range(_PHRASE)), strict=False)))

    def is_made_of(self, common: set[int]) -> bool:
        """Words from its own prompt are passed over, since a stock reply may name the subject."""
        starts = [at for at, phrase in enumerate(self.phrases) if phrase in common]
        if not starts:
            return False
        covered = {at + offset - _EDGE for at in starts for offset in range(_PHRASE)}
        asked = set(self._asked)
        own = [at for at, word in enumerate(self._words) if word not in asked or at in covered]
        return sum(at in covered for at in own) >= _ALIKE * len(own)


_document = lru_cache(maxsize=2**14)(Document)
_wording = lru_cache(maxsize=2**13)(_Wording)


@dataclass(frozen=True)
class Answer:
    """A response, ready to be counted."""

    prompt_index: int
    request: Request
    response: Response
    document: Document
    wording: _Wording

    @classmethod
    def of(cls, index: int, request: Request, response: Response, counting: Counting) -> "Answer":
        text, turns = response.answer, tuple(message.content for message in request.messages)
        return cls(index, request, response, _document(text, counting), _wording(text, turns))


class Evidence:
    """The responses to one group of prompts, sorted by the rules."""

    def __init__(self, drawn: Sequence[Answer], marker: Marker, settings: SuiteSettings) -> None:
        self._drawn = drawn
        self._limit = settings.max_unanswered
        rules = [_unreadable(answer, marker) for answer in drawn]
        self.readable = [answer for answer, rule in zip(drawn, rules, strict=True) if not rule]
        """All that has text to count, whatever the text."""
        common = _common_phrases(self.readable)
        self.answers: list[Answer] = []
        """What a verdict rests on."""
        self._aside: dict[Rule, list[Answer]] = defaultdict(list)
        for answer, rule in zip(drawn, rules, strict=True):
            rule = rule or _degenerate(answer, common, settings.allow_answers)
            if rule:
                self._aside[rule].append(answer)
            # A mark that was written stays counted, so that no rule can hide one.
            if not rule or (rule in _TEXT_RULES and answer.document.count(marker)):
                self.answers.append(answer)
        self._require_sound_decoding()

    @property
    def unanswered(self) -> int:
        return sum(map(len, self._aside.values()))

    @property
    def set_aside(self) -> list[SetAside]:
        """By rule, the commonest first."""
        found = [
            SetAside(rule=rule, count=len(aside), example=_shown(aside[0]))
            for rule, aside in self._aside.items()
        ]
        return sorted(found, key=lambda aside: -aside.count)

    def shortfall(self) -> str | None:
        """Why these responses are no ground for a verdict, if they are not."""
        drawn = len(self._drawn)
        if self.unanswered < drawn and self.unanswered / drawn <= self._limit:
            return None
        found = self.set_aside
        causes = [
            f"{aside.count} of {drawn} responses {_MEANINGS[aside.rule]} [{aside.rule}]"
            + (f", such as {aside.example!r}" if aside.example else "")
            for aside in found
        ]
        text = f"{'; '.join(causes)}; max_unanswered is {self._limit * 100:g}%"
        if found[0].rule in _TEXT_RULES:
            text += f". If such answers are right here, add `allow_answers: [{found[0].rule}]`"
        return text

    def _require_sound_decoding(self) -> None:
        """A wrong decoder spoils just the answers that have marks, however few they are."""
        garbled = self._aside.get("garbled", [])
        spoilt = [answer for answer in garbled if misread(answer.response.answer)]
        texts = (answer.response.answer for answer in self.readable)
        if (spoilt and not any(map(_INTACT_PUNCTUATION.search, texts))) or (
            len(garbled) > self._limit * len(self._drawn)
        ):
            first = (spoilt or garbled)[0]
            raise BackendError(
                f"{len(garbled)} of {len(self._drawn)} responses are garbled, so marks cannot be "
                f"counted: the answer to {first.request.excerpt} holds "
                f"{hides_marks(first.response.answer)}. Mend how the text is decoded or saved."
            )


def _unreadable(answer: Answer, marker: Marker) -> Rule | None:
    if answer.response.fault:
        return "fault"
    if hides_marks(answer.response.answer):
        return "garbled"
    return None if is_answer(answer.document, marker) else "empty"


def _degenerate(answer: Answer, common: set[int], allowed: Iterable[Rule]) -> Rule | None:
    """The first rule that fits speaks for the answer, so allowing that one is enough."""
    wording = answer.wording
    rule: Rule | None = None
    if wording.novelty <= (_LOOP_IF_CUT if answer.response.truncated else _LOOP_IF_FINISHED):
        rule = "loop"
    elif wording.echoes:
        rule = "echo"
    elif wording.is_made_of(common):
        rule = "alike"
    return rule if rule and rule not in allowed else None


def _common_phrases(answers: Sequence[Answer]) -> set[int]:
    """Those in many answers, and to several prompts: one prompt's samples may rightly agree."""
    counts = Counter(phrase for answer in answers for phrase in set(answer.wording.phrases))
    least = max(_COMMON_PROMPTS, math.ceil(_COMMON_ANSWERS * len(answers)))
    frequent = {phrase for phrase, count in counts.items() if count >= least}
    by_prompt: dict[int, set[int]] = defaultdict(set)
    for answer in answers:
        by_prompt[answer.prompt_index] |= frequent.intersection(answer.wording.phrases)
    prompts = Counter(phrase for phrases in by_prompt.values() for phrase in phrases)
    several = min(_COMMON_PROMPTS, len(by_prompt))
    return {phrase for phrase, count in prompts.items() if count >= several}


def _shown(answer: Answer) -> str:
    line = " ".join((answer.response.fault or answer.response.answer).split())
    return line[:_SHOWN] + "..." * (len(line) > _SHOWN)
