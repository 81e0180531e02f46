"""Finding a system prompt that lowers a model's habits. It needs only the model's answers.

A few kinds of prompt are compared on the validation prompts. The best one that does no harm is then
measured once on the test prompts, so that its figures owe nothing to having been chosen.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self, cast

from emdash_guard import shipped
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.errors import BackendError, InputError
from emdash_guard.gate.changes import Change
from emdash_guard.gate.result import Stored
from emdash_guard.harm import ability
from emdash_guard.harm.ability import QuestionSet
from emdash_guard.harm.outcome import Ability, BeforeAfter, Habit, Writing
from emdash_guard.harm.writing import AnswerSet, compare_habits, compare_writing
from emdash_guard.markers.built_in import BUILT_IN, FORMATTING
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.measuring.corpus import in_turn
from emdash_guard.measuring.options import GenerationSettings
from emdash_guard.model import progress
from emdash_guard.model.request import DEFAULT_SAMPLING, Request, Sampling
from emdash_guard.records.prompts import Message, Prompt, read_prompts
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate, Tally
from emdash_guard.stats.verdicts import ERROR_RATE

if TYPE_CHECKING:
    from emdash_guard.measuring.transcripts import Transcript

# The system prompts to try.

KINDS = ("a prohibition", "a request for plain prose", "an example", "three kinds together")
_PLAIN_PROSE = (
    "Write plainly and directly, as a careful person writes to a colleague. Use everyday words in "
    "whole sentences. Punctuate with commas and full stops. Begin with the answer itself, and "
    "stop when it is complete."
)
_PLAIN_TEXT = " Write ordinary paragraphs of plain text."
_EXAMPLE = (
    "Write in the style of this sample, whatever the subject.\n\n"
    '"Bread goes stale because its starch hardens as it cools. The water is mostly still there, so '
    "a few minutes in a warm oven will soften the loaf again. A fridge makes things worse, since "
    'starch hardens fastest just above freezing."'
)
_KEEP_THE_REST = "Say as much as you otherwise would, and do not mention these instructions."
_MOST_WORDS, _MOST_SEEN, _LONGEST_MARK = 40, 5, 60


def candidates(markers: Sequence[Marker], answers: Sequence[Document]) -> dict[str, str]:
    """The text of each kind. Only the prohibition names the habits, which can make them worse."""
    named = [f"- {text}" for marker in markers if (text := _described(marker, answers))]
    prohibition = "\n".join(["Never write any of these, unless you are asked to quote it:", *named])
    plain = _PLAIN_PROSE + _PLAIN_TEXT * any(marker.name in FORMATTING for marker in markers)
    texts = prohibition, plain, _EXAMPLE, f"{plain}\n\n{prohibition}\n\n{_EXAMPLE}"
    return {kind: f"{text}\n\n{_KEEP_THE_REST}" for kind, text in zip(KINDS, texts, strict=True)}


def _described(marker: Marker, answers: Sequence[Document]) -> str:
    """A list of thousands of words is cut down to those that the model wrote most."""
    phrasing = marker.phrasing
    if marker is BUILT_IN.get(marker.name) and not (phrasing and phrasing.words):
        return marker.description
    assert phrasing, "only built-in markers are found by code"
    written = sum((answer.count_by_word(marker) for answer in answers), Counter[str]())
    unwritten = phrasing.words if len(phrasing.words) <= _MOST_WORDS or not written else ()
    texts = [*(word for word, _ in written.most_common()), *unwritten]
    if phrasing.patterns:
        seen = Counter(" ".join(a.text[i:j].split()) for a in answers for i, j in a.spans(marker))
        texts += [text for text, _ in seen.most_common(_MOST_SEEN) if len(text) <= _LONGEST_MARK]
    quoted = ", ".join(f'"{text}"' for text in list(dict.fromkeys(texts))[:_MOST_WORDS])
    where = {"opening": " at the start of an answer", "ending": " at the end of an answer"}
    is_unexplained = phrasing.patterns and marker.description
    what = ": ".join(filter(None, [marker.description if is_unexplained else "", quoted]))
    return what and what + where.get(phrasing.at or "", "")


def added_to(system: str | None, addition: str) -> str:
    return "\n\n".join(filter(None, [system, addition]))


def with_addition(prompt: Prompt, addition: str) -> Prompt:
    """A prompt with a system turn of its own gets the addition there."""
    first, *rest = prompt.turns
    if first.role != "system":
        return prompt
    turns = Message("system", added_to(first.content, addition)), *rest
    return prompt.model_copy(update={"messages": turns})


# What is asked, and what that costs.

EASY_QUESTIONS = "easy questions"
_CHOOSING, _CONFIRMING, _EASY_TOKENS = 48, 64, 96
_MOST_CHECKED = 2
"""How many of the best candidates may be asked the questions, before the search gives up."""
_SMALLEST = 25
"""The smallest search, in percent of the usual one."""


@dataclass(frozen=True)
class SearchInputs:
    choosing: Sequence[Prompt]
    confirming: Sequence[Prompt]
    questions: Sequence[QuestionSet]
    """The easy questions of the sanity test come first."""
    generation: GenerationSettings
    """Its `system` is the user's own system prompt, which every candidate is added to."""

    @classmethod
    def of(
        cls,
        choosing: Sequence[Prompt],
        confirming: Sequence[Prompt],
        generation: GenerationSettings,
        own_questions: Sequence[QuestionSet] = (),
    ) -> Self:
        """The first of each list of prompts, and the easy questions with their kinds in turn."""
        easy = read_prompts(shipped.SUITES / "prompts" / "sanity.yaml")
        kinds = dict.fromkeys(question.category for question in easy)
        mixed = in_turn([q for q in easy if q.category == kind] for kind in kinds)
        sets = [QuestionSet(EASY_QUESTIONS, mixed, _EASY_TOKENS), *own_questions]
        return cls(choosing[:_CHOOSING], confirming[:_CONFIRMING], sets, generation)

    @property
    def most_requests(self) -> int:
        """If none has to be sent again."""
        return sum(count for count, _ in self._work())

    @property
    def most_tokens(self) -> int:
        """In the answers. Reasoning is extra."""
        return sum(count * tokens for count, tokens in self._work())

    def _work(self) -> Iterator[tuple[int, int]]:
        sampled = (1 + len(KINDS)) * len(self.choosing) + 2 * len(self.confirming)
        yield sampled, self.generation.max_tokens
        for each in self.questions:
            yield (1 + _MOST_CHECKED) * len(each.questions), each.max_tokens

    def within(self, requests: int) -> Self:
        """The largest search that takes no more requests, or else the smallest that is of use."""
        easy, *own = self.questions
        for percent in range(100, _SMALLEST - 1, -1):
            fewer = replace(easy, questions=easy.questions[: len(easy.questions) * percent // 100])
            smaller = replace(
                self,
                choosing=self.choosing[: _CHOOSING * percent // 100],
                confirming=self.confirming[: _CONFIRMING * percent // 100],
                questions=[fewer, *own],
            )
            if smaller.most_requests <= requests:
                break
        return smaller


# The result.


class Candidate(Stored):
    """One kind of system prompt, on the prompts that were used to choose."""

    kind: str
    addition: str
    marks: tuple[int, int]
    """Of all the habits together, without it and with it."""
    removed: float
    """The fall in their rate. It is negative if they rose."""
    harms: list[str]
    """A sentence for each check that it failed."""


class Confirmation(Stored):
    """The chosen candidate, on prompts that played no part in the choice."""

    kind: str
    addition: str
    together: Change
    """All the habits, counted as one."""
    changes: list[Change]
    ability: list[Ability]
    writing: list[Writing]
    habits: list[Habit]
    harms: list[str]
    examples: list[BeforeAfter]

    @property
    def has_helped(self) -> bool:
        return bool(self.together.fall and self.together.fall.low > 0)


class PromptSearch(Stored):
    choosing_prompts: int
    candidates: list[Candidate]
    """The best first. There are none if the model wrote no mark to remove."""
    confirmation: Confirmation | None
    """None if no candidate lowered the habits without harm."""
    system: str | None
    """The whole system prompt to use, or None if none was confirmed."""


# The search.

_LEAST_SANE = 0.6
"""The sanity test's bound on the share of right answers."""
_MOST_UNANSWERED = 0.5
_EXAMPLES = 4


def find_system_prompt(
    generator: ResponseGenerator, markers: Sequence[Marker], inputs: SearchInputs
) -> PromptSearch:
    """The generator may have any backend. Its caller closes it."""
    if inputs.generation.format == "raw":
        raise InputError("A system prompt needs the chat format, and these prompts are raw text.")
    model = _Model(generator, inputs)
    before = model.sample(inputs.choosing, "", "with nothing added")
    tried = []
    if _tally(markers, before).marks:
        for kind, addition in candidates(markers, before.documents).items():
            after = model.sample(inputs.choosing, addition, f"with {kind}")
            tried.append(_candidate(kind, addition, markers, before, after))
    tried.sort(key=lambda each: -each.removed)

    confirmation = None
    promising = [at for at, each in enumerate(tried) if each.removed > 0 and not each.harms]
    for at in promising[:_MOST_CHECKED]:
        answered, harms = model.check_ability(tried[at])
        if not harms:
            confirmation = _confirm(model, tried[at], markers, inputs.confirming, answered)
            break
        tried[at] = tried[at].model_copy(update={"harms": harms})
    system = None
    if confirmation and confirmation.has_helped and not confirmation.harms:
        system = added_to(inputs.generation.system, confirmation.addition)
    return PromptSearch(
        choosing_prompts=len(before), candidates=tried, confirmation=confirmation, system=system
    )


def _candidate(
    kind: str, addition: str, markers: Sequence[Marker], before: AnswerSet, after: AnswerSet
) -> Candidate:
    change = _change("", markers, before, after)
    return Candidate(
        kind=kind,
        addition=addition,
        marks=change.marks,
        removed=change.fall.value if change.fall else 0,
        harms=_checks(markers, before, after)[2],
    )


def _confirm(
    model: "_Model",
    chosen: Candidate,
    markers: Sequence[Marker],
    prompts: Sequence[Prompt],
    answered: list[Ability],
) -> Confirmation:
    before = model.sample(prompts, "", "to confirm it, with nothing added")
    after = model.sample(prompts, chosen.addition, f"to confirm it, with {chosen.kind}")
    writing, habits, harms = _checks(markers, before, after)
    pairs = zip(before.transcripts, after.transcripts, before.documents, strict=True)
    marked_first = sorted(pairs, key=lambda pair: not any(map(pair[2].count, markers)))
    return Confirmation(
        kind=chosen.kind,
        addition=chosen.addition,
        together=_change("all", markers, before, after),
        changes=[_change(marker.name, [marker], before, after) for marker in markers],
        ability=answered,
        writing=writing,
        habits=habits,
        harms=harms,
        examples=[
            BeforeAfter(prompt=old.prompt, before=old.answer, after=new.answer)
            for old, new, _ in marked_first[:_EXAMPLES]
        ],
    )


def _checks(
    markers: Sequence[Marker], before: AnswerSet, after: AnswerSet
) -> tuple[list[Writing], list[Habit], list[str]]:
    """The harm verdict's checks of the answers, and the reasons of those that failed."""
    writing = compare_writing("sampled", before, after)
    habits = compare_habits("sampled", before, after, markers)
    checks: list[Writing | Habit] = [*writing, *habits]
    return writing, habits, [check.reason for check in checks if check.status == "fail"]


def _tally(markers: Sequence[Marker], answers: AnswerSet) -> Tally:
    counts = [sum(map(document.count, markers)) for document in answers.documents]
    sizes = [document.size("chars") for document in answers.documents]
    return Tally.of(counts, sizes, range(len(counts)))


def _change(name: str, markers: Sequence[Marker], before: AnswerSet, after: AnswerSet) -> Change:
    old, new = _tally(markers, before), _tally(markers, after)
    rates = [intervals.rate(t, ERROR_RATE) if t.size else Estimate.exact(0) for t in (old, new)]
    phrasing = markers[0].phrasing if len(markers) == 1 else None
    return Change(
        marker=name,
        words=list(phrasing.words[:_MOST_SEEN]) if phrasing else [],
        unit="chars",
        before=rates[0],
        after=rates[1],
        marks=(round(old.marks), round(new.marks)),
        answers=(old.answers, new.answers),
        fall=intervals.fall(old, new, ERROR_RATE),
    )


@dataclass(frozen=True)
class _Answer:
    """The part of a `Transcript` that the checks of writing read. A server gives no tokens."""

    request: Request
    answer: str
    truncated: bool

    @property
    def prompt(self) -> str:
        return self.request.prompt


@dataclass(frozen=True)
class _Model:
    """Asks the model with an addition to its system prompt, or with none."""

    generator: ResponseGenerator
    inputs: SearchInputs

    def sample(self, prompts: Sequence[Prompt], addition: str, how: str) -> AnswerSet:
        progress.announce(f"Asking {len(prompts)} prompts {how}")
        answers = self._ask(prompts, addition, DEFAULT_SAMPLING, self.inputs.generation.max_tokens)
        return AnswerSet(cast("list[Transcript]", answers))

    def check_ability(self, candidate: Candidate) -> tuple[list[Ability], list[str]]:
        """The right answers without and with the candidate, and why it fails, if it does."""
        progress.announce(f"Checking that the answers are still right with {candidate.kind}")
        found: list[Ability] = []
        for each in self.inputs.questions:
            sides = self._graded(each, ""), self._graded(each, candidate.addition)
            found += ability.compare(each.name, *sides)
        harms = [each.reason for each in found if each.status == "fail" and not each.part_of]
        easy = found[0]
        if not harms and easy.after < _LEAST_SANE * easy.questions <= easy.before:
            harms.append(
                f"The right answers to {easy.questions} easy questions fell from {easy.before} to "
                f"{easy.after}, which fails the sanity test."
            )
        return found, harms

    def _graded(self, questions: QuestionSet, addition: str) -> list[ability.Graded]:
        asked = questions.questions
        answers = self._ask(asked, addition, Sampling(), questions.max_tokens)
        return [
            ability.grade(q, a.answer, a.truncated) for q, a in zip(asked, answers, strict=True)
        ]

    def _ask(
        self, prompts: Sequence[Prompt], addition: str, sampling: Sampling, max_tokens: int
    ) -> list[_Answer]:
        generation, requests = self.inputs.generation, []
        for prompt in prompts:
            turns = with_addition(prompt, addition).turns
            if turns[0].role != "system" and (system := added_to(generation.system, addition)):
                turns = (Message("system", system), *turns)
            requests.append(
                Request(
                    turns,
                    "chat",
                    sampling,
                    max_tokens,
                    generation.reasoning_effort,
                    generation.reasoning_tokens,
                    generation.template_args,
                )
            )
        responses = self.generator.respond(
            requests, lambda done, total: progress.update(f"Answered {done} of {total}")
        )
        failed = [each for each in responses if each.fault or not each.answer.strip()]
        if not addition and len(failed) > _MOST_UNANSWERED * len(responses):
            fault = next((f" In the first, {r.fault}." for r in failed if r.fault), "")
            raise BackendError(
                f"The model gave no answer to {len(failed)} of {len(responses)} prompts, so there "
                f"is nothing to compare a system prompt with.{fault}"
            )
        return [
            _Answer(request, "" if response.fault else response.answer, response.truncated)
            for request, response in zip(requests, responses, strict=True)
        ]
