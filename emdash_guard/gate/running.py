"""One case from requests to result: draw a round, measure it, and stop once it is settled."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from emdash_guard.backends.base import Backend
from emdash_guard.errors import BackendError, InputError
from emdash_guard.gate.assertions import Assertion, Examiner, Group, Policy, passes
from emdash_guard.gate.baseline import Baseline, GroupFigures, Watch, conditions_of
from emdash_guard.gate.case import HALF, Case
from emdash_guard.gate.evidence import Answer, Evidence
from emdash_guard.gate.replaying import run_replay
from emdash_guard.gate.result import AgainstBaseline, Check, Example, GroupSummary, Result
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.marker import Marker
from emdash_guard.model.exchange import Request, Response
from emdash_guard.stats import intervals
from emdash_guard.stats.intervals import Estimate
from emdash_guard.stats.rise import PerPrompt
from emdash_guard.stats.tally import Tally
from emdash_guard.stats.verdicts import ERROR_RATE, alpha_if_unseen, alpha_per_look

FEWEST_ANSWERS = 10
"""A pass on fewer answers than this, in any group, is unsettled."""
_MOST_DOUBLINGS = 12
_WORST_SHOWN = 3
_ALIKE = "the categories are too much alike to order, and the run had failed, so it stopped early"

Respond = Callable[[Sequence[Request]], list[Response]]
Tallies = Mapping[str, Tally]


class _NoEvidenceError(Exception):
    """Ends the rounds: more samples cannot make up for missing answers."""


def run_case(
    case: Case,
    backend: Backend,
    respond: Respond,
    baseline: Baseline | None = None,
    *,
    is_red: bool = False,
) -> Result:
    """`is_red` says that the run has failed already, whatever this case gives."""
    case = _with_readings(case, backend)
    if case.contexts:
        return run_replay(case, case.contexts, respond, baseline)
    sampler = _Sampler(case, backend, respond)
    watch = Watch(baseline, case, len(sampler.rounds)) if baseline else None
    try:
        decision = decide(
            case.test.assertion,
            sampler.rounds,
            sampler.draw,
            greedy=case.decoding.sampling.greedy,
            may_stop=lambda: watch is None or watch.has_seen_enough(sampler.figures()),
            may_give_up=is_red and case.test.unsettled != "pass" and not sampler.is_recorded,
        )
    except _NoEvidenceError as error:
        return sampler.result(sampler.broken_anyway(), no_evidence=str(error))
    if all(check.holds for check in decision.checks) and (doubt := sampler.unseen_endings()):
        checks = [check.model_copy(update={"settled": False}) for check in decision.checks]
        decision = Decision(checks, False, decision.samples, doubt=doubt)
    return sampler.result(decision, against=watch.outcome(sampler.figures()) if watch else None)


def _with_readings(case: Case, backend: Backend) -> Case:
    reading = case.test.assertion.reading
    if reading and reading not in backend.readings:
        raise InputError(
            f"This test needs the '{reading}' reading, which the transformers backend has and "
            f"the {backend.name} backend does not."
        )
    dial = case.test.dial or case.test.separation
    if dial is None or case.dial:
        return case
    if (circuit := backend.circuit_to_read()) is None:
        raise InputError("This test reads a circuit. Give it `circuit:`, or add --emdash-circuit.")
    dial.require_match(circuit)
    return replace(case, dial=circuit)


@dataclass(frozen=True)
class Decision:
    checks: list[Check]
    settled: bool
    samples: int
    samples_needed: int | None = None
    """What would settle it if further samples looked like these. None if no number would."""
    doubt: str | None = None
    """Why it is unsettled, where that is no matter of samples."""

    def passed(self, policy: Policy) -> bool:
        return passes(self.checks, self.settled, policy)


def decide(
    assertion: Assertion,
    rounds: Sequence[float],
    draw: Callable[[float, bool], Tallies | None],
    *,
    greedy: bool,
    may_stop: Callable[[], bool] = lambda: True,
    may_give_up: bool = False,
) -> Decision:
    """`draw(n, compares)` gives each group's tally over the first n samples of every prompt.

    Unless it `compares`, a group that is only a reference needs no more. None skips a look.
    `may_stop` lets a comparison with a baseline ask for more rounds than the bounds need.
    With `may_give_up`, a failing order of equal rates ends it, since no samples settle that.
    """
    checks: list[Check] = []
    for number, look in enumerate(rounds, 1):
        compares = not checks or any(check.compares and not check.settled for check in checks)
        if (tallies := draw(look, compares)) is None:
            continue
        samples = math.ceil(look)
        examiner = Examiner(tallies, None, None)
        if not greedy:
            alpha = alpha_per_look(len(rounds), len(assertion.checks(examiner)))
            examiner = Examiner(tallies, alpha, alpha_if_unseen(number, len(rounds)))
        checks = assertion.checks(examiner)
        if _is_settled(checks, tallies) and (look == rounds[-1] or may_stop()):
            return Decision(checks, True, samples)
        is_over = may_give_up and look < rounds[-1] and assertion.is_flat(examiner, checks)
        if is_over and may_stop():
            return Decision(checks, False, samples, doubt=_ALIKE)
    factor = None if greedy else _factor_to_settle(assertion, examiner)
    return Decision(checks, False, samples, factor and samples * factor)


def _is_settled(checks: Sequence[Check], tallies: Tallies) -> bool:
    if any(check.settled and not check.holds for check in checks):
        return True
    enough = min(tally.answers for tally in tallies.values()) >= FEWEST_ANSWERS
    return enough and all(check.settled for check in checks)


def _factor_to_settle(assertion: Assertion, examiner: Examiner) -> int | None:
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        factor = 1 << doublings
        more = {name: tally.times(factor) for name, tally in examiner.tallies.items()}
        if _is_settled(assertion.checks(replace(examiner, tallies=more)), more):
            return factor
    return None


class _Sampler:
    """Draws each round's new samples for all of a case's groups in one batch."""

    def __init__(self, case: Case, backend: Backend, respond: Respond) -> None:
        self._case = case
        self._backend = backend
        self._respond = respond
        self._pools = [_Pool(case, group) for group in case.groups]
        self._look = 0.0
        self._held = {
            (pool, index): backend.samples_held(request)
            for pool in self._pools
            for index, (request, _) in enumerate(pool.asked)
        }
        self.is_recorded = None not in self._held.values()
        self._taken = Counter[tuple[_Pool, int]]()
        self._notes: list[str] = []
        self.rounds = self._possible_looks()

    def _possible_looks(self) -> list[float]:
        case, looks = self._case, self._case.looks
        if not self.is_recorded:
            return looks
        absent = [pool.asked[index][1] for (pool, index), held in self._held.items() if not held]
        if absent and looks[0] == HALF and not any(map(case.is_in_first_half, absent)):
            return [HALF]  # the run that is being replayed stopped there
        most = max([1, *filter(None, self._held.values())])
        if most > looks[-1]:
            self._notes.append(f"Used {looks[-1]} of up to {most} recorded rows a prompt.")
        # Recorded rows cost nothing, so there is no haste.
        first = case.decoding.unhurried_samples
        return sorted({min(look, most) for look in looks if look >= first})

    def draw(self, look: float, compares: bool) -> Tallies | None:
        wanted = []
        for (pool, index), held in self._held.items():
            if compares or not pool.group.is_reference:
                request, prompt = pool.asked[index]
                samples = self._case.samples_of(prompt, look)
                # A prompt with no recorded row is still asked, so that the backend names it.
                samples = samples if held is None else min(samples, held or 1)
                numbers = range(self._taken[pool, index], samples)
                wanted += [(pool, index, replace(request, sample=number)) for number in numbers]
                self._taken[pool, index] = samples
        responses = self._respond([request for *_, request in wanted])
        for (pool, index, request), response in zip(wanted, responses, strict=True):
            pool.drawn.append(Answer.of(index, request, response, self._case.test.counting))
        self._look = look
        shortfalls = {pool.group.name: pool.sort_out() for pool in self._pools}
        for name, shortfall in shortfalls.items():
            if shortfall and look == HALF and look != self.rounds[-1]:
                return None  # among so few, chance may have done it
            if shortfall:
                raise _NoEvidenceError(f"in '{name}', " * (len(shortfalls) > 1) + shortfall)
        return self._tallies()

    def figures(self) -> GroupFigures:
        return {p.group.name: p.figures() for p in self._pools if not p.group.is_reference}

    def broken_anyway(self) -> Decision:
        """Text that is no ground for a pass can still break a bound, which is worth showing."""
        for pool in self._pools:
            pool.answers = pool.evidence.readable
        tallies, case = self._tallies(), self._case
        if all(tally.size for tally in tallies.values()):
            greedy = case.decoding.sampling.greedy
            decision = decide(case.test.assertion, [self._look], lambda *_: tallies, greedy=greedy)
            if not decision.passed("pass"):
                return decision
        for pool in self._pools:
            pool.answers = pool.evidence.answers
        return Decision(checks=[], settled=True, samples=math.ceil(self._look))

    def unseen_endings(self) -> str | None:
        """A habit that closes an answer cannot show in one that was cut short."""
        case, drawn = self._case, [a for pool in self._pools for a in pool.evidence.answers]
        cut = sum(answer.response.truncated for answer in drawn)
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
        *,
        against: AgainstBaseline | None = None,
        no_evidence: str | None = None,
    ) -> Result:
        case, test = self._case, self._case.test
        passed = decision.passed(test.unsettled) and (against is None or against.holds)
        passed = passed and not no_evidence
        notes = [f"No evidence: {no_evidence}."] if no_evidence else []
        notes += [] if decision.settled else [self._why_unsettled(decision)]
        notes += ["It rests on half of the prompts, drawn by lot."] * (self._look == HALF)
        return Result(
            suite=case.suite,
            test=test.name,
            decoding=case.decoding_name,
            assertion=test.kind,
            marker=case.marker.name,
            per=test.assertion.per,
            counting=test.counting,
            greedy=case.decoding.sampling.greedy,
            passed=passed,
            settled=decision.settled,
            samples=decision.samples,
            samples_needed=decision.samples_needed,
            checks=decision.checks,
            notes=notes + self._notes,
            groups=[pool.summary() for pool in self._pools],
            worst=self._worst(1 if passed else _WORST_SHOWN),
            prompt_set=Path(test.prompts).stem if isinstance(test.prompts, str) else None,
            conditions=conditions_of(case),
            baseline=against,
            no_evidence=no_evidence,
            prompts_from=case.prompts_from,
            reasoning_off=self._reasoning_was_off(),
        )

    def _tallies(self) -> Tallies:
        return {pool.group.name: pool.tally() for pool in self._pools}

    def _reasoning_was_off(self) -> bool:
        described, test = self._backend.describe(), self._case.test
        if described.get("reasoning_switch") is False or test.format == "raw":
            return False
        if self._backend.name != "recorded":
            return self._case.asks_least_reasoning
        # Recorded responses were asked for by someone else, and only their rows can say how.
        rows = [answer.response.details for pool in self._pools for answer in pool.drawn]
        return any(row.get("reasoning_effort", "default") in (None, "none") for row in rows)

    def _why_unsettled(self, decision: Decision) -> str:
        fewest = min(len(pool.answers) for pool in self._pools)
        if decision.doubt:
            need = decision.doubt
        elif self._case.decoding.sampling.greedy:
            cause = f"only {fewest} answers" if fewest < FEWEST_ANSWERS else "too little text"
            need = f"{cause} to show that the bound is kept; add prompts"
        elif decision.samples_needed:
            need = f"about {decision.samples_needed} samples a prompt would settle it"
        else:
            need = "the estimate is too near its bound for more samples to settle it"
        policy = self._case.test.unsettled
        decider = "the estimate" if policy == "estimate" else f"`unsettled: {policy}`"
        return f"Unsettled: {need}. Decided by {decider}."

    def _worst(self, most: int) -> list[Example]:
        examples = [e for p in self._pools if not p.group.is_reference for e in p.worst(most)]
        return sorted(examples, key=lambda example: -len(example.spans))[:most]


class _Pool:
    """The responses that one group of prompts has drawn so far, measured."""

    evidence: Evidence
    answers: list[Answer]

    def __init__(self, case: Case, group: Group) -> None:
        self.case = case
        self.group = group
        self.drawn: list[Answer] = []
        pairs = ((case.request(group, prompt, sample=0), prompt) for prompt in group.prompts)
        # A prompt listed twice is still one prompt: its responses must not count twice.
        self.asked = list({request.messages: (request, p) for request, p in pairs}.values())

    def sort_out(self) -> str | None:
        """Choose the answers to count. Gives the reason if they are no ground for a verdict."""
        self.evidence = Evidence(self.drawn, self.case.marker, self.case.test)
        self.answers = self.evidence.answers
        if self.case.marker.at_ending:
            # Counting a cut answer as one without the mark would flatter.
            self.answers = [a for a in self.answers if not a.response.truncated] or self.answers
        if shortfall := self.evidence.shortfall():
            return shortfall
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
        documents = [answer.document for answer in self.answers]
        written = sum(document.left_out + document.size("chars") for document in documents)
        words = sum((document.count_by_word(marker) for document in documents), Counter[str]())
        return GroupSummary(
            name=self.group.name,
            instruction=self.group.instruction,
            prompts=len({answer.prompt_index for answer in self.drawn}),
            answers=len(self.answers),
            unanswered=self.evidence.unanswered,
            truncated=sum(a.response.truncated for a in self.drawn),
            marks=sum(self._counts(marker)),
            size=sum(self._sizes()),
            expected=sum(known) if known and len(known) == len(expected) else None,
            substitutes={m.name: sum(self._counts(m)) for m in marker.substitutes},
            rate=self._rate(self.answers),
            categories=self._categories() if self.case.test.rate else {},
            figures=self.figures() if self.answers and not self.group.is_reference else None,
            set_aside=self.evidence.set_aside,
            left_out=round(sum(d.left_out for d in documents) / max(written, 1), 4),
            words=dict(words.most_common()),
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
