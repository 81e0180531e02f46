"""Running a suite's cases on one model. Both `run_suite` and the pytest plugin call this."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from emdash_guard.backends.base import Backend, BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.recorded import RecordedBackend
from emdash_guard.config.markers import choose_markers, markers_yaml
from emdash_guard.errors import EmdashError, InputError
from emdash_guard.gate.baseline import (
    Baseline,
    BaselineComparison,
    baseline_strength,
    needs_more_samples,
)
from emdash_guard.gate.cases import HALF, Case
from emdash_guard.gate.decision import decide
from emdash_guard.gate.evidence import Evidence, is_counted
from emdash_guard.gate.planning import plan_run
from emdash_guard.gate.replaying import judge_replay, replay_requests
from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import Findings, Run, response_row
from emdash_guard.gate.samples import FileSamples, PromptSamples, Samples
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.model.request import Request, Response
from emdash_guard.steering.steering import Steering


class NoEvidenceError(EmdashError):
    """The model answered, but with too little prose of its own to measure."""


@dataclass(frozen=True)
class RunSettings:
    """The choices that apply to every test of a run."""

    quick: bool = False
    all_samples: bool = False
    server_sampling: bool = False
    max_requests: int | None = None
    cache: Path | None = None

    def applied_to(self, case: Case) -> Case:
        if self.server_sampling and not case.contexts:
            case = case.with_server_sampling()
        if self.quick:
            case = case.quick()
        return case.with_all_samples() if self.all_samples else case


def backend_settings(options: Mapping[str, Any], folder: Path = Path()) -> BackendSettings:
    """From options with the names of pytest's, such as `endpoint`. Paths start in `folder`."""
    files = [folder / name for name in options.get("markers") or ()]
    steering = Steering.parse(
        options.get("circuit"),
        options.get("guard"),
        other_weights=bool(options.get("other_weights")),
        words=choose_markers(options.get("marker") or (), options.get("words") or (), files),
    )
    names = {setting.name for setting in fields(BackendSettings)}
    given = {name: value for name, value in options.items() if name in names and value is not None}
    return BackendSettings(**given, steering=steering)


class Runner:
    """Judges cases one after another, and shares the model's responses between them.

    `cases` are all that the run is known to have, so that their first requests can share batches.
    `other_tests` counts the tests besides those, which share the chance of a false alarm.
    """

    def __init__(
        self,
        backend: Backend,
        cases: Sequence[Case],
        settings: RunSettings = RunSettings(),
        baseline: Run | None = None,
        *,
        other_tests: int = 0,
        show_progress: Callable[[str], None] = lambda line: None,
    ) -> None:
        self.backend = backend
        self._generator = ResponseGenerator(backend, settings.cache, settings.max_requests)
        self._cases = list(cases)
        self._settings = settings
        self._tests = max(len(cases) + other_tests, 1)
        self._baseline = Baseline(baseline, self._tests) if baseline else None
        self._show_progress = show_progress
        self._markers: dict[str, Marker] = {}
        self._started = 0
        """How many of `cases` have begun."""
        self._findings = Findings()

    def run(self, case: Case, *, has_failed: bool = False) -> Result:
        """Judge one case. `has_failed` says that an earlier test has already failed the run."""
        result = self._judge(self._prepare(case), has_failed)
        self._findings.results.append(result)
        return result

    def _judge(self, case: Case, has_failed: bool) -> Result:
        if case.contexts:
            responses = self._generate(case, replay_requests(case, case.contexts))
            return judge_replay(case, case.contexts, responses, self._baseline)

        samples = self._samples_for(case)
        rounds, decision = samples.rounds, None
        comparison = None
        if baseline := self._baseline:
            comparison = BaselineComparison.of(baseline, case, samples.conditions, len(rounds))
        may_give_up = has_failed and case.test.unsettled != "pass" and not samples.is_recorded
        for size in rounds:
            requests = samples.requests(size, decision is None or decision.needs_references)
            samples.add(self._generate(case, requests))
            if lack := samples.lack_of_evidence():
                if size == HALF and size != rounds[-1]:
                    continue  # Among so few answers, chance may have caused it.
                return samples.result_without_evidence(lack)
            decision = decide(
                case.test.assertion,
                samples.tallies(),
                rounds,
                size,
                greedy=case.decoding.sampling.greedy,
                may_give_up=may_give_up,
            )
            if size == rounds[-1] or (
                decision.is_final
                and not needs_more_samples(
                    case,
                    samples.figures(),
                    comparison,
                    tests=self._tests,
                    room=rounds[-1] / size,
                    may_become_baseline=decision.holds and self._has_requests_to_spare,
                )
            ):
                break

        assert decision
        if decision.holds and (doubt := samples.unseen_endings()):
            decision = decision.doubted(doubt)
        figures = samples.figures()
        against = comparison.outcome(figures, is_last=size == rounds[-1]) if comparison else None
        is_weak = baseline_strength(case, figures, self._tests) == "weak"
        return samples.result(
            decision,
            against,
            lost=comparison.lost_questions(figures) if comparison else (),
            weak_baseline=is_weak and not samples.is_recorded,
        )

    def answers(self, case: Case) -> list[str]:
        """A case's first answers, in the order of its prompts. Excluded ones are blank."""
        case = case.with_server_sampling() if self._settings.server_sampling else case
        requests = list(case.requests(case.decoding.first_whole_round))
        responses = self._generate(case, requests)
        evidence = Evidence(case.marker, case.test, is_log=self.backend.is_log)
        documents = [Document(response.answer, "literal") for response in responses]
        numbers: dict[object, int] = {}
        for request, response, document in zip(requests, responses, documents, strict=True):
            number = numbers.setdefault(request.messages, len(numbers))
            evidence.add(number, request, response, document)
        if lack := evidence.lack():
            raise NoEvidenceError(f"No evidence: {lack}.")
        return [
            text.text if is_counted(rule, text.count(case.marker)) else ""
            for text, rule in zip(documents, evidence.rules, strict=True)
        ]

    def take_findings(self) -> Findings:
        """What the run's record needs of the work since the last call."""
        findings, self._findings = self._findings, Findings()
        findings.backend, findings.spent = self.backend.describe(), self._generator.spending
        findings.generated, findings.reused = self._generator.generated, self._generator.reused
        return findings

    def close(self, *, interrupted: bool = False) -> None:
        """An interrupted run keeps a server's responses, so that the next one can resume it."""
        if interrupted:
            self._generator.stop()
        self._generator.close()

    def _prepare(self, case: Case) -> Case:
        known = (at for at, each in enumerate(self._cases, 1) if each is case)
        self._started = next(known, self._started)
        case = self._settings.applied_to(case)
        self._note_marker(case)
        reading = case.test.assertion.reading
        if reading and reading not in self.backend.readings:
            raise InputError(
                f"This test needs the '{reading}' reading, which the transformers backend has and "
                f"the {self.backend.name} backend does not."
            )
        dial = case.test.dial or case.test.separation
        if dial and not case.dial:
            if (circuit := self.backend.circuit_to_read()) is None:
                raise InputError(
                    "This test reads a circuit. Give it `circuit:`, or add --emdash-circuit."
                )
            dial.require_match(circuit)
            case = replace(case, dial=circuit)
        if case.contexts and case.dial:
            case.contexts.require_match(case.dial)
        return case

    def _samples_for(self, case: Case) -> Samples:
        if not case.reads_whole_file:
            return PromptSamples(case, self.backend)
        assert isinstance(self.backend, RecordedBackend)
        samples = FileSamples(case, self.backend)
        self._findings.add_judged(samples.judged)
        return samples

    def _generate(self, case: Case, requests: Sequence[Request]) -> list[Response]:
        generator, is_known = self._generator, self._started > 0
        place = f"test {self._started} of {self._tests}, " * is_known

        def show(done: int, total: int) -> None:
            so_far = generator.generated + generator.reused
            self._show_progress(
                f"{place}{so_far:,} responses in all; {done}/{total} for {case.name}"
            )

        responses = generator.respond(requests, show, self._later_requests())
        pairs = zip(requests, responses, strict=True)
        self._findings.rows += [response_row(*pair) for pair in pairs if not pair[0].replay]
        return responses

    def _later_requests(self) -> Iterator[Request]:
        for case in self._cases[self._started :]:
            yield from self._settings.applied_to(case).first_requests()

    @cached_property
    def _has_requests_to_spare(self) -> bool:
        """Samples that only make a better baseline must not use requests that a verdict needs."""
        cap, cases = self._settings.max_requests, map(self._settings.applied_to, self._cases)
        return cap is None or cap >= plan_run(list(cases), list).most.requests

    def _note_marker(self, case: Case) -> None:
        """The run's folder keeps the user's own markers, under names that do not clash."""
        marker = case.marker
        if marker is BUILT_IN.get(marker.name):
            return
        if self._markers.get(marker.name, marker).fingerprint != marker.fingerprint:
            marker = replace(marker, name=f"{marker.name} in {case.suite}")
        if marker.name not in self._markers:
            self._markers[marker.name] = marker
            self._findings.markers = markers_yaml(self._markers.values())
