"""Whether a style test has seen enough of a model's own prose to judge it.

These rules do not say whether a model is any good. An `answers` test does that.
"""

import math
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache

from emdash_guard.errors import BackendError
from emdash_guard.gate.result import Rule, SetAside
from emdash_guard.gate.schema import SuiteSettings
from emdash_guard.markers.document import Document, is_answer
from emdash_guard.markers.language import ENGLISH, language_of, main_language
from emdash_guard.markers.marker import Marker
from emdash_guard.markers.mojibake import hides_marks, misread
from emdash_guard.markers.sizes import without_padding
from emdash_guard.model.request import Request, Response

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
"""The scripts that put no space between words. Each of their characters is taken as a word."""
_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")
_HAS_UNSPACED = re.compile(f"[{UNSPACED}]")
_INTACT_PUNCTUATION = re.compile("[\u2010-\u2019\u201c\u201d\u2026]")

_LOOP_WINDOW = 16
_LOOP_IF_CUT, _LOOP_IF_FINISHED = 1 / 4, 1 / 8
"""The most new text in a loop. An answer that ends by itself may have a refrain."""
_LOOP_COMPRESSED, _ZLIB_OVERHEAD = 0.3, 40
_PHRASE, _UNSPACED_PHRASE = 5, 12
"""The words in a phrase. A phrase needs more characters than words to be as unusual."""
_COMMON_ANSWERS, _COMMON_PROMPTS, _ALIKE = 0.02, 2, 2 / 3
_MOST_REPEATED = 1 / 2
"""The share of the responses that may be loops, echoes or alike."""
_MOST_FAILED_IN_A_LOG = 2 / 3
_SHOWN = 160

_MEANINGS: dict[Rule, str] = {
    "fault": "were refused, filtered or cut by a fault",
    "empty": "hold no answer (they are empty, or only reasoning)",
    "garbled": "are garbled",
    "language": "are in {languages}, and the marker {marker} works only in English",
    "code": "hold no answer in prose, only code",
    "loop": "repeat themselves in a loop",
    "echo": "only repeat their prompt",
    "alike": "are alike, whatever the prompt",
}
_UNANSWERED: tuple[Rule, ...] = ("fault", "empty", "garbled", "language")
_REPEATED: tuple[Rule, ...] = ("loop", "echo", "alike")
READABLE: tuple[Rule | None, ...] = (None, "language", *_REPEATED)
"""A response under these rules has text in which marks can be counted."""


def is_counted(rule: Rule | None, marks: int) -> bool:
    """A mark that was written stays counted, so that no rule can hide one."""
    return rule is None or (rule in READABLE and marks > 0)


class Evidence:
    """The responses to one group of prompts, and the rule that excludes each, if any does.

    A log is what users received, so its replies are not compared with each other or with their
    prompts, and none of its text is kept here.
    """

    def __init__(self, marker: Marker, settings: SuiteSettings, *, is_log: bool = False) -> None:
        self._marker = marker
        self._settings = settings
        self._is_log = is_log
        self._rules: list[Rule | None] = []
        self._examples: dict[Rule, str] = {}
        self._languages = Counter[str | None]()
        self._too_short_to_tell: list[int] = []
        self._wordings: dict[int, tuple[int, _Wording]] = {}
        self._misread: str | None = None
        self._garbled: str | None = None
        self._has_intact_punctuation = False

    def add(self, prompt: int, request: Request, response: Response, document: Document) -> None:
        """`prompt` is a number that the samples of one prompt share."""
        rule = self._unreadable(request, response, document)
        if rule is None:
            self._has_intact_punctuation |= bool(_INTACT_PUNCTUATION.search(response.answer))
            rule = self._not_own_prose(prompt, request, response, document)
        if rule and rule not in self._examples:
            self._examples[rule] = _shown(response.fault or response.answer)
        self._rules.append(rule)
        vars(self).pop("rules", None)

    @cached_property
    def rules(self) -> list[Rule | None]:
        """For each response so far, in order."""
        rules = list(self._rules)
        common = _common_phrases(list(self._wordings.values()))
        for at, (_, wording) in self._wordings.items():
            if wording.is_made_of(common):
                rules[at] = "alike"
                self._examples.setdefault("alike", _shown(wording.text))
        if main_language(self._languages.elements()) != ENGLISH:
            for at in self._too_short_to_tell:
                rules[at] = "language"
        return rules

    @property
    def set_aside(self) -> list[SetAside]:
        """By rule, the commonest first."""
        counts = Counter(rule for rule in self.rules if rule).most_common()
        return [SetAside(rule=rule, count=n, example=self._examples[rule]) for rule, n in counts]

    def lack(self) -> str | None:
        """Why these responses cannot support a verdict, or None if they can."""
        self._require_sound_decoding()
        counts, drawn, limit = Counter(self.rules), len(self.rules), self._settings.max_unanswered
        unanswered = _UNANSWERED
        if self._is_log and "max_unanswered" not in self._settings.model_fields_set:
            # A request that failed in production says nothing about the replies that were sent.
            if counts["fault"] > _MOST_FAILED_IN_A_LOG * drawn:
                return self._causes(["fault"])
            unanswered, drawn = _UNANSWERED[1:], drawn - counts["fault"]
        if sum(counts[rule] for rule in unanswered) / drawn > limit:
            text = f"{self._causes(unanswered)}; max_unanswered is {limit * 100:g}%"
            if counts["language"] / drawn > limit:
                text += ". Test the English replies alone, or define a marker for that language"
            return text
        repeated = sum(counts[rule] for rule in _REPEATED)
        if counts[None] and repeated / (drawn - counts["code"]) <= max(limit, _MOST_REPEATED):
            return None
        text, commonest = self._causes(list(_MEANINGS)), self.set_aside[0].rule
        if commonest in _REPEATED:
            text += f". If such answers are right here, add `allow_answers: [{commonest}]`"
        return text

    def _unreadable(self, request: Request, response: Response, document: Document) -> Rule | None:
        if response.fault:
            return "fault"
        if sign := hides_marks(response.answer):
            place = f"the answer to {request.excerpt} holds {sign}"
            self._garbled = self._garbled or place
            self._misread = self._misread or (place if misread(response.answer) else None)
            return "garbled"
        if is_answer(document, self._marker):
            return None
        return (
            "code"
            if document.left_out and _WORD.search(without_padding(document.text))
            else "empty"
        )

    def _not_own_prose(
        self, prompt: int, request: Request, response: Response, document: Document
    ) -> Rule | None:
        """Only the first rule that fits is applied, so allowing that one is enough."""
        allowed = self._settings.allow_answers
        if self._marker.english_only:
            if (language := language_of(document.prose.text)) is None:
                self._too_short_to_tell.append(len(self._rules))
            self._languages[language] += 1
            if language not in (ENGLISH, None):
                return "language"
        if self._is_log:
            wording = _Wording(response.answer, ())
        else:
            wording = _wording(response.answer, tuple(turn.content for turn in request.messages))
        if wording.novelty <= (_LOOP_IF_CUT if response.truncated else _LOOP_IF_FINISHED):
            return None if "loop" in allowed else "loop"
        if wording.is_echo:
            return None if "echo" in allowed else "echo"
        if not self._is_log and "alike" not in allowed:
            self._wordings[len(self._rules)] = prompt, wording
        return None

    def _causes(self, rules: Sequence[Rule]) -> str:
        languages = " or ".join(
            [name for name, _ in self._languages.most_common() if name and name != ENGLISH][:3]
        )
        return "; ".join(
            f"{aside.count:,} of {len(self.rules):,} responses "
            f"{_MEANINGS[aside.rule].format(languages=languages, marker=self._marker.name)} "
            f"[{aside.rule}]" + (f", such as {aside.example!r}" if aside.example else "")
            for aside in self.set_aside
            if aside.rule in rules
        )

    def _require_sound_decoding(self) -> None:
        """A wrong decoder garbles just the answers that have marks, however few they are."""
        garbled, drawn = self._rules.count("garbled"), len(self._rules)
        is_every_mark_garbled = self._misread and not self._has_intact_punctuation
        if is_every_mark_garbled or garbled > self._settings.max_unanswered * drawn:
            raise BackendError(
                f"{garbled:,} of {drawn:,} responses are garbled, so marks cannot be counted: "
                f"{self._misread or self._garbled}. Mend how the text is decoded or saved."
            )


class _Wording:
    """What the rules read in one answer, and in the turns that it answers."""

    def __init__(self, text: str, turns: tuple[str, ...]) -> None:
        self.text = text
        self._turns = turns

    @cached_property
    def _words(self) -> list[str]:
        return words_in(self.text)

    @cached_property
    def _asked(self) -> list[str]:
        return words_in(" ".join(self._turns))

    @cached_property
    def is_echo(self) -> bool:
        return any(self._words == words_in(turn) for turn in self._turns[-1:]) or (
            len(self._turns) > 1 and self._words == self._asked
        )

    @cached_property
    def novelty(self) -> float:
        """The share of its letters that do not repeat earlier ones. Numbering hides no loop."""
        # Text that does not compress well is no loop, and that is far quicker to see.
        encoded = self.text.encode(errors="replace").translate(None, b"0123456789")
        if len(zlib.compress(encoded, 1)) > _LOOP_COMPRESSED * len(encoded) + _ZLIB_OVERHEAD:
            return 1
        letters = "".join(word for word in self._words if not word.isdigit())
        starts = range(len(letters) - _LOOP_WINDOW)
        return (
            len({letters[at : at + _LOOP_WINDOW] for at in starts}) / len(starts) if starts else 1
        )

    @cached_property
    def _length(self) -> int:
        is_unspaced = 2 * len(_HAS_UNSPACED.findall(self.text)) > len(self._words)
        return _UNSPACED_PHRASE if is_unspaced else _PHRASE

    @cached_property
    def phrases(self) -> list[int]:
        """Every run of words. Each end counts as half a run, so that short answers have some."""
        edge = [""] * (self._length // 2 + 1)
        padded = [*edge, *self._words, *edge]
        return list(map(hash, zip(*(padded[at:] for at in range(self._length)), strict=False)))

    def is_made_of(self, common: set[int]) -> bool:
        """Words from its own prompt are passed over, since a stock reply may name the subject."""
        starts = [at for at, phrase in enumerate(self.phrases) if phrase in common]
        if not starts:
            return False
        edge = self._length // 2 + 1
        covered = {at + offset - edge for at in starts for offset in range(self._length)}
        asked = set(self._asked)
        # An answer that is taken from its prompt, as a correction is, is judged by all its words.
        own = [at for at, word in enumerate(self._words) if word not in asked or at in covered]
        own = own if 3 * len(own) >= len(self._words) else list(range(len(self._words)))
        return sum(at in covered for at in own) >= _ALIKE * len(own)


def words_in(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


# Tests share a model's responses, so they share this work.
_wording = lru_cache(maxsize=2**13)(_Wording)


def _common_phrases(answers: Sequence[tuple[int, _Wording]]) -> set[int]:
    """The phrases in many answers to several prompts. One prompt's samples may rightly agree."""
    counts = Counter(phrase for _, wording in answers for phrase in set(wording.phrases))
    least = max(_COMMON_PROMPTS, math.ceil(_COMMON_ANSWERS * len(answers)))
    frequent = {phrase for phrase, count in counts.items() if count >= least}
    by_prompt: dict[int, set[int]] = defaultdict(set)
    for prompt, wording in answers:
        by_prompt[prompt] |= frequent.intersection(wording.phrases)
    prompts = Counter(phrase for phrases in by_prompt.values() for phrase in phrases)
    return {phrase for phrase, count in prompts.items() if count >= _COMMON_PROMPTS}


def _shown(text: str) -> str:
    line = " ".join(text.split())
    return line[:_SHOWN] + "..." * (len(line) > _SHOWN)
