"""Runs pytest's items through the gate, in the process that runs the tests."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager

import pytest

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.select import is_recorded, open_backend
from emdash_guard.errors import EmdashError
from emdash_guard.files import require_writable
from emdash_guard.gate.cases import Case
from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import RUNS_FOLDER, Findings, Run
from emdash_guard.gate.runner import NoEvidenceError, Runner, RunSettings, backend_settings
from emdash_guard.report.blocks import printable
from emdash_guard.report.run import wording
from pytest_emdash import options
from pytest_emdash.progress import ProgressLine

BROKEN_SUITES = pytest.StashKey[list[str]]()
SUITE_SIZES = pytest.StashKey[dict[object, int]]()
"""How many tests each collected suite has, whether or not they were selected."""
SESSION = pytest.StashKey["Session"]()
_ERROR = pytest.StashKey[str | None]()
"""Set on an item that has asked the model, to the reason that it has no verdict, or to None."""

# A test's report carries these attributes to xdist's controller, which writes the run's folder.
RAN, FINDINGS, COLLECTED = "emdash_ran", "emdash_findings", "emdash_collected"


class Session:
    """Opens the backend when a test first needs it, and turns results into pytest's outcomes."""

    def __init__(self, config: pytest.Config, baseline: Run | None) -> None:
        self.runner: Runner | None = None
        self._config = config
        self._baseline = baseline
        self._progress = ProgressLine(quiet=config.getoption("verbose") < -1)
        self._python_tests: set[pytest.Item] = set()
        self._was_interrupted = False

    def check(self, item: pytest.Item, case: Case) -> Result:
        """Run a case, and fail the test if the case fails."""
        with self._running(item) as runner:
            result = runner.run(case, has_failed=item.session.testsfailed > 0)
        item.user_properties += _properties(result)
        if not result.passed:
            pytest.fail(wording.explain(result), pytrace=False)
        return result

    def answers(self, item: pytest.Item, case: Case) -> list[str]:
        with self._running(item) as runner:
            return runner.answers(case)

    @contextmanager
    def _running(self, item: pytest.Item) -> Iterator[Runner]:
        item.stash.setdefault(_ERROR, None)
        try:
            with self._progress.showing():
                yield self._open(item.session)
        except NoEvidenceError as error:
            raise pytest.fail.Exception(printable(str(error)), pytrace=False) from None
        except EmdashError as error:
            item.stash[_ERROR] = str(error)
            message = f"No verdict: {printable(str(error))}"
            raise pytest.fail.Exception(message, pytrace=False) from None

    def _open(self, session: pytest.Session) -> Runner:
        config = self._config
        # xdist runs the tests that were collected even when other files had errors.
        broken = config.stash.get(BROKEN_SUITES, [])
        if broken and not config.getoption("continue_on_collection_errors"):
            raise EmdashError(f"no model was loaded, because {', '.join(broken)} must be mended.")
        if self.runner is None:
            if not options.value(config, "out"):
                require_writable(config.invocation_params.dir / RUNS_FOLDER)
            # `session.items` holds all the selected tests, in an xdist worker too.
            self.runner = Runner(
                open_backend(model_settings(config, session.items)),
                list(filter(None, map(case_of, session.items))),
                run_settings(config),
                self._baseline,
                other_tests=self._python_checks(session),
                show_progress=self._progress.count,
            )
        return self.runner

    def _python_checks(self, session: pytest.Session) -> int:
        """A Python test may run any number of checks. Only those in the baseline are compared."""
        tests = [item for item in session.items if uses_model(item) and not case_of(item)]
        if self._baseline is None:
            return len(tests)
        files = {item.path.name for item in tests}
        return sum(result.suite in files for result in self._baseline.results.values())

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
        if _ERROR in item.stash:
            findings = self.runner.take_findings() if self.runner else Findings()
            findings.error = item.stash[_ERROR]
            del item.stash[_ERROR]
            setattr(report, FINDINGS, findings.as_json())
            in_suites = sum(self._config.stash.get(SUITE_SIZES, {}).values())
            setattr(report, COLLECTED, in_suites + len(self._python_tests))
        return report

    def pytest_keyboard_interrupt(self) -> None:
        self._was_interrupted = True

    def pytest_unconfigure(self) -> None:
        self._progress.close()
        if self.runner:
            self.runner.close(interrupted=self._was_interrupted)


def _properties(result: Result) -> list[tuple[str, object]]:
    """What JUnit's XML says of a result."""
    waived = [f"{check.measure} {check.note}" for check in result.checks if check.waived]
    lines = {
        "emdash_check": [wording.check_sentence(result, check) for check in result.checks],
        "emdash_baseline": wording.baseline_sentences(result),
        "emdash_caveat": list(wording.caveats(result).values()),
        "emdash_note": waived + result.notes if result.passed else [],
    }
    named = [(name, printable(line)) for name, texts in lines.items() for line in texts]
    return [("emdash_settled", result.settled), *named]


def session_of(item: pytest.Item) -> Session:
    if SESSION not in item.config.stash:
        pytest.fail(no_model_message(item.config), pytrace=False)
    return item.config.stash[SESSION]


def no_model_message(config: pytest.Config) -> str:
    flag = options.MODEL if hasattr(config.option, "model") else options.ALIAS
    return f"these tests need a model. Add {flag}=NAME, for instance {flag}=gpt-oss-20b."


def case_of(item: pytest.Item) -> Case | None:
    case = getattr(item, "case", None)
    return case if isinstance(case, Case) else None


def uses_model(item: pytest.Item) -> bool:
    return case_of(item) is not None or "emdash" in getattr(item, "fixturenames", ())


def model_settings(
    config: pytest.Config, items: list[pytest.Item] | None = None
) -> BackendSettings:
    # What a Python test will ask of the fixture cannot be known beforehand.
    cases = map(case_of, filter(uses_model, items or ()))
    needs_readings = any(case is None or case.test.assertion.reading for case in cases)
    given = options.values(config) | {"needs_readings": needs_readings}
    return backend_settings(given, config.invocation_params.dir)


def run_settings(config: pytest.Config) -> RunSettings:
    given = options.values(config)
    flags = {name: bool(given[name]) for name in ("quick", "all_samples", "server_sampling")}
    cache = options.path(config, "cache")
    return RunSettings(**flags, max_requests=given["max_requests"], cache=cache)


def model_is_recorded(config: pytest.Config) -> bool:
    """A model that cannot be found may be a mistyped file, and each test will report that."""
    try:
        return bool(options.model(config)) and is_recorded(model_settings(config))
    except EmdashError:
        return True


class OneWorker:
    """Under xdist, sends every test that needs the model to one worker.

    The model then loads once and no response is generated twice. Little speed is lost, since a
    backend batches or runs concurrently by itself. Other tests spread as usual.
    """

    def pytest_configure(self, config: pytest.Config) -> None:
        if hasattr(config, "workerinput"):
            config.option.loadgroup = True
        elif config.getoption("dist") in ("load", "worksteal"):
            config.option.dist = "loadgroup"
        elif config.getoption("dist") not in ("no", "loadgroup") and config.getoption("tx"):
            raise pytest.UsageError(
                f"--dist={config.getoption('dist')} would load the model in every worker. "
                "Use --dist=loadgroup."
            )

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if uses_model(item):
            item.add_marker(pytest.mark.xdist_group("emdash"))
