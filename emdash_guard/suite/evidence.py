"""The responses that one group of prompts has drawn so far, measured."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from emdash_guard.backends.exchange import Request, Response
from emdash_guard.errors import BackendError
from emdash_guard.runs.result import Example, GroupSummary
from emdash_guard.stats.tally import Tally
from emdash_guard.suite.assertions.base import Group
from emdash_guard.suite.case import Case
from emdash_guard.text.document import Document
from emdash_guard.text.markers import Marker, substitutes_for


def is_answer(document: Document, marker: Marker) -> bool:
    """False where no mark could have been seen: blank text, or nothing but code."""
    return document.size("words") > 0 or document.count(marker) > 0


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

    def add(self, prompt_index: int, request: Request, response: Response) -> None:
        document = Document(response.answer, self.case.test.counting)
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
        )

    def worst(self, most: int) -> list[Example]:
        """The answers that weigh most against the test, one to a prompt."""
        marker = self.case.marker
        ranked = sorted(self.answers, key=lambda a: (-self._value(a), len(a.document.text)))
        per_prompt: dict[int, Answer] = {}
        for answer in ranked:
            per_prompt.setdefault(answer.prompt_index, answer)
        return [
            Example(
                group=self.group.name,
                prompt=a.request.prompt,
                answer=a.document.text,
                spans=a.document.spans(marker),
            )
            for a in list(per_prompt.values())[:most]
            if self._value(a) > 0
        ]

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
