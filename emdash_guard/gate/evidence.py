"""The responses that one group of prompts has drawn so far, measured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from emdash_guard.errors import BackendError
from emdash_guard.files.prompts import Prompt
from emdash_guard.gate.assertions import Group
from emdash_guard.gate.case import Case
from emdash_guard.gate.result import Example, GroupSummary
from emdash_guard.markers.definition import Marker, substitutes_for
from emdash_guard.markers.document import Document
from emdash_guard.model.exchange import Request, Response
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.rise import PerPrompt
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE

# Tests share responses, so they share what has been counted in them.
_document = lru_cache(maxsize=2**14)(Document)


def is_answer(document: Document, marker: Marker) -> bool:
    """False where no mark could have been seen: blank text, or nothing but code."""
    return document.has_words or document.count(marker) > 0


@dataclass(frozen=True)
class Answer:
    prompt_index: int
    request: Request
    response: Response
    document: Document


@dataclass
class Evidence:
    case: Case
    group: Group
    answers: list[Answer] = field(default_factory=list)
    unanswered: int = 0

    @cached_property
    def asked(self) -> list[tuple[Request, Prompt]]:
        """A prompt listed twice is still one prompt: its responses must not count twice."""
        pairs = ((self.case.request(self.group, p, sample=0), p) for p in self.group.prompts)
        return list({request.messages: (request, p) for request, p in pairs}.values())

    def add(self, prompt_index: int, request: Request, response: Response) -> None:
        document = _document(response.answer, self.case.test.counting)
        if is_answer(document, self.case.marker):
            self.answers.append(Answer(prompt_index, request, response, document))
        else:
            self.unanswered += 1

    def shortfall(self) -> str | None:
        """Why these responses are no ground for a verdict, if they are not."""
        drawn = len(self.answers) + self.unanswered
        allowed = self.case.test.max_unanswered
        if not self.answers or self.unanswered / drawn > allowed:
            return (
                f"{self.unanswered} of {drawn} responses hold no answer (they are empty, or only "
                f"reasoning or code); max_unanswered is {allowed * 100:g}%"
            )
        if not any(self._sizes()):
            return f"the answers hold no {self.case.test.assertion.per} to measure a rate by"
        return None

    def tally(self) -> Tally:
        prompts = [answer.prompt_index for answer in self.answers]
        values = [self._value(answer) for answer in self.answers]
        reading = self.case.test.assertion.reading
        sizes = [1] * len(values) if reading == "dial" else list(self._sizes())
        return Tally.of(values, sizes, prompts, counted=reading is None)

    def figures(self) -> PerPrompt:
        """In the order of the prompts' text, so that a reordered file still pairs up."""
        texts = [[(m.role, m.content) for m in request.messages] for request, _ in self.asked]
        order = sorted(range(len(texts)), key=texts.__getitem__)
        rank = {index: place for place, index in enumerate(order)}
        # A dial can read below zero, where a ratio means nothing.
        values = [max(self._value(answer), 0) for answer in self.answers]
        if self.case.scale == "share":
            values = [min(value, 1) for value in values]
        sizes = list(self._sizes()) if self.case.scale == "rate" else [1] * len(values)
        return PerPrompt.of(values, sizes, [rank[a.prompt_index] for a in self.answers], len(rank))

    def summary(self) -> GroupSummary:
        marker = self.case.marker
        expected = [(a.response.expected or {}).get(marker.name) for a in self.answers]
        known = [value for value in expected if value is not None]
        return GroupSummary(
            name=self.group.name,
            instruction=self.group.instruction,
            prompts=len(self.group.prompts),
            answers=len(self.answers),
            unanswered=self.unanswered,
            truncated=sum(a.response.truncated for a in self.answers),
            marks=sum(self._counts(marker)),
            size=sum(self._sizes()),
            expected=sum(known) if known and len(known) == len(expected) else None,
            substitutes={m.name: sum(self._counts(m)) for m in substitutes_for(marker.name)},
            rate=self._rate(self.answers),
            categories=self._categories() if self.case.test.rate else {},
            figures=self.figures() if self.answers and not self.group.is_reference else None,
        )

    def worst(self, most: int) -> list[Example]:
        """The answers that weigh most against the test, one to a prompt, or else any one."""
        marker = self.case.marker
        ranked = sorted(self.answers, key=lambda a: (-self._value(a), len(a.document.text)))
        per_prompt: dict[int, Answer] = {}
        for answer in ranked:
            per_prompt.setdefault(answer.prompt_index, answer)
        weighty = [answer for answer in per_prompt.values() if self._value(answer) > 0]
        return [
            Example(
                group=self.group.name,
                prompt=a.request.prompt,
                answer=a.document.text,
                spans=a.document.spans(marker),
            )
            for a in weighty[:most] or self.answers[:1]
        ]

    def _rate(self, answers: Sequence[Answer]) -> Estimate | None:
        tally = Tally.of(
            [a.document.count(self.case.marker) for a in answers],
            [a.document.size(self.case.test.assertion.per) for a in answers],
            [a.prompt_index for a in answers],
        )
        alpha = None if self.case.decoding.sampling.greedy else ERROR_RATE
        return intervals.rate(tally, alpha) if tally.size else None

    def _categories(self) -> dict[str, tuple[float, float, float]]:
        members = defaultdict(list)
        for answer in self.answers:
            if category := self.asked[answer.prompt_index][1].category:
                members[category].append(answer)
        if len(members) == len(self.asked):
            return {}  # Each prompt is its own category, so there is no profile.
        rates = {name: self._rate(answers) for name, answers in members.items()}
        return {
            name: (round(rate.value, 3), round(rate.low, 3), round(rate.high, 3))
            for name, rate in rates.items()
            if rate
        }

    def _value(self, answer: Answer) -> float:
        """What the assertion judges, in one answer."""
        response, reading = answer.response, self.case.test.assertion.reading
        if reading is None:
            return answer.document.count(self.case.marker)
        if reading == "dial" and response.dial:
            return max(response.dial)
        if reading == "expected" and self.case.marker.name in (response.expected or {}):
            return (response.expected or {})[self.case.marker.name]
        raise BackendError(f"This model's responses carry no '{reading}' reading for this test.")

    def _counts(self, marker: Marker) -> Iterator[int]:
        return (answer.document.count(marker) for answer in self.answers)

    def _sizes(self) -> Iterator[int]:
        return (answer.document.size(self.case.test.assertion.per) for answer in self.answers)
