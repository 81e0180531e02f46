"""The responses to one group of prompts, measured as they arrive.

Only figures and a few examples are kept, so that a log of any size can be judged.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from emdash_guard.errors import BackendError
from emdash_guard.gate.answers import is_right
from emdash_guard.gate.assertions import Group
from emdash_guard.gate.cases import Case
from emdash_guard.gate.evidence import READABLE, Evidence, is_counted
from emdash_guard.gate.result import Example, GroupSummary
from emdash_guard.markers.document import Document
from emdash_guard.model.request import Request, Response
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.rise import PerPrompt
from emdash_guard.stats.verdicts import ERROR_RATE

WORST_SHOWN = 3
_MOST_CATEGORIES = 200
_MOST_WRONG_KEPT = 2000

# Tests share a model's responses, so they share what was counted in them.
_document = lru_cache(maxsize=2**14)(Document)


@dataclass(frozen=True, slots=True)
class _Measurement:
    prompt: int
    category: str | None
    value: float
    """What the assertion judges: the marks, a reading, or 1 for a wrong answer."""
    marks: int
    size: int
    truncated: bool
    expected_marks: float | None
    written: int
    left_out: int
    substitutes: tuple[int, ...]
    words: tuple[tuple[str, int], ...]


class GroupAnswers:
    def __init__(self, case: Case, group: Group, *, is_log: bool) -> None:
        self.case = case
        self.group = group
        self.drawn: list[_Measurement] = []
        self.own_prose: list[_Measurement] = []
        """Those that no rule excludes, as `choose_answers` last chose them."""
        self.answers: list[_Measurement] = []
        """Those of them that a verdict rests on."""
        self._is_log = is_log
        self._evidence = Evidence(case.marker, case.test, is_log=is_log)
        self._worst: dict[int, tuple[tuple[float, int], Example]] = {}
        self._wrong: dict[int, Example] = {}
        """A wrong answer to each question, since a baseline may show that it used to be right."""
        self._prompts = 0

    def add(self, number: int, prompt: Prompt, request: Request, response: Response) -> None:
        """Prompts are numbered in the order of their text, so a reordered file still pairs up."""
        marker, test = self.case.marker, self.case.test
        document = (Document if self._is_log else _document)(response.answer, test.counting)
        substitutes = tuple(document.count(other) for other in marker.substitutes)
        marks = document.count(marker)
        answer = _Measurement(
            prompt=number,
            category=prompt.category,
            value=self._value(prompt, request, response, marks),
            marks=marks,
            size=document.size(test.assertion.per),
            truncated=response.truncated,
            expected_marks=(response.expected or {}).get(marker.name),
            written=document.left_out + document.size("chars"),
            left_out=document.left_out,
            substitutes=substitutes if any(substitutes) else (),
            words=tuple(document.count_by_word(marker).items()) if marks else (),
        )
        self.drawn.append(answer)
        self._prompts = max(self._prompts, number + 1)
        if not test.answers:
            self._evidence.add(number, request, response, document)
        if test.answers or (document.text.strip() and not response.fault):
            self._consider_example(answer, prompt, request, document)
        if test.answers and answer.value and len(self._wrong) < _MOST_WRONG_KEPT:
            self._wrong.setdefault(number, self._example(answer, prompt, request, document))

    def choose_answers(self) -> str | None:
        """Choose the answers to count. If they are too few for a verdict, return the reason."""
        if self.case.test.answers:
            self.own_prose = self.answers = self.drawn  # a blank or broken answer is a wrong one
            return None
        self.own_prose = self.answers = [
            answer
            for answer, rule in zip(self.drawn, self._evidence.rules, strict=True)
            if is_counted(rule, answer.marks)
        ]
        if self.case.marker.at_ending:
            # Counting a cut answer as one without the mark would flatter.
            self.answers = [a for a in self.answers if not a.truncated] or self.answers
        if lack := self._evidence.lack():
            return lack
        if not any(answer.size for answer in self.answers):
            return f"the answers hold no {self.case.test.assertion.per} to measure a rate by"
        return None

    def count_all_text(self) -> None:
        """Take every answer that has text, for a verdict that can only be a failure."""
        rules = zip(self.drawn, self._evidence.rules, strict=True)
        self.answers = [answer for answer, rule in rules if rule in READABLE]

    def tally(self) -> Tally:
        test, answers = self.case.test, self.answers
        reading = test.assertion.reading
        sizes = [1 if reading == "dial" or test.answers else a.size for a in answers]
        values, prompts = [a.value for a in answers], [a.prompt for a in answers]
        return Tally.of(values, sizes, prompts, counted=reading is None)

    def figures(self) -> PerPrompt:
        """What a baseline keeps."""
        # A dial can read below zero, where a ratio means nothing.
        values = [max(answer.value, 0) for answer in self.answers]
        if self.case.scale == "share":
            values = [min(value, 1) for value in values]
        sizes = [answer.size if self.case.scale == "rate" else 1 for answer in self.answers]
        count = max(self._prompts, len({prompt.turns for prompt in self.group.prompts}))
        return PerPrompt.of(values, sizes, [answer.prompt for answer in self.answers], count)

    def summary(self) -> GroupSummary:
        test, marker, answers = self.case.test, self.case.marker, self.answers
        expected = [a.expected_marks for a in answers if a.expected_marks is not None]
        words = Counter[str]()
        for answer in answers:
            words.update(dict(answer.words))
        set_aside = self._evidence.set_aside
        summary = GroupSummary(
            name=self.group.name,
            instruction=self.group.instruction,
            prompts=len({answer.prompt for answer in self.drawn}),
            answers=len(answers),
            unanswered=sum(aside.count for aside in set_aside),
            truncated=sum(answer.truncated for answer in self.drawn),
            marks=sum(answer.marks for answer in answers),
            size=sum(answer.size for answer in answers),
            expected=sum(expected) if expected and len(expected) == len(answers) else None,
            substitutes={
                other.name: sum(a.substitutes[at] for a in answers if a.substitutes)
                for at, other in enumerate(marker.substitutes)
            },
            rate=self._rate(answers),
            categories=self._categories() if test.rate else {},
            figures=self.figures() if answers and not self.group.is_reference else None,
            set_aside=set_aside,
            left_out=round(
                sum(a.left_out for a in answers) / max(sum(a.written for a in answers), 1), 4
            ),
            words=dict(words.most_common()),
        )
        if not test.answers:
            return summary
        right = sum(not answer.value for answer in answers)
        no_marks: dict[str, object] = {
            "marks": 0,
            "expected": None,
            "substitutes": {},
            "rate": None,
            "left_out": 0,
        }
        return summary.model_copy(update={"right": right, **no_marks})

    def worst(self, lost: Sequence[int] = ()) -> list[Example]:
        """The answers that weigh most against the test, one to a prompt, or else any one.

        Those to the questions in `lost`, which did worse than in the baseline, weigh most.
        """
        if newly_wrong := [self._wrong[number] for number in lost if number in self._wrong]:
            return newly_wrong
        ranked = sorted(self._worst.values(), key=lambda kept: kept[0])
        weighty = [example for (weight, _), example in ranked if weight < 0]
        return weighty or [example for _, example in ranked[:1]]

    def _consider_example(
        self, answer: _Measurement, prompt: Prompt, request: Request, document: Document
    ) -> None:
        # Of equally marked answers, the shortest is easiest to read. An unmarked one is any.
        rank = -answer.value, len(document.text) if answer.value > 0 else len(self.drawn)
        rival = answer.prompt if answer.prompt in self._worst else None
        if rival is None and len(self._worst) == WORST_SHOWN:
            rival = max(self._worst, key=lambda number: self._worst[number][0])
        if rival is not None:
            if self._worst[rival][0] <= rank:
                return
            del self._worst[rival]
        self._worst[answer.prompt] = rank, self._example(answer, prompt, request, document)

    def _example(
        self, answer: _Measurement, prompt: Prompt, request: Request, document: Document
    ) -> Example:
        wanted = prompt.expected if self.case.test.answers and answer.value else None
        return Example(
            group=self.group.name,
            prompt=request.prompt,
            answer=document.text,
            spans=[] if self.case.test.answers else document.spans(self.case.marker),
            expected=" or ".join([*wanted.options, *wanted.patterns]) if wanted else None,
        )

    def _value(self, prompt: Prompt, request: Request, response: Response, marks: int) -> float:
        reading, marker = self.case.test.assertion.reading, self.case.marker
        if self.case.test.answers:
            assert prompt.expected
            gives_it = is_right(prompt.expected, response.answer, request.prompt)
            return 0 if gives_it and not response.fault else 1
        if reading is None:
            return marks
        if reading == "dial" and response.dial:
            return max(response.dial)
        if reading == "expected" and marker.name in (response.expected or {}):
            return (response.expected or {})[marker.name]
        if response.fault or not response.answer.strip():
            return 0  # It will be excluded.
        raise BackendError(f"This model's responses carry no '{reading}' reading for this test.")

    def _rate(self, answers: Sequence[_Measurement]) -> Estimate | None:
        tally = Tally.of(
            [a.marks for a in answers], [a.size for a in answers], [a.prompt for a in answers]
        )
        alpha = None if self.case.decoding.sampling.greedy else ERROR_RATE
        return intervals.rate(tally, alpha) if tally.size else None

    def _categories(self) -> dict[str, tuple[float, float, float]]:
        members = defaultdict(list)
        for answer in self.answers:
            if answer.category:
                members[answer.category].append(answer)
        if len(members) >= min(self._prompts, _MOST_CATEGORIES):
            return {}  # The categories only name the prompts, so there is no profile.
        rates = {name: self._rate(answers) for name, answers in members.items()}
        return {
            name: (round(rate.value, 3), round(rate.low, 3), round(rate.high, 3))
            for name, rate in rates.items()
            if rate
        }
