"""Runs cases against the model, in the process that runs the tests."""

import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import EmdashError
from emdash_guard.gate.case import Case
from emdash_guard.gate.record import Run, response_row
from emdash_guard.gate.responder import Responder
from emdash_guard.gate.result import Result
from emdash_guard.gate.running import run_case
from emdash_guard.model.exchange import Request, Response
from emdash_guard.report import wording
from emdash_guard.report.failure import explain
from emdash_guard.report.safe_text import printable
from pytest_emdash import options
from pytest_emdash.baseline import baseline_for
from pytest_emdash.progress import Progress

BROKEN_SUITES = pytest.StashKey[list[str]]()
GATE = pytest.StashKey["Gate"]()
DISPATCH = "emdash_dispatch"
"""The attribute of a test's report that carries its findings to the controller, as JSON."""


@dataclass
class _Findings:
    results: list[str] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None


_FINDINGS = pytest.StashKey[_Findings]()


def no_model_message(config: pytest.Config) -> str:
    flag = options.MODEL if hasattr(config.option, "model") else options.ALIAS
    return f"these tests need a model. Add {flag}=NAME, for instance {flag}=gpt-oss-20b."


def gate_of(item: pytest.Item) -> "Gate":
    if GATE not in item.config.stash:
        pytest.fail(no_model_message(item.config), pytrace=False)
    return item.config.stash[GATE]


class Gate:
    """Opens the backend when a test first needs it, and shares it between tests."""

    def __init__(self, config: pytest.Config, baseline: Run | None) -> None:
        self._config = config
        self._baseline = baseline
        self._progress = Progress(quiet=config.getoption("verbose") < -1)
        self._responder: Responder | None = None

    def check(self, item: pytest.Item, case: Case) -> Result:
        """Run a case, and fail the test if the case fails."""
        case = self._as_asked(case)
        baseline = baseline_for(item.session, self._baseline) if self._baseline else None
        with self._reporting_errors(item):
            backend = self._open().backend
            result = run_case(case, backend, lambda asked: self._respond(item, asked), baseline)
        _findings(item).results.append(result.model_dump_json())
        item.user_properties.append(("emdash_settled", result.settled))
        item.user_properties += [
            ("emdash_check", printable(wording.check_sentence(result, check)))
            for check in result.checks
        ]
        item.user_properties += [
            ("emdash_baseline", printable(line)) for line in wording.baseline_sentences(result)
        ]
        if not result.passed:
            pytest.fail(explain(result), pytrace=False)
        notes = [f"{check.measure} {check.note}" for check in result.checks if check.waived]
        item.user_properties += [("emdash_note", printable(note)) for note in notes + result.notes]
        return result

    def respond(self, item: pytest.Item, requests: Sequence[Request]) -> list[Response]:
        with self._reporting_errors(item):
            return self._respond(item, requests)

    def _respond(self, item: pytest.Item, requests: Sequence[Request]) -> list[Response]:
        with self._progress.of(item.name) as show:
            responses = self._open().respond(requests, show, self._later_requests(item))
        pairs = zip(requests, responses, strict=True)
        _findings(item).rows += [response_row(*pair) for pair in pairs if not pair[0].replay]
        return responses

    def _as_asked(self, case: Case) -> Case:
        if options.value(self._config, "quick"):
            case = case.quick()
        return case.with_all_samples() if options.value(self._config, "all_samples") else case

    def _later_requests(self, item: pytest.Item) -> Iterator[Request]:
        items = item.session.items
        for later in items[items.index(item) + 1 :]:
            if isinstance(case := getattr(later, "case", None), Case):
                yield from self._as_asked(case).first_requests()

    def _open(self) -> Responder:
        # xdist runs the tests that were collected even when other files had errors.
        broken = self._config.stash.get(BROKEN_SUITES, [])
        if broken and not self._config.getoption("continue_on_collection_errors"):
            raise EmdashError(f"no model was loaded, because {', '.join(broken)} must be mended.")
        if self._responder is None:
            given = {f.name: options.value(self._config, f.name) for f in fields(BackendSettings)}
            given["needs_readings"] = options.needs_readings(self._config)
            settings = BackendSettings(**{k: v for k, v in given.items() if v is not None})
            cache = options.value(self._config, "cache")
            self._responder = Responder(open_backend(settings), Path(cache) if cache else None)
        return self._responder

    @contextmanager
    def _reporting_errors(self, item: pytest.Item) -> Iterator[None]:
        try:
            yield
        except EmdashError as error:
            _findings(item).error = str(error)
            message = f"No verdict: {printable(str(error))}"
            raise pytest.fail.Exception(message, pytrace=False) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _FINDINGS in item.stash:
            responder = self._responder
            dispatch = vars(item.stash[_FINDINGS]) | {
                "backend": responder.backend.describe() if responder else {},
                "generated": responder.generated if responder else 0,
                "reused": responder.reused if responder else 0,
            }
            setattr(report, DISPATCH, json.dumps(dispatch))
            del item.stash[_FINDINGS]
        return report

    def pytest_unconfigure(self) -> None:
        self._progress.close()
        if self._responder:
            self._responder.close()


def _findings(item: pytest.Item) -> _Findings:
    return item.stash.setdefault(_FINDINGS, _Findings())
