"""Runs one case: requests out, responses in, a result back."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from emdash_guard.backends.base import Backend
from emdash_guard.errors import InputError
from emdash_guard.gate.baseline import Baseline, GroupFigures, Watch, conditions_of
from emdash_guard.gate.case import Case
from emdash_guard.gate.deciding import FEWEST_ANSWERS, Decision, Tallies, decide
from emdash_guard.gate.evidence import Evidence
from emdash_guard.gate.replaying import run_replay
from emdash_guard.gate.result import AgainstBaseline, Example, Result
from emdash_guard.model.exchange import Request, Response

Respond = Callable[[Sequence[Request]], list[Response]]
_WORST_SHOWN = 3


class _NoEvidenceError(Exception):
    """Ends the rounds: more samples cannot make up for missing answers."""


def run_case(
    case: Case, backend: Backend, respond: Respond, baseline: Baseline | None = None
) -> Result:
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
        )
    except _NoEvidenceError as error:
        no_verdict = Decision(checks=[], settled=True, samples=sampler.drawn)
        return _result(sampler, no_verdict, passed=False, notes=[f"No evidence: {error}."])
    against = watch.outcome(sampler.figures()) if watch else None
    passed = decision.passed(case.test.unsettled) and (against is None or against.holds)
    notes = [] if decision.settled else [_why_unsettled(sampler, decision)]
    return _result(sampler, decision, passed=passed, notes=notes + sampler.notes, baseline=against)


def _with_readings(case: Case, backend: Backend) -> Case:
    reading = case.test.assertion.reading
    if reading and reading not in backend.readings:
        raise InputError(
            f"This test needs the '{reading}' reading, which the transformers backend has and "
            f"the {backend.name} backend does not."
        )
    if not case.reads_circuit or case.dial:
        return case
    if backend.circuit is None:
        raise InputError("This test reads a circuit. Give it `circuit:`, or add --emdash-circuit.")
    return replace(case, dial=backend.circuit)


class _Sampler:
    """Draws each round's new samples for all of a case's groups in one batch."""

    def __init__(self, case: Case, backend: Backend, respond: Respond) -> None:
        self.case = case
        self.evidence = [Evidence(case, group) for group in case.groups]
        self.drawn = 0
        self._respond = respond
        self._prompts = [
            (evidence, index, request, backend.samples_held(request))
            for evidence in self.evidence
            for index, (request, _) in enumerate(evidence.asked)
        ]
        self.rounds = case.decoding.rounds
        self.notes: list[str] = []
        held = [count for *_, count in self._prompts if count is not None]
        if held:
            most = max(1, *held)
            if most > self.rounds[-1]:
                self.notes.append(f"Used {self.rounds[-1]} of up to {most} recorded rows a prompt.")
            self.rounds = sorted({min(samples, most) for samples in self.rounds})

    def draw(self, samples: int) -> Tallies:
        wanted = [
            (evidence, index, replace(request, sample=sample))
            for evidence, index, request, held in self._prompts
            # A prompt with no recorded row is still asked, so that the backend names it.
            for sample in range(self.drawn, samples if held is None else min(samples, held or 1))
        ]
        responses = self._respond([request for *_, request in wanted])
        for (evidence, index, request), response in zip(wanted, responses, strict=True):
            evidence.add(index, request, response)
        self.drawn = samples
        for evidence in self.evidence:
            if shortfall := evidence.shortfall():
                where = f"in '{evidence.group.name}', " if len(self.evidence) > 1 else ""
                raise _NoEvidenceError(where + shortfall)
        return {evidence.group.name: evidence.tally() for evidence in self.evidence}

    def figures(self) -> GroupFigures:
        return {e.group.name: e.figures() for e in self.evidence if not e.group.is_reference}


def _why_unsettled(sampler: _Sampler, decision: Decision) -> str:
    fewest = min(len(evidence.answers) for evidence in sampler.evidence)
    if sampler.case.decoding.sampling.greedy:
        cause = f"only {fewest} answers" if fewest < FEWEST_ANSWERS else "too little text"
        need = f"{cause} to show that the bound is kept; add prompts"
    elif decision.samples_needed:
        need = f"about {decision.samples_needed} samples a prompt would settle it"
    else:
        need = "the estimate is too near its bound for more samples to settle it"
    policy = sampler.case.test.unsettled
    decider = "the estimate" if policy == "estimate" else f"`unsettled: {policy}`"
    return f"Unsettled: {need}. Decided by {decider}."


def _worst(evidence: Sequence[Evidence], most: int) -> list[Example]:
    examples = [e for each in evidence if not each.group.is_reference for e in each.worst(most)]
    return sorted(examples, key=lambda example: -len(example.spans))[:most]


def _result(
    sampler: _Sampler,
    decision: Decision,
    *,
    passed: bool,
    notes: list[str],
    baseline: AgainstBaseline | None = None,
) -> Result:
    case, prompts = sampler.case, sampler.case.test.prompts
    return Result(
        suite=case.suite,
        test=case.test.name,
        decoding=case.decoding_name,
        assertion=case.test.kind,
        marker=case.marker.name,
        per=case.test.assertion.per,
        counting=case.test.counting,
        greedy=case.decoding.sampling.greedy,
        passed=passed,
        settled=decision.settled,
        samples=decision.samples,
        samples_needed=decision.samples_needed,
        checks=decision.checks,
        notes=notes,
        groups=[evidence.summary() for evidence in sampler.evidence],
        worst=_worst(sampler.evidence, 1 if passed else _WORST_SHOWN),
        prompt_set=Path(prompts).stem if isinstance(prompts, str) else None,
        conditions=conditions_of(case),
        baseline=baseline,
    )
