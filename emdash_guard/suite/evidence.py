"""The responses that one group of prompts has drawn so far, measured."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from emdash_guard.backends.exchange import Request, Response
from emdash_guard.runs.result import Example, GroupSummary
from emdash_guard.stats.tally import Tally
from emdash_guard.suite.assertions.base import Group
from emdash_guard.suite.case import Case
from emdash_guard.text.document import Document
from emdash_guard.text.markers import BUILT_IN, Marker

SUBSTITUTES = (
    "em_dash",
    "en_dash",
    "double_hyphen",
    "spaced_hyphen",
    "horizontal_bar",
    "colon",
    "semicolon",
)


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
        marks = list(self._counts(self.case.marker))
        return Tally.of(marks, list(self._sizes()), [a.prompt_index for a in self.answers])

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
            substitutes={
                name: sum(self._counts(BUILT_IN[name]))
                for name in SUBSTITUTES
                if name != marker.name
            },
        )

    def worst(self, most: int) -> list[Example]:
        """The answers with the most marks, one to a prompt."""
        marker = self.case.marker
        ranked = sorted(
            self.answers, key=lambda a: (-a.document.count(marker), len(a.document.text))
        )
        per_prompt: dict[int, Answer] = {}
        for answer in ranked:
            per_prompt.setdefault(answer.prompt_index, answer)
        return [
            Example(
                group=self.group.name, prompt=a.request.prompt, answer=a.document.text, spans=spans
            )
            for a in list(per_prompt.values())[:most]
            if (spans := a.document.spans(marker))
        ]

    def _counts(self, marker: Marker) -> Iterator[int]:
        return (answer.document.count(marker) for answer in self.answers)

    def _sizes(self) -> Iterator[int]:
        return (answer.document.size(self.case.test.assertion.per) for answer in self.answers)
