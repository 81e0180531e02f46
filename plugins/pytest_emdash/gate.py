"""Runs cases against the model, in the process that runs the tests."""

import json
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.recorded import RecordedBackend
from emdash_guard.backends.select import is_recorded, open_backend
from emdash_guard.config.markers import choose_markers, markers_yaml
from emdash_guard.errors import EmdashError
from emdash_guard.files import require_writable
from emdash_guard.gate.baseline import Baseline
from emdash_guard.gate.cases import Case
from emdash_guard.gate.evidence import READABLE, Evidence
from emdash_guard.gate.planning import plan_run
from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import Run, logged_row, response_row
from emdash_guard.gate.running import run_case
from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.model.request import Request, Response
from emdash_guard.report.blocks import printable
from emdash_guard.report.run import wording
from emdash_guard.report.run.wording import explain
from emdash_guard.steering.steering import Steering
from pytest_emdash import options
from pytest_emdash.progress import ProgressLine

BROKEN_SUITES = pytest.StashKey[list[str]]()
SUITE_SIZES = pytest.StashKey[dict[Path, int]]()
"""How many tests each collected suite has, selected or not."""
RUNS_FOLDER = Path("emdash-runs")
GATE = pytest.StashKey["Gate"]()
_REPLIES_A_STEP = 1000
RAN = "emdash_ran"
DISPATCH = "emdash_dispatch"
"""The attribute of a test's report that carries its findings to the controller, as JSON."""


@dataclass
class _Findings:
    results: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    judged: str = ""
    """For each reply of a file that is judged whole, "1" if this test judged it. The controller
    copies those replies itself, since they may be too many to carry."""
    error: str | None = None
    markers: str | None = None
    """The run's own markers so far, as a markers file, if this test added one."""


_FINDINGS = pytest.StashKey[_Findings]()


def no_model_message(config: pytest.Config) -> str:
    flag = options.MODEL if hasattr(config.option, "model") else options.ALIAS
    return f"these tests need a model. Add {flag}=NAME, for instance {flag}=gpt-oss-20b."


def gate_of(item: pytest.Item) -> "Gate":
    if GATE not in item.config.stash:
        pytest.fail(no_model_message(item.config), pytrace=False)
    return item.config.stash[GATE]


def uses_model(item: pytest.Item) -> bool:
    return case_of(item) is not None or "emdash" in getattr(item, "fixturenames", ())


def backend_settings(config: pytest.Config, *, needs_readings: bool = False) -> BackendSettings:
    def value(name: str) -> Any:
        return options.value(config, name)

    given = {setting.name: value(setting.name) for setting in fields(BackendSettings)}
    files = [config.invocation_params.dir / name for name in value("markers") or ()]
    given["steering"] = Steering.parse(
        value("circuit"),
        value("guard"),
        other_weights=bool(value("other_weights")),
        words=choose_markers(value("marker") or (), value("words") or (), files),
    )
    given["needs_readings"] = needs_readings
    return BackendSettings(**{name: value for name, value in given.items() if value is not None})


def as_asked(config: pytest.Config, case: Case) -> Case:
    if options.value(config, "server_sampling") and not case.contexts:
        case = case.with_server_sampling()
    if options.value(config, "quick"):
        case = case.quick()
    return case.with_all_samples() if options.value(config, "all_samples") else case


def model_is_recorded(config: pytest.Config) -> bool:
    """A model that cannot be found may be a mistyped file, and is each test's error."""
    try:
        return bool(options.model(config)) and is_recorded(backend_settings(config))
    except EmdashError:
        return True


class Gate:
    """Opens the backend when a test first needs it, and shares it between tests."""

    def __init__(self, config: pytest.Config, baseline: Run | None) -> None:
        self._config = config
        self._baseline = baseline
        self._progress = ProgressLine(quiet=config.getoption("verbose") < -1)
        self._generator: ResponseGenerator | None = None
        self._markers: dict[str, Marker] = {}
        self._most_requests: int | None = None
        self._python_tests: set[pytest.Item] = set()

    def check(self, item: pytest.Item, case: Case) -> Result:
        """Run a case, and fail the test if the case fails."""
        case = as_asked(self._config, case)
        self._note_marker(item, case)
        baseline = self._baseline_for(item.session)
        with self._reporting_errors(item):
            backend = self._open(item.session).backend
            respond, is_red = partial(self._respond, item), item.session.testsfailed > 0
            with self._noting_replies(item) as on_reply:
                result = run_case(
                    case,
                    backend,
                    respond,
                    baseline,
                    is_red=is_red,
                    tests=sum(map(uses_model, item.session.items)),
                    may_sample_on=self._cap_allows_all_samples(item.session),
                    on_reply=on_reply,
                )
        _findings(item).results.append(result.model_dump_json())
        item.user_properties.append(("emdash_settled", result.settled))
        item.user_properties += [
            ("emdash_check", printable(wording.check_sentence(result, check)))
            for check in result.checks
        ]
        item.user_properties += [
            ("emdash_baseline", printable(line)) for line in wording.baseline_sentences(result)
        ]
        item.user_properties += [
            ("emdash_caveat", text) for text in wording.caveats(result).values()
        ]
        if not result.passed:
            pytest.fail(explain(result), pytrace=False)
        notes = [f"{check.measure} {check.note}" for check in result.checks if check.waived]
        item.user_properties += [("emdash_note", printable(note)) for note in notes + result.notes]
        return result

    def answers(self, item: pytest.Item, case: Case) -> list[str]:
        """The first round's answers, in the order of the prompts. Fails if they are no evidence."""
        case = case.with_server_sampling() if self._option("server_sampling") else case
        requests = list(case.requests(case.decoding.unhurried_samples))
        prompts: dict[object, int] = {}
        with self._reporting_errors(item):
            responses = self._respond(item, requests)
            evidence = Evidence(
                case.marker, case.test, is_log=self._open(item.session).backend.is_log
            )
            documents = [Document(response.answer, "literal") for response in responses]
            for request, response, document in zip(requests, responses, documents, strict=True):
                number = prompts.setdefault(request.messages, len(prompts))
                evidence.add(number, request, response, document)
            shortfall = evidence.shortfall()
        if shortfall:
            pytest.fail(printable(f"No evidence: {shortfall}."), pytrace=False)
        return [
            text.text if rule is None or (rule in READABLE and text.count(case.marker)) else ""
            for text, rule in zip(documents, evidence.rules, strict=True)
        ]

    def logged_rows(self, judged: Mapping[str, str]) -> Iterator[dict[str, Any]]:
        """The run's rows for the replies that tests of a whole file judged. `judged` is by test."""
        # Under xdist the file was read by a worker, so the controller reads it again.
        generator = self._generator
        backend = generator.backend if generator else open_backend(backend_settings(self._config))
        assert isinstance(backend, RecordedBackend)
        for reply in backend.replies():
            at = slice(reply.number, reply.number + 1)
            if tests := [test for test, flags in judged.items() if flags[at] == "1"]:
                yield logged_row(reply) | {"tests": tests}

    @contextmanager
    def _noting_replies(self, item: pytest.Item) -> Iterator[Callable[[int], None]]:
        numbers = {at for at, flag in enumerate(_findings(item).judged) if flag == "1"}
        with self._progress.showing(lambda done, _: f"{done:,} replies for {item.name}") as show:

            def note(number: int) -> None:
                numbers.add(number)
                if not len(numbers) % _REPLIES_A_STEP:
                    show(len(numbers), 0)

            yield note
        flags = ("01"[number in numbers] for number in range(max(numbers, default=-1) + 1))
        _findings(item).judged = "".join(flags)

    def _cap_allows_all_samples(self, session: pytest.Session) -> bool:
        """Samples for a baseline's sake must not use up requests that a later verdict needs."""
        if (cap := self._option("max_requests")) is None:
            return True
        if self._most_requests is None:
            cases = [
                as_asked(self._config, case) for case in filter(None, map(case_of, session.items))
            ]
            self._most_requests = plan_run(cases, list).most.requests
        return bool(cap >= self._most_requests)

    def _respond(self, item: pytest.Item, requests: Sequence[Request]) -> list[Response]:
        generator, tests = self._open(item.session), list(filter(uses_model, item.session.items))
        place = f"test {tests.index(item) + 1} of {len(tests)}" if item in tests else item.name

        def line(done: int, total: int) -> str:
            so_far = generator.generated + generator.reused
            return f"{place}, {so_far:,} responses in all; {done}/{total} for {item.name}"

        with self._progress.showing(line) as show:
            responses = generator.respond(requests, show, self._later_requests(item))
        pairs = zip(requests, responses, strict=True)
        _findings(item).rows += [response_row(*pair) for pair in pairs if not pair[0].replay]
        return responses

    def _note_marker(self, item: pytest.Item, case: Case) -> None:
        marker = case.marker
        if self._markers.get(marker.name, marker).fingerprint != marker.fingerprint:
            marker = replace(marker, name=f"{marker.name} in {case.suite}")
        if marker.name not in self._markers and marker is not BUILT_IN.get(marker.name):
            self._markers[marker.name] = marker
            _findings(item).markers = markers_yaml(self._markers.values())

    def _option(self, name: str) -> Any:
        return options.value(self._config, name)

    def _later_requests(self, item: pytest.Item) -> Iterator[Request]:
        items = item.session.items
        for case in filter(None, map(case_of, items[items.index(item) + 1 :])):
            yield from as_asked(self._config, case).first_requests()

    def _baseline_for(self, session: pytest.Session) -> Baseline | None:
        """`session.items` holds all the selected tests, in an xdist worker too."""
        if self._baseline is None:
            return None
        cases = sum(case_of(item) is not None for item in session.items)
        # A Python test may run any number of checks, but only those in the baseline are compared.
        files = {item.path.name for item in session.items if not case_of(item)}
        checks = sum(result.suite in files for result in self._baseline.results.values())
        return Baseline(self._baseline, max(cases + checks, 1))

    def _open(self, session: pytest.Session) -> ResponseGenerator:
        # xdist runs the tests that were collected even when other files had errors.
        broken = self._config.stash.get(BROKEN_SUITES, [])
        if broken and not self._config.getoption("continue_on_collection_errors"):
            raise EmdashError(f"no model was loaded, because {', '.join(broken)} must be mended.")
        if self._generator is None:
            if not self._option("out"):
                require_writable(self._config.invocation_params.dir / RUNS_FOLDER)
            # What a Python test will ask of the fixture cannot be known beforehand.
            cases = map(case_of, filter(uses_model, session.items))
            needs_readings = any(case is None or case.test.assertion.reading for case in cases)
            backend = open_backend(backend_settings(self._config, needs_readings=needs_readings))
            cache, cap = options.path(self._config, "cache"), self._option("max_requests")
            self._generator = ResponseGenerator(backend, cache, cap)
        return self._generator

    @contextmanager
    def _reporting_errors(self, item: pytest.Item) -> Iterator[None]:
        try:
            yield
        except EmdashError as error:
            _findings(item).error = str(error)
            message = f"No verdict: {printable(str(error))}"
            raise pytest.fail.Exception(message, pytrace=False) from None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if uses_model(item) and not case_of(item):
            self._python_tests.add(item)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if report.when == "call" and uses_model(item):
            setattr(report, RAN, not report.skipped or hasattr(report, "wasxfail"))
        if _FINDINGS in item.stash:
            generator = self._generator
            in_suites = sum(self._config.stash.get(SUITE_SIZES, {}).values())
            dispatch = vars(_findings(item)) | {
                "tests": in_suites + len(self._python_tests),
                "backend": generator.backend.describe() if generator else {},
                "generated": generator.generated if generator else 0,
                "reused": generator.reused if generator else 0,
                "spent": asdict(generator.spending) if generator else None,
            }
            setattr(report, DISPATCH, json.dumps(dispatch))
            del item.stash[_FINDINGS]
        return report

    def pytest_keyboard_interrupt(self) -> None:
        if self._generator:
            self._generator.stop()

    def pytest_unconfigure(self) -> None:
        self._progress.close()
        if self._generator:
            self._generator.close()


def _findings(item: pytest.Item) -> _Findings:
    return item.stash.setdefault(_FINDINGS, _Findings())


def case_of(item: pytest.Item) -> Case | None:
    case = getattr(item, "case", None)
    return case if isinstance(case, Case) else None
