"""One case from requests to result: draw a round, measure it, and stop once it is settled."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from emdash_guard.backends.base import Backend
from emdash_guard.backends.recorded import RecordedBackend, RecordedReply
from emdash_guard.errors import InputError
from emdash_guard.gate.assertions import (
    NO_EXPECTED,
    Assertion,
    BoundChecker,
    Group,
    Policy,
    has_tag,
    passes,
    require_tags,
)
from emdash_guard.gate.baseline import (
    Baseline,
    BaselineComparison,
    GroupFigures,
    PromptDigest,
    as_text,
    baseline_strength,
    conditions_of,
)
from emdash_guard.gate.cases import HALF, Case
from emdash_guard.gate.pool import WORST_SHOWN, Pool
from emdash_guard.gate.replaying import run_replay
from emdash_guard.gate.result import AgainstBaseline, Check, Example, Result
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.model.request import Request, Response
from emdash_guard.records.prompts import Prompt
from emdash_guard.stats.intervals import Tally
from emdash_guard.stats.verdicts import alpha_if_unseen, alpha_per_look

FEWEST_ANSWERS = 10
"""A pass on fewer answers than this, in any group, is unsettled."""
_MOST_DOUBLINGS = 12
_NONE_CHOSEN = "no reply in the file has this test's tags, format, sampling and reasoning mode."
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
    tests: int = 1,
    may_sample_on: bool = True,
    on_reply: Callable[[int], None] = lambda number: None,
) -> Result:
    """Judge one case.

    `is_red` says that the run has failed already, whatever this case gives, and `tests` is how
    many cases the run has. With `may_sample_on`, a test that has passed goes on until it would do
    as a baseline. `on_reply` hears the number of each reply that is judged in a whole file.
    """
    case = _with_readings(case, backend)
    if case.contexts:
        return run_replay(case, case.contexts, respond, baseline)
    source: _Source
    if case.reads_whole_file:
        assert isinstance(backend, RecordedBackend)
        source = _WholeFile(case, backend, on_reply)
    else:
        source = _Sampler(case, backend, respond)
    watch = (
        BaselineComparison.of(baseline, case, source.conditions, len(source.rounds))
        if baseline
        else None
    )

    def may_stop(holds: bool) -> bool:
        figures, room = source.figures(), source.rounds[-1] / source.look
        if watch and not watch.has_seen_enough(figures):
            return False
        passes_so_far = holds and (watch is None or watch.outcome(figures, is_last=False).holds)
        can_improve = baseline_strength(case, figures, tests, room) == "growing"
        return not (may_sample_on and passes_so_far and can_improve)

    try:
        decision = decide(
            case.test.assertion,
            source.rounds,
            source.draw,
            greedy=case.decoding.sampling.greedy,
            may_stop=may_stop,
            may_give_up=is_red and case.test.unsettled != "pass" and not source.is_recorded,
        )
    except _NoEvidenceError as error:
        return source.result(source.broken_anyway(), no_evidence=str(error))
    if all(check.holds for check in decision.checks) and (doubt := source.unseen_endings()):
        checks = [check.model_copy(update={"settled": False}) for check in decision.checks]
        decision = Decision(checks, False, decision.samples, doubt=doubt)
    figures = source.figures()
    is_last = source.look == source.rounds[-1]
    against = watch.outcome(figures, is_last=is_last) if watch else None
    result = source.result(decision, against=against)
    is_weak = not source.is_recorded and baseline_strength(case, figures, tests) == "weak"
    return result.model_copy(update={"weak_baseline": is_weak})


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
    may_stop: Callable[[bool], bool] = lambda holds: True,
    may_give_up: bool = False,
) -> Decision:
    """`draw(n, compares)` gives each group's tally over the first n samples of every prompt.

    Unless it `compares`, a group that is only a reference needs no more. None skips a look.
    `may_stop` hears whether the bounds hold, and may ask for more rounds for a baseline's sake.
    With `may_give_up`, a failing order of equal rates ends it, since no samples settle that.
    """
    checks: list[Check] = []
    for number, look in enumerate(rounds, 1):
        compares = not checks or any(check.compares and not check.settled for check in checks)
        if (tallies := draw(look, compares)) is None:
            continue
        samples = math.ceil(look)
        checker = BoundChecker(tallies, None, None)
        if not greedy:
            alpha = alpha_per_look(len(rounds), len(assertion.checks(checker)))
            checker = BoundChecker(tallies, alpha, alpha_if_unseen(number, len(rounds)))
        checks = assertion.checks(checker)
        holds = all(check.holds for check in checks)
        if _is_settled(checks, tallies) and (look == rounds[-1] or may_stop(holds)):
            return Decision(checks, True, samples)
        is_over = may_give_up and look < rounds[-1] and assertion.is_flat(checker, checks)
        if is_over and may_stop(holds):
            return Decision(checks, False, samples, doubt=_ALIKE)
    factor = None if greedy else _factor_to_settle(assertion, checker)
    return Decision(checks, False, samples, factor and samples * factor)


def _is_settled(checks: Sequence[Check], tallies: Tallies) -> bool:
    if any(check.settled and not check.holds for check in checks):
        return True
    enough = min(tally.answers for tally in tallies.values()) >= FEWEST_ANSWERS
    return enough and all(check.settled for check in checks)


def _factor_to_settle(assertion: Assertion, checker: BoundChecker) -> int | None:
    for doublings in range(1, _MOST_DOUBLINGS + 1):
        factor = 1 << doublings
        more = {name: tally.times(factor) for name, tally in checker.tallies.items()}
        if _is_settled(assertion.checks(replace(checker, tallies=more)), more):
            return factor
    return None


class _Source(ABC):
    """Where a case's responses come from, and the result that they give."""

    rounds: list[float]
    conditions: dict[str, str]
    is_recorded: bool

    def __init__(self, case: Case, backend: Backend) -> None:
        self.look = 0.0
        self._case = case
        self._backend = backend
        self._pools = [Pool(case, group, is_log=backend.is_log) for group in case.groups]
        self._notes: list[str] = []
        self._states_no_reasoning = False

    @abstractmethod
    def _fill(self, look: float, compares: bool) -> None:
        """Add to the pools what this look lacks."""

    def draw(self, look: float, compares: bool) -> Tallies | None:
        self._fill(look, compares)
        self.look = look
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
            pool.count_all_text()
        tallies, case = self._tallies(), self._case
        if all(tally.size for tally in tallies.values()):
            greedy = case.decoding.sampling.greedy
            decision = decide(case.test.assertion, [self.look], lambda *_: tallies, greedy=greedy)
            if not decision.passed("pass"):
                return decision
        for pool in self._pools:
            pool.sort_out()
        return Decision(checks=[], settled=True, samples=math.ceil(self.look))

    def unseen_endings(self) -> str | None:
        """A habit that closes an answer cannot show in one that was cut short."""
        case, drawn = self._case, [answer for pool in self._pools for answer in pool.own_prose]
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
        *,
        against: AgainstBaseline | None = None,
        no_evidence: str | None = None,
    ) -> Result:
        case, test = self._case, self._case.test
        passed = decision.passed(test.unsettled) and (against is None or against.holds)
        passed = passed and not no_evidence
        notes = [f"No evidence: {no_evidence}."] if no_evidence else []
        notes += [] if decision.settled else [self._why_unsettled(decision)]
        notes += ["It rests on half of the prompts, chosen at random."] * (self.look == HALF)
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
            groups=[pool.summary() for pool in self._pools],
            worst=self._worst(1 if passed else WORST_SHOWN),
            prompt_set=Path(test.prompts).stem if isinstance(test.prompts, str) else None,
            conditions=self.conditions,
            baseline=against,
            no_evidence=no_evidence,
            prompts_from=case.prompts_from,
            reasoning_off=self._reasoning_was_off(),
            looks_broken=bool(test.answers and test.answers.sanity and is_too_few and not passed),
        )

    def _add(
        self, pool: Pool, number: int, prompt: Prompt, request: Request, response: Response
    ) -> None:
        pool.add(number, prompt, request, response)
        effort = response.details.get("reasoning_effort", "default")
        self._states_no_reasoning |= effort in (None, "none")

    def _tallies(self) -> Tallies:
        return {pool.group.name: pool.tally() for pool in self._pools}

    def _reasoning_was_off(self) -> bool:
        described, test = self._backend.describe(), self._case.test
        if described.get("reasoning_switch") is False or test.format == "raw":
            return False
        # Recorded responses were asked for by someone else, and only their rows can say how.
        return self._states_no_reasoning if self.is_recorded else self._case.asks_least_reasoning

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
        examples = [e for p in self._pools if not p.group.is_reference for e in p.worst()[:most]]
        return sorted(examples, key=lambda example: -len(example.spans))[:most]


class _Sampler(_Source):
    """Asks a case's own prompts, with each round's new samples for all its groups in one batch."""

    def __init__(self, case: Case, backend: Backend, respond: Respond) -> None:
        super().__init__(case, backend)
        self._respond = respond
        self._asked = [
            (pool, number, prompt, request, backend.samples_held(request))
            for pool in self._pools
            for number, prompt, request in _numbered(case, pool.group)
        ]
        self._taken = Counter[tuple[Pool, int]]()
        self.is_recorded = all(held is not None for *_, held in self._asked)
        self.rounds = self._recorded_looks() if self.is_recorded else case.looks
        self.conditions = conditions_of(case)

    def _recorded_looks(self) -> list[float]:
        case, looks = self._case, self._case.looks
        most = max([1, *(held or 0 for *_, held in self._asked)])
        if self._backend.is_log:
            return [most]
        absent = [prompt for _, _, prompt, _, held in self._asked if not held]
        if absent and looks[0] == HALF and not any(map(case.is_in_first_half, absent)):
            return [HALF]  # the run that is being replayed stopped there
        if most > looks[-1]:
            self._notes.append(f"Used {looks[-1]} of up to {most} recorded rows a prompt.")
        # Recorded rows cost nothing, so there is no haste.
        first = case.decoding.unhurried_samples
        return sorted({min(look, most) for look in looks if look >= first})

    def _fill(self, look: float, compares: bool) -> None:
        wanted = []
        for pool, number, prompt, request, held in self._asked:
            if compares or not pool.group.is_reference:
                samples = self._case.samples_of(prompt, look)
                # A prompt with no recorded row is still asked, so that the backend names it.
                samples = samples if held is None else min(samples, held or 1)
                for sample in range(self._taken[pool, number], samples):
                    wanted.append((pool, number, prompt, replace(request, sample=sample)))
                self._taken[pool, number] = samples
        responses = self._respond([request for *_, request in wanted])
        for asked, response in zip(wanted, responses, strict=True):
            self._add(*asked, response)


def _numbered(case: Case, group: Group) -> Iterable[tuple[int, Prompt, Request]]:
    """In the suite's order, and numbered in the order of their text."""
    pairs = ((prompt, case.request(group, prompt, sample=0)) for prompt in group.prompts)
    # A prompt listed twice is still one prompt: its responses must not count twice.
    distinct = {request.messages: (prompt, request) for prompt, request in pairs}
    numbers = {messages: n for n, messages in enumerate(sorted(distinct, key=as_text))}
    return [(numbers[messages], *pair) for messages, pair in distinct.items()]


class _WholeFile(_Source):
    """Judges every reply in a file of recorded responses, for a test that has no prompts."""

    is_recorded = True

    def __init__(
        self, case: Case, backend: RecordedBackend, on_reply: Callable[[int], None]
    ) -> None:
        super().__init__(case, backend)
        digests = {pool: PromptDigest() for pool in self._pools}
        latest: dict[Pool, bytes] = {}
        samples = Counter[Pool]()
        self.rounds = [1]
        for reply in self._chosen(backend.replies(by_prompt=True)):
            prompt = reply.prompt
            pools = [p for p in self._pools if not p.group.tag or has_tag(prompt, [p.group.tag])]
            for pool in pools:
                if latest.get(pool) != reply.conversation:
                    latest[pool], samples[pool] = reply.conversation, 0
                    digests[pool].add(as_text(prompt.turns))
                samples[pool] += 1
                self.rounds = [max(self.rounds[0], samples[pool])]
                number = digests[pool].count - 1
                self._add(pool, number, prompt, Request(prompt.turns), reply.response)
            if pools:
                on_reply(reply.number)
        if not all(pool.drawn for pool in self._pools):
            raise InputError(NO_EXPECTED if case.test.answers else _NONE_CHOSEN)
        prompts = {pool.group.name: digest for pool, digest in digests.items()}
        self.conditions = conditions_of(case, prompts)

    def _fill(self, look: float, compares: bool) -> None:
        """The pools hold the whole file already."""

    def _chosen(self, replies: Iterable[RecordedReply]) -> Iterator[RecordedReply]:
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
