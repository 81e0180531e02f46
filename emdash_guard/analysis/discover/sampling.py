"""Asking a model for the answers to diagnose.

The requests are made from the settings of the suite that `discover` may write. So that suite asks
for exactly the same responses, and finds them in the cache.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from emdash_guard import shipped
from emdash_guard.analysis.compare.sides import has_chat_template
from emdash_guard.analysis.discover.corpus import PromptAndAnswer
from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.generate import ResponseGenerator
from emdash_guard.backends.select import open_backend
from emdash_guard.errors import InputError
from emdash_guard.gate.answers import is_right
from emdash_guard.gate.cases import SUFFIX, Case, Resolver
from emdash_guard.gate.runner import RunSettings
from emdash_guard.gate.schema import Suite
from emdash_guard.model import progress
from emdash_guard.model.request import DEFAULT_SAMPLING, Effort, Request, Response
from emdash_guard.records.prompts import Prompt, read_prompts

MAX_TOKENS = 1024
MAX_TOKENS_ON_A_CPU = 384

_SAMPLED = {
    "temperature": DEFAULT_SAMPLING.temperature,
    "top_p": DEFAULT_SAMPLING.top_p,
    "samples": 1,
}
# Each shipped file, the tags or categories to take from it (all if None), and how many prompts of
# each category. That makes 80, which a small model can answer in one batch on a CPU.
_MIX: tuple[tuple[str, set[str] | None, int], ...] = (
    ("general.yaml", None, 4),
    ("conversational.yaml", None, 2),
    ("dash-prone.yaml", {"punchy", "dramatic_fiction"}, 2),
    ("essays.yaml", {"remote_work", "healthcare", "privacy", "education"}, 1),
)


def shipped_prompts() -> list[Prompt]:
    """English prompts of every kind, from a text for a friend to a technical question."""
    chosen = []
    for name, labels, each in _MIX:
        categories = defaultdict(list)
        for prompt in read_prompts(shipped.SUITES / "prompts" / name):
            if "en" in prompt.labels and (labels is None or labels & prompt.labels):
                categories[prompt.category].append(prompt)
        for prompts in categories.values():
            chosen += prompts[:: len(prompts) // each][:each]
    return chosen


@dataclass(frozen=True)
class Questions:
    """What a model is asked, and how."""

    prompts: Sequence[Prompt]
    system: str | None = None
    max_tokens: int = MAX_TOKENS
    reasoning_effort: Effort | None = None
    reasoning_tokens: int | None = None
    is_raw: bool = False

    def settings(self) -> dict[str, Any]:
        """As the keys of a suite."""
        distinct = {prompt.turns: prompt for prompt in self.prompts}.values()
        kept = {"prompt", "messages", "category"}
        keys = {
            "format": "raw" if self.is_raw else None,
            "system": self.system,
            "reasoning_effort": self.reasoning_effort,
            "reasoning_tokens": self.reasoning_tokens,
            "max_tokens": self.max_tokens,
            "decoding": {"sampled": _SAMPLED},
            "prompts": [
                prompt.model_dump(mode="json", include=kept, exclude_none=True)
                for prompt in distinct
            ],
        }
        return {key: value for key, value in keys.items() if value}

    def sanity_test(self) -> dict[str, Any]:
        """The shipped sanity test, with its questions. It takes its decoding from `settings`."""
        suite = yaml.safe_load((shipped.SUITES / f"sanity{SUFFIX}").read_bytes())
        test: dict[str, Any] = suite["tests"][0]
        # A system prompt may rightly tell the model to refuse a quiz.
        return test | {
            **({"system": None} if self.system else {}),
            "max_tokens": suite["max_tokens"],
            "prompts": yaml.safe_load((shipped.SUITES / suite["prompts"]).read_bytes()),
        }

    def cases(self) -> list[Case]:
        """A test of the prompts, and the sanity test."""
        tests = [{"name": "any habit", "rate": {"max": 1}}, self.sanity_test()]
        suite = Suite.model_validate(self.settings() | {"tests": tests})
        return Resolver(suite, Path(), lambda _, problem: InputError(problem), False).cases()


@dataclass(frozen=True)
class Sanity:
    """How the model did on the easy questions of the sanity test."""

    right: int
    asked: int
    passed: bool


@dataclass(frozen=True)
class Sampled:
    answers: Sequence[PromptAndAnswer]
    """The answer of a failed request is blank."""
    sanity: Sanity
    first_fault: str | None


class LiveModel:
    """A model to ask. Making one loads no weights and contacts no server."""

    def __init__(self, settings: BackendSettings, cache: Path | None) -> None:
        self.backend = open_backend(settings)
        self._settings = settings
        self._run = RunSettings(server_sampling=settings.server_sampling, cache=cache)
        described = self.backend.describe()
        self.endpoint: str | None = described.get("endpoint")
        """The server's address without any password, if the model is on a server."""
        self.usual_max_tokens = (
            MAX_TOKENS_ON_A_CPU if described.get("device") == "cpu" else MAX_TOKENS
        )

    @property
    def chats(self) -> bool:
        return self.endpoint is not None or has_chat_template(self._settings)

    @property
    def reasons(self) -> bool:
        """Whether a local model's chat template has a setting for reasoning."""
        self.backend.identity()  # This reads the template.
        return bool(self.backend.describe().get("reasoning_switch"))

    def requests(self, questions: Questions) -> list[Request]:
        """One for each prompt, without the sanity test."""
        return list(self._run.applied_to(questions.cases()[0]).requests(1))

    def ask(self, questions: Questions) -> Sampled:
        sanity = self._run.applied_to(questions.cases()[1])
        asked, quiz = self.requests(questions), list(sanity.requests(1))
        with closing(ResponseGenerator(self.backend, self._run.cache)) as generator:
            missing = generator.unknown([*asked, *quiz])
            progress.announce(self._plan(len(asked), len(quiz), missing))
            # Asked apart, the short answers do not split the long ones into two slow batches.
            outcome = _sanity(sanity, generator.respond(quiz, partial(_show, "easy questions")))
            responses = generator.respond(asked, partial(_show, "prompts"))
        faults = (response.fault for response in responses)
        return Sampled(answers_of(asked, responses), outcome, next(filter(None, faults), None))

    def _plan(self, prompts: int, quiz: int, missing: Sequence[Request]) -> str:
        plan = f"Asking {prompts:,} prompts, and {quiz} easy questions to see that the model works."
        if cached := prompts + quiz - len(missing):
            plan += f" {cached:,} of the answers are in the cache."
        if self.endpoint and missing:
            most = self.backend.most_spent_on(missing)
            plan += (
                f" This sends {len(missing):,} requests to {self.endpoint}. With retries, it is at "
                f"most {most.requests:,} requests and {most.tokens:,} written tokens."
            )
        return plan


def answers_of(requests: Sequence[Request], responses: Sequence[Response]) -> list[PromptAndAnswer]:
    return [
        (request.prompt, "" if response.fault else response.answer, response.truncated)
        for request, response in zip(requests, responses, strict=True)
    ]


def _show(what: str, done: int, total: int) -> None:
    progress.update(f"Answered {done:,} of {total:,} {what}")


def _sanity(case: Case, responses: Sequence[Response]) -> Sanity:
    assert case.test.answers
    right = sum(
        is_right(prompt.expected, response.answer, prompt.text)
        for prompt, response in zip(case.groups[0].prompts, responses, strict=True)
        if prompt.expected and not response.fault
    )
    return Sanity(right, len(responses), right / len(responses) >= (case.test.answers.min or 0))
