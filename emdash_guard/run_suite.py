"""Running a suite from Python, with no pytest."""

from contextlib import ExitStack
from dataclasses import dataclass, fields
from io import StringIO
from pathlib import Path
from typing import Any

from rich.console import Console

from emdash_guard.backends.base import Backend, BackendSettings
from emdash_guard.backends.local import loaded_backend
from emdash_guard.backends.select import is_recorded, open_backend
from emdash_guard.errors import InputError, did_you_mean
from emdash_guard.gate.baseline import read_baseline
from emdash_guard.gate.cases import Case, load_suite, suite_files
from emdash_guard.gate.result import Result
from emdash_guard.gate.run_folder import Run, RunLog
from emdash_guard.gate.runner import Runner, RunSettings, backend_settings
from emdash_guard.model.checkpoint import recording
from emdash_guard.report.run.folder import RunFolder
from emdash_guard.report.run.page import run_page
from emdash_guard.report.terminal import print_page

_STEERING = ("circuit", "guard", "other_weights", "words", "markers", "marker")
_NOT_OPTIONS = ("model", "steering", "needs_readings", "max_requests")
_MODEL_OPTIONS = [
    *_STEERING,
    *(f.name for f in fields(BackendSettings) if f.name not in _NOT_OPTIONS),
]
_LISTS = ("words", "markers", "marker", "where")
_SUMMARY_WIDTH = 140


@dataclass(frozen=True)
class SuiteResult:
    """It is true if the suite passed, and prints as the summary that pytest would end with."""

    passed: bool
    results: dict[str, Result]
    """By each test's id, such as `house.suite.yaml::everyday prose[greedy]`."""
    summary: str

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return self.summary


def run_suite(
    suite: str | Path,
    model: Any,
    tokenizer: Any = None,
    *,
    out: str | Path | None = None,
    baseline: str | Path | None = None,
    quick: bool = False,
    all_samples: bool = False,
    max_requests: int | None = None,
    cache: str | Path | None = None,
    **model_options: Any,
) -> SuiteResult:
    """Run a suite file, or a folder of them, and return the verdicts.

    `model` is anything that `pytest --model` takes, or a loaded model with its `tokenizer`. A
    loaded model is left exactly as it was, and its responses are not cached, since it may change.

    The keywords are pytest's options without `--emdash-`. Nothing is saved unless `out` names a
    folder. `model_options` are those that say how to reach a named model, such as `endpoint`,
    `circuit` or `dtype`. A loaded model takes only `batch_size`.

    A test that breaks its bound makes `passed` false. Anything that prevents a verdict, such as a
    mistyped suite or a dead server, raises `EmdashError`.
    """
    is_named = isinstance(model, str | Path)
    options = _checked(model_options, is_named, tokenizer) | {"max_requests": max_requests}
    name = str(model) if is_named else getattr(model, "name_or_path", "") or "the loaded model"
    reads_a_file = is_named and is_recorded(backend_settings(options | {"model": name}))
    tests = {
        f"{file}::{case.name}": case
        for file in suite_files(Path(suite))
        for case in load_suite(file, is_recorded=reads_a_file)
    }
    earlier = read_baseline(Path(baseline)) if baseline else None
    folder = RunFolder(Path(out), earlier, Path(baseline) if baseline else None) if out else None
    log = RunLog(name, quick, all_samples)
    if earlier:
        is_replaced = bool(folder and folder.replaces_baseline)
        log.compare_with(earlier, str(baseline), is_replaced=is_replaced)

    cases, server_sampling = list(tests.values()), bool(options.get("server_sampling"))
    settings = RunSettings(
        quick, all_samples, server_sampling, max_requests, Path(cache) if cache else None
    )
    with ExitStack() as stack:
        if folder:
            unfinished = log.record(passed=False, finished=False)
            stack.enter_context(
                folder.claimed(unfinished, recording(name) if reads_a_file else None)
            )
        runner = Runner(_backend(model, tokenizer, options, cases), cases, settings, earlier)
        stack.push(lambda error, *_: runner.close(interrupted=error is not None))
        for test, case in tests.items():
            runner.run(case, has_failed=not log.passed)
            log.add(test, runner.take_findings())
        typed = log.options_for_the_model(options)
        run = log.record(passed=log.passed, arguments=[str(suite)], model_options=typed)
        if folder:
            folder.save(run, log, runner.backend)
    return SuiteResult(run.passed, run.results, _summary(run, folder.path if folder else None))


def _checked(options: dict[str, Any], is_named: bool, tokenizer: Any) -> dict[str, Any]:
    if is_named and tokenizer is not None:
        raise InputError(
            "A named model brings its own tokenizer. Pass one only with a loaded model."
        )
    if not is_named and tokenizer is None:
        raise InputError("A loaded model needs its tokenizer: run_suite(suite, model, tokenizer).")
    for name in options:
        if name not in _MODEL_OPTIONS:
            raise InputError(
                f"run_suite has no option '{name}'. {did_you_mean(name, _MODEL_OPTIONS)}"
            )
        if not is_named and name != "batch_size":
            hint = " To steer it, call run_suite inside `with steer(...)`." * (name == "circuit")
            raise InputError(
                f"The option '{name}' is for a named model, and this one is loaded.{hint}"
            )
    given = {
        name: str(value) if isinstance(value, Path) else value for name, value in options.items()
    }
    return given | {name: [given[name]] for name in _LISTS if isinstance(given.get(name), str)}


def _backend(model: Any, tokenizer: Any, options: dict[str, Any], cases: list[Case]) -> Backend:
    if tokenizer is not None:
        return loaded_backend(model, tokenizer, batch_size=options.get("batch_size"))
    needs_readings = any(case.test.assertion.reading for case in cases)
    given = options | {"model": str(model), "needs_readings": needs_readings}
    return open_backend(backend_settings(given))


def _summary(run: Run, folder: Path | None) -> str:
    text = StringIO()
    print_page(run_page(run, folder), Console(file=text, width=_SUMMARY_WIDTH, color_system=None))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
