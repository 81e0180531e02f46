"""A run's folder: `run.json` holds the verdicts, and `responses.jsonl` what they rest on."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from emdash_guard import __version__
from emdash_guard.backends.base import Backend, Spending
from emdash_guard.backends.recorded import RecordedBackend, RecordedRow
from emdash_guard.config.markers import read_markers
from emdash_guard.config.problems import first_problem
from emdash_guard.errors import InputError
from emdash_guard.gate.changes import Changes, changes_between
from emdash_guard.gate.result import Example, Result, Stored
from emdash_guard.markers.built_in import with_built_in
from emdash_guard.markers.document import Document
from emdash_guard.markers.marker import Marker
from emdash_guard.model.digests import digest
from emdash_guard.model.request import Request, Response
from emdash_guard.records.json_formats import read_json_lines
from emdash_guard.records.prompts import LABELS
from emdash_guard.records.record import Record
from emdash_guard.records.responses import MARKERS_FILE, RESPONSES_FILE, RUN_FILE

VERSION = 1
RUNS_FOLDER = Path("emdash-runs")
KEPT_BASELINE_FILE = "previous-run.json"
# A run's record keeps these options. It leaves out api_key_env, where someone may type the key
# itself, and trust_remote_code, which must be given again each time.
_FOR_THE_MODEL = (
    *("backend", "device", "dtype", "batch_size", "served_as", "server_sampling"),
    *("circuit", "other_weights", "guard", "words", "markers", "marker"),
)


class BaselineUsed(Stored):
    path: str
    model: str
    started: datetime
    unused: int
    """How many of its tests this run did not have."""
    kept: bool = False
    """This run was written over it, and it lies beside this one as `previous-run.json`."""
    all_samples: bool = False
    model_options: list[str] = Field(default_factory=list)
    new_habits: list[str] = Field(default_factory=list)
    """What this run overuses against it, and no test counts, in sentences."""
    examples: dict[str, Example] = Field(default_factory=dict)
    """By failed test, its answer to the prompt of that test's worst example."""
    backend: dict[str, Any] = Field(default_factory=dict)
    changes: Changes | None = None
    """None in the records of earlier releases."""


class Run(Stored):
    format: int = VERSION
    emdash_guard: str = __version__
    started: datetime
    model: str
    backend: dict[str, Any]
    quick: bool
    passed: bool
    """Every verdict passed, and so did the whole pytest run."""
    generated: int
    reused: int
    results: dict[str, Result]
    """By pytest's id for the test."""
    errors: dict[str, str]
    """Tests that ended without a verdict, and why."""
    baseline: BaselineUsed | None = None
    finished: bool = True
    """False in the record that a run leaves while it is under way."""
    saved: bool = True
    """False if its tests passed and its folder could not be written whole."""
    partial: str | None = None
    """Which of the gate's tests did not run."""
    all_samples: bool = False
    spent: Spending | None = None
    arguments: list[str] = Field(default_factory=list)
    """The arguments of pytest that chose its tests."""
    model_options: list[str] = Field(default_factory=list)
    """The options that said how to reach, load and steer the model."""

    def unsaved(self) -> "Run":
        """This run after its folder could not be written whole. A pass is then no verdict."""
        return self.model_copy(update={"passed": False, "saved": False}) if self.passed else self

    @property
    def selection(self) -> list[str]:
        """Arguments that choose them again. A run of the first release names only its files."""
        return self.arguments or list(dict.fromkeys(key.partition("::")[0] for key in self.results))

    @property
    def has_weights(self) -> bool:
        return self.backend.get("backend") in ("transformers", "vllm")


class Findings(BaseModel):
    """What one test adds to a run. It is plain data, so that it can cross between processes."""

    results: list[Result] = []
    """A Python test may run several checks."""
    rows: list[dict[str, Any]] = []
    judged: str = ""
    """For each reply of a file that is judged whole, "1" if this test judged it and "0" if not.
    Those replies may be too many to carry, so they are copied from the file when the run is saved.
    """
    error: str | None = None
    markers: str | None = None
    """The run's own markers so far, as a markers file, if this test added one."""
    backend: dict[str, Any] = {}
    generated: int = 0
    reused: int = 0
    spent: Spending | None = None
    """This and the two counts are for the whole run so far."""

    def add_judged(self, numbers: Collection[int]) -> None:
        flags = bytearray(self.judged.ljust(max(numbers) + 1, "0").encode())
        for number in numbers:
            flags[number] = ord("1")
        self.judged = flags.decode()

    def as_json(self) -> str:
        # The standard encoder takes half a surrogate pair, which an answer that was cut may hold.
        data = vars(self) | {"results": [result.model_dump_json() for result in self.results]}
        return json.dumps(data | {"spent": self.spent and asdict(self.spent)})

    @classmethod
    def from_json(cls, text: str) -> "Findings":
        data = json.loads(text)
        results = [Result.model_validate_json(result) for result in data["results"]]
        spent = data["spent"] and Spending(**data["spent"])
        return cls.model_construct(**data | {"results": results, "spent": spent})


class RunLog:
    """The findings of a run's tests so far, from which its record and its rows are made."""

    def __init__(self, model: str, quick: bool = False, all_samples: bool = False) -> None:
        self.started = datetime.now(UTC)
        self.results: dict[str, Result] = {}
        self.judged: dict[str, str] = {}
        self.markers: str | None = None
        self.has_findings = False
        self._facts: dict[str, Any] = {"model": model, "quick": quick, "all_samples": all_samples}
        self._errors: dict[str, str] = {}
        self._rows: dict[str, dict[str, Any]] = {}
        self._latest = Findings()
        self._baseline: tuple[Run, str, bool] | None = None

    @property
    def passed(self) -> bool:
        return all(result.passed for result in self.results.values()) and not self._errors

    @property
    def has_rows(self) -> bool:
        return bool(self._rows or self.judged)

    @property
    def backend(self) -> dict[str, Any]:
        return self._latest.backend

    def compare_with(self, baseline: Run, path: str, *, is_replaced: bool) -> None:
        self._baseline = baseline, path, is_replaced

    def add(self, test: str, findings: Findings) -> None:
        self._latest, self.has_findings = findings, True
        for number, result in enumerate(findings.results, start=1):
            self.results[test if number == 1 else f"{test}#{number}"] = result
        self.markers = findings.markers or self.markers
        if findings.error:
            self._errors[test] = findings.error
        if findings.judged:
            self.judged[test] = findings.judged
        for row in findings.rows:
            self._rows.setdefault(row["id"], row | {"tests": []})["tests"].append(test)

    def record(self, **outcome: Any) -> Run:
        """`outcome` has `passed`, and any other field of a Run that only the caller knows."""
        latest = self._latest
        return Run(
            started=self.started,
            backend=latest.backend,
            generated=latest.generated,
            reused=latest.reused,
            spent=latest.spent,
            results=self.results,
            errors=self._errors,
            baseline=self._baseline and self._baseline_used(*self._baseline),
            **self._facts | outcome,
        )

    def options_for_the_model(self, options: Mapping[str, Any]) -> list[str]:
        """pytest's options that ask the model again as this run did."""
        # The backend's own address holds no password.
        given = {"endpoint": self.backend.get("endpoint")}
        given |= {name.replace("_", "-"): options.get(name) for name in _FOR_THE_MODEL}
        return [
            f"--emdash-{name}" if each is True else f"--emdash-{name}={each}"
            for name, values in given.items()
            for each in (values if isinstance(values, list | tuple) else [values])
            if each
        ]

    def rows(self, backend: Backend | None) -> Iterator[dict[str, Any]]:
        """The lines of `responses.jsonl`. `backend` is needed if a file was judged whole."""
        yield from self._rows.values()
        if self.judged:
            assert isinstance(backend, RecordedBackend)
            for reply in backend.replies():
                at = slice(reply.number, reply.number + 1)
                if tests := [test for test, flags in self.judged.items() if flags[at] == "1"]:
                    yield _logged_row(reply) | {"tests": tests}

    def _baseline_used(self, baseline: Run, path: str, is_replaced: bool) -> BaselineUsed:
        ran = {(r.suite, r.test, r.decoding) for r in self.results.values()}
        stored = {(r.suite, r.test, r.decoding) for r in baseline.results.values()}
        return BaselineUsed(
            path=path,
            model=baseline.model,
            started=baseline.started,
            unused=len(stored - ran),
            kept=is_replaced,
            all_samples=baseline.all_samples,
            model_options=baseline.model_options,
            backend=baseline.backend,
            changes=changes_between(baseline.results.values(), self.results.values()),
        )


def response_row(request: Request, response: Response) -> dict[str, Any]:
    """A line of `responses.jsonl`. The recorded backend can replay it."""
    asked = {key: value for key, value in request.as_data().items() if value or key != "replay"}
    return {
        "id": digest(asked)[:16],
        "prompt": request.prompt,
        "response": response.answer,
        **asked,
        **{key: value for key, value in response.as_data().items() if key != "answer"},
    }


def _logged_row(reply: RecordedRow) -> dict[str, Any]:
    """A line of `responses.jsonl` for a reply that no test asked for, with what its row stated."""
    prompt, response = reply.prompt, reply.response
    stated = {
        **reply.stated.model_dump(),
        **prompt.model_dump(include=set(LABELS)),
        **response.as_data(),
        "reasoning_effort": reply.effort,
        "expected_answer": prompt.expected and prompt.expected.as_typed(),
        "answer": None,
    }
    return {
        "id": f"{reply.number:016x}",
        "prompt": prompt.text,
        "response": response.answer,
        "messages": [turn.as_data() for turn in prompt.turns],
        **{key: value for key, value in stated.items() if value not in (None, ())},
    }


def run_file(path: Path) -> Path:
    return path / RUN_FILE if path.is_dir() else path


def read_run(path: Path) -> Run:
    """Read a run folder, or its `run.json` alone."""
    file = run_file(path)
    try:
        stored = json.loads(file.read_bytes())
        if isinstance(stored, dict) and stored.get("format") in range(VERSION + 1, 1000):
            raise InputError(f"{file} has run format {stored['format']}. Upgrade emdash-guard.")
        return Run.model_validate(stored)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}. Give a run folder.") from error
    except (ValueError, RecursionError) as error:
        cause = first_problem(error) if isinstance(error, ValidationError) else error
        raise InputError(f"{file} is damaged, or is not an emdash-guard run ({cause}).") from error


# Reading a run's folder back whole.

_REQUEST = TypeAdapter(Request)
_ANSWER = TypeAdapter(tuple[str, list[str]])


@dataclass(frozen=True)
class OpenedRun:
    run: Run
    responses: dict[str, list[tuple[Request, str]]]
    """Those with an answer, under the keys of `run.results`."""
    markers: dict[str, Marker]
    """The built-in ones, and the run's own."""


def open_run(path: Path) -> OpenedRun:
    run, folder = read_run(path), run_file(path).parent
    rows: dict[str, list[tuple[Request, str]]] = defaultdict(list)
    for record in read_json_lines(folder / RESPONSES_FILE):
        request, answer, users = _row(record)
        for test in users if answer.strip() and not record.get("fault") else ():
            rows[test].append((request, answer))
    # A Python test's later checks are numbered after a '#', and share its responses.
    responses = {key: rows.get(key) or rows.get(key.rpartition("#")[0], []) for key in run.results}
    return OpenedRun(run, responses, _markers(folder))


def earlier_answers(run: Run, folder: Path, baseline: Path) -> dict[str, Example]:
    """By failed test, what the run in `baseline` answered to the prompt of its worst example."""
    earlier, markers, found = open_run(baseline), _markers(folder), {}
    named = {(r.suite, r.test, r.decoding): key for key, r in earlier.run.results.items()}
    for key, result in run.results.items():
        rows = earlier.responses.get(
            named.get((result.suite, result.test, result.decoding), ""), []
        )
        marker = markers.get(result.marker)
        for worst in result.worst[: not result.passed]:
            # Show its first answer. Choosing its cleanest would flatter it.
            if marker and (answer := next((a for r, a in rows if r.prompt == worst.prompt), None)):
                spans = Document(answer, result.counting).spans(marker)
                found[key] = Example(
                    group=worst.group, prompt=worst.prompt, answer=answer, spans=spans
                )
    return found


def _markers(folder: Path) -> dict[str, Marker]:
    file = folder / MARKERS_FILE
    return with_built_in(read_markers(file) if file.is_file() else {})


def _row(record: Record) -> tuple[Request, str, list[str]]:
    try:
        request = _REQUEST.validate_python({**record.fields, "dial": None})
        answer, tests = _ANSWER.validate_python((record.get("response"), record.get("tests")))
    except ValidationError as error:
        raise record.error("this is not a response as a gate run writes it.") from error
    if not any(message.role == "user" for message in request.messages):
        raise record.error("this response has no prompt.")
    return request, answer, tests
