"""The answers that one case has gathered so far, and the result that they give."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from emdash_guard.backends.base import Backend
from emdash_guard.backends.recorded import RecordedBackend, RecordedRow
from emdash_guard.errors import InputError
from emdash_guard.gate.assertions import NO_EXPECTED, Group, has_tag, require_tags
from emdash_guard.gate.baseline import GroupFigures, PromptDigest, as_text, conditions_of
from emdash_guard.gate.cases import HALF, Case
from emdash_guard.gate.decision import FEWEST_ANSWERS, Decision, Tallies, decide
from emdash_guard.gate.measurements import WORST_SHOWN, GroupAnswers
from emdash_guard.gate.result import AgainstBaseline, Example, Result
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.model import progress
from emdash_guard.model.request import Request, Response
from emdash_guard.records.prompts import Prompt

_NONE_CHOSEN = "no reply in the file has this test's tags, format, sampling and reasoning mode."


class Samples:
    """The answers of each of a case's groups."""

    rounds: list[float]
    """The answers that each prompt has after each round."""
    conditions: dict[str, str]
    is_recorded: bool

    def __init__(self, case: Case, backend: Backend) -> None:
        self._size = 0.0
        self._case = case
        self._backend = backend
        self._groups = [GroupAnswers(case, group, is_log=backend.is_log) for group in case.groups]
        self._asked: list[tuple[GroupAnswers, int, Prompt, Request]] = []
        self._notes: list[str] = []
        self._states_no_reasoning = False

    def requests(self, size: float, with_references: bool) -> list[Request]:
        """What is needed for each prompt to have `size` answers. `add` takes the responses."""
        self._size, self._asked = size, list(self._missing(size, with_references))
        return [request for *_, request in self._asked]

    def _missing(
        self, size: float, with_references: bool
    ) -> Iterable[tuple[GroupAnswers, int, Prompt, Request]]:
        return ()

    def add(self, responses: Sequence[Response]) -> None:
        for asked, response in zip(self._asked, responses, strict=True):
            self._add(*asked, response)

    def lack_of_evidence(self) -> str | None:
        """Choose the answers that count, and say why if they are too few for a verdict."""
        lacks = {each.group.name: each.choose_answers() for each in self._groups}
        named = (f"in '{name}', " * (len(lacks) > 1) + lack for name, lack in lacks.items() if lack)
        return next(named, None)

    def tallies(self) -> Tallies:
        return {each.group.name: each.tally() for each in self._groups}

    def figures(self) -> GroupFigures:
        return {p.group.name: p.figures() for p in self._groups if not p.group.is_reference}

    def result_without_evidence(self, lack: str) -> Result:
        """Text that cannot support a pass can still break a bound, and that is worth showing."""
        for each in self._groups:
            each.count_all_text()
        tallies, case = self.tallies(), self._case
        if all(tally.size for tally in tallies.values()):
            greedy = case.decoding.sampling.greedy
            decision = decide(case.test.assertion, tallies, [self._size], self._size, greedy=greedy)
            if not decision.passed("pass"):
                return self.result(decision, no_evidence=lack)
        self.lack_of_evidence()
        return self.result(Decision([], True, math.ceil(self._size)), no_evidence=lack)

    def unseen_endings(self) -> str | None:
        """A habit that closes an answer cannot show in one that was cut short."""
        case, drawn = self._case, [answer for each in self._groups for answer in each.own_prose]
        cut = sum(answer.truncated for answer in drawn)
        if case.marker.at_ending:
            unseen = cut > case.test.max_unanswered * len(drawn)
        else:
            # Nothing says where a user's own marker belongs, so some endings must have been seen.
            phrasing = case.marker.phrasing
            anywhere = (
                phrasing and not phrasing.at and case.marker is not BUILT_IN.get(case.marker.name)
            )
            unseen = bool(anywhere) and len(drawn) - cut < min(cut, FEWEST_ANSWERS)
        if not unseen:
            return None
        return f"{cut} of {len(drawn)} answers were cut before their ending; raise max_tokens"

    def result(
        self,
        decision: Decision,
        against: AgainstBaseline | None = None,
        *,
        lost: Sequence[int] = (),
        no_evidence: str | None = None,
        weak_baseline: bool = False,
    ) -> Result:
        """`lost` has the numbers of the questions that did worse than in the baseline."""
        case, test = self._case, self._case.test
        passed = decision.passed(test.unsettled) and (against is None or against.holds)
        passed = passed and not no_evidence
        notes = [f"No evidence: {no_evidence}."] if no_evidence else []
        notes += [] if decision.settled else [self._why_unsettled(decision)]
        notes += ["It rests on half of the prompts, chosen at random."] * (self._size == HALF)
        is_too_few = any(c.min is not None and c.estimate < c.min for c in decision.checks)
        return Result(
            suite=case.suite,
            test=test.name,
            decoding=case.decoding_name,
            assertion=test.kind,
            marker="" if test.answers else case.marker.name,
            per=test.assertion.per,
            counting=test.counting,
            greedy=case.decoding.sampling.greedy,
            passed=passed,
            settled=decision.settled,
            samples=decision.samples,
            samples_needed=decision.samples_needed,
            checks=decision.checks,
            notes=notes + self._notes,
            groups=[each.summary() for each in self._groups],
            worst=self._worst(1 if passed else WORST_SHOWN, lost),
            prompt_set=Path(test.prompts).stem if isinstance(test.prompts, str) else None,
            conditions=self.conditions,
            baseline=against,
            no_evidence=no_evidence,
            prompts_from=case.prompts_from,
            weak_baseline=weak_baseline,
            reasoning_off=self._reasoning_was_off(),
            looks_broken=bool(test.answers and test.answers.sanity and is_too_few and not passed),
        )

    def _add(
        self, each: GroupAnswers, number: int, prompt: Prompt, request: Request, response: Response
    ) -> None:
        each.add(number, prompt, request, response)
        effort = response.details.get("reasoning_effort", "default")
        self._states_no_reasoning |= effort in (None, "none")

    def _reasoning_was_off(self) -> bool:
        described, test = self._backend.describe(), self._case.test
        if described.get("reasoning_switch") is False or test.format == "raw":
            return False
        # Recorded responses were asked for by someone else, and only their rows can say how.
        return self._states_no_reasoning if self.is_recorded else self._case.asks_least_reasoning

    def _why_unsettled(self, decision: Decision) -> str:
        fewest = min(len(each.answers) for each in self._groups)
        if decision.doubt:
            need = decision.doubt
        elif self._case.decoding.sampling.greedy:
            cause = "are too few answers" if fewest < FEWEST_ANSWERS else "is too little text"
            need = f"there {cause} to show that the bound is kept; add prompts"
        elif decision.samples_needed:
            need = f"about {decision.samples_needed} samples a prompt would settle it"
        else:
            need = "the estimate is too near its bound for more samples to settle it"
        policy = self._case.test.unsettled
        decider = "the estimate" if policy == "estimate" else f"`unsettled: {policy}`"
        return f"Unsettled: {need}. So {decider} decided the verdict."

    def _worst(self, most: int, lost: Sequence[int]) -> list[Example]:
        judged = (each for each in self._groups if not each.group.is_reference)
        examples = [example for each in judged for example in each.worst(lost)[:most]]
        return sorted(examples, key=lambda example: -len(example.spans))[:most]


class PromptSamples(Samples):
    """The answers to a case's own prompts, which are asked for round by round."""

    def __init__(self, case: Case, backend: Backend) -> None:
        super().__init__(case, backend)
        self._prompts = [
            (each, number, prompt, request, backend.samples_held(request))
            for each in self._groups
            for number, prompt, request in _numbered(case, each.group)
        ]
        self._taken = Counter[tuple[GroupAnswers, int]]()
        self.is_recorded = all(held is not None for *_, held in self._prompts)
        self.rounds = self._recorded_rounds() if self.is_recorded else case.rounds
        self.conditions = conditions_of(case)

    def _recorded_rounds(self) -> list[float]:
        case, rounds = self._case, self._case.rounds
        most = max([1, *(held or 0 for *_, held in self._prompts)])
        if self._backend.is_log:
            return [most]
        absent = [prompt for _, _, prompt, _, held in self._prompts if not held]
        if absent and rounds[0] == HALF and not any(map(case.is_in_first_half, absent)):
            return [HALF]  # the run that is being replayed stopped there
        if most > rounds[-1]:
            self._notes.append(f"Used {rounds[-1]} of up to {most} recorded rows a prompt.")
        # Recorded rows cost nothing, so the smallest rounds would save nothing.
        first = case.decoding.first_whole_round
        return sorted({min(size, most) for size in rounds if size >= first})

    def _missing(
        self, size: float, with_references: bool
    ) -> Iterator[tuple[GroupAnswers, int, Prompt, Request]]:
        for each, number, prompt, request, held in self._prompts:
            if with_references or not each.group.is_reference:
                samples = self._case.samples_of(prompt, size)
                # A prompt with no recorded row is still asked, so that the backend names it.
                samples = samples if held is None else min(samples, held or 1)
                for sample in range(self._taken[each, number], samples):
                    yield each, number, prompt, replace(request, sample=sample)
                self._taken[each, number] = samples


def _numbered(case: Case, group: Group) -> Iterable[tuple[int, Prompt, Request]]:
    """In the suite's order, and numbered in the order of their text."""
    pairs = ((prompt, case.request(group, prompt, sample=0)) for prompt in group.prompts)
    # A prompt listed twice is still one prompt: its responses must not count twice.
    distinct = {request.messages: (prompt, request) for prompt, request in pairs}
    numbers = {messages: n for n, messages in enumerate(sorted(distinct, key=as_text))}
    return [(numbers[messages], *pair) for messages, pair in distinct.items()]


class FileSamples(Samples):
    """Every reply in a file of recorded responses, for a test that has no prompts."""

    is_recorded = True

    def __init__(self, case: Case, backend: RecordedBackend) -> None:
        super().__init__(case, backend)
        digests = {each: PromptDigest() for each in self._groups}
        latest: dict[GroupAnswers, bytes] = {}
        samples = Counter[GroupAnswers]()
        self.rounds = [1]
        self.judged: list[int] = []
        """The number in the file of each reply that was judged."""
        for reply in self._chosen(backend.replies(by_prompt=True)):
            prompt = reply.prompt
            groups = [p for p in self._groups if not p.group.tag or has_tag(prompt, [p.group.tag])]
            for each in groups:
                if latest.get(each) != reply.conversation:
                    latest[each], samples[each] = reply.conversation, 0
                    digests[each].add(as_text(prompt.turns))
                samples[each] += 1
                self.rounds = [max(self.rounds[0], samples[each])]
                number = digests[each].count - 1
                self._add(each, number, prompt, Request(prompt.turns), reply.response)
            if groups:
                self.judged.append(reply.number)
            progress.update(f"Judged {len(self.judged):,} replies for {case.name}")
        if not all(each.drawn for each in self._groups):
            raise InputError(NO_EXPECTED if case.test.answers else _NONE_CHOSEN)
        prompts = {each.group.name: digest for each, digest in digests.items()}
        self.conditions = conditions_of(case, prompts)

    def _chosen(self, replies: Iterable[RecordedRow]) -> Iterator[RecordedRow]:
        """What a row says of how it was made matters only where the suite says something else."""
        case, test, labels = self._case, self._case.test, set[str]()
        given = test.model_fields_set
        for reply in replies:
            prompt, stated = reply.prompt, reply.stated
            labels |= prompt.labels
            if (
                (not test.tags or has_tag(prompt, test.tags))
                and not has_tag(prompt, test.exclude_tags or ())
                and ("decoding" not in given or stated.has_sampling(case.decoding.sampling))
                and ("format" not in given or stated.format in (None, test.format))
                and (test.reasoning_effort == ["default"] or reply.effort in (None, case.effort))
                and test.assertion.judges(prompt)
            ):
                yield reply
        of_groups = [group.tag for group in case.groups if group.tag]
        require_tags([*(test.tags or ()), *(test.exclude_tags or ()), *of_groups], labels)
