"""A run folder: `run.json` holds the verdicts, and `responses.jsonl` what they rest on."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from emdash_guard import __version__
from emdash_guard.backends.base import Spending
from emdash_guard.backends.recorded import RecordedReply
from emdash_guard.errors import InputError
from emdash_guard.files.problems import first_problem
from emdash_guard.files.prompts import LABELS
from emdash_guard.files.responses import RUN_FILE
from emdash_guard.gate.result import Example, Result, Stored
from emdash_guard.model.digests import digest
from emdash_guard.model.exchange import Request, Response

VERSION = 1
KEPT_BASELINE_FILE = "previous-run.json"


class BaselineUsed(Stored):
    path: str
    model: str
    started: datetime
    unused: int
    """Its tests that this run did not have."""
    kept: bool = False
    """This run was written over it, and it lies beside this one as `previous-run.json`."""
    all_samples: bool = False
    model_options: list[str] = Field(default_factory=list)
    new_habits: list[str] = Field(default_factory=list)
    """What this run overuses against it, and no test counts, in sentences."""
    examples: dict[str, Example] = Field(default_factory=dict)
    """By failed test, its answer to the prompt of that test's worst example."""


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
    """Those of pytest that chose its tests."""
    model_options: list[str] = Field(default_factory=list)
    """Those that said how to reach, load and steer the model."""

    @property
    def selection(self) -> list[str]:
        """Arguments that choose them again. A run of the first release names only its files."""
        return self.arguments or list(dict.fromkeys(key.partition("::")[0] for key in self.results))

    @property
    def has_weights(self) -> bool:
        return self.backend.get("backend") in ("transformers", "vllm")


def response_row(request: Request, response: Response) -> dict[str, Any]:
    """A line of `responses.jsonl`. The recorded backend can replay it."""
    asked = request.as_data()
    return {
        "id": digest(asked)[:16],
        "prompt": request.prompt,
        "response": response.answer,
        **asked,
        **{key: value for key, value in vars(response).items() if key != "answer"},
    }


def logged_row(reply: RecordedReply) -> dict[str, Any]:
    """A line of `responses.jsonl` for a reply that no test asked for, with what its row stated."""
    prompt, response = reply.prompt, reply.response
    stated = {
        **reply.stated.model_dump(),
        **prompt.model_dump(include=set(LABELS)),
        **vars(response),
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
