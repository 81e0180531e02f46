"""The `emdash` fixture."""

from collections.abc import Sequence
from typing import Any

import pytest

from emdash_guard import api
from emdash_guard.errors import InputError
from emdash_guard.files.prompts import Prompt
from emdash_guard.gate.case import make_request
from emdash_guard.gate.loading import Resolver, require_fit_for_format
from emdash_guard.gate.result import Result
from emdash_guard.gate.schema import Decoding, Settings, Suite
from pytest_emdash.gate import gate_of


class Emdash:
    """The model under test, with the gate's cache and measures."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._gate = gate_of(item)

    def check(self, **test: Any) -> list[Result]:
        """Run a test written with a suite's keys. It fails, and is reported, as a suite's would."""
        suite = {"markers": test.pop("markers", {}), "tests": [{"name": self._item.name, **test}]}
        resolver = Resolver(
            Suite.model_validate(suite), self._item.path, lambda _, message: InputError(message)
        )
        return [self._gate.check(self._item, case) for case in resolver.cases()]

    def generate(self, prompts: str | Sequence[Any], **keys: Any) -> list[str]:
        """Each prompt's answers, in order. `keys` are a suite's settings and a decoding's keys."""
        sampling = {key: keys.pop(key) for key in Decoding.model_fields.keys() & keys}
        decoding = Decoding.model_validate({"temperature": 0, "samples": 1} | sampling)
        settings = Settings.model_validate(keys)
        listed = [
            Prompt.model_validate(p) for p in ([prompts] if isinstance(prompts, str) else prompts)
        ]
        require_fit_for_format(settings, listed)
        requests = [
            make_request(settings, decoding, prompt, sample)
            for prompt in listed
            for sample in range(decoding.rounds[0])
        ]
        answers = [response.answer for response in self._gate.respond(self._item, requests)]
        blank = sum(not answer.strip() for answer in answers)
        if blank == len(answers) or blank / len(answers) > settings.max_unanswered:
            pytest.fail(f"No evidence: {blank} of {len(answers)} responses hold no answer.")
        return answers

    count = staticmethod(api.count)
    rate = staticmethod(api.rate)
    share = staticmethod(api.share)
