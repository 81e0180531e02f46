"""The `emdash` fixture."""

from collections.abc import Sequence
from typing import Any

import pytest

from emdash_guard import api
from emdash_guard.errors import InputError
from emdash_guard.gate.cases import Case, Resolver
from emdash_guard.gate.result import Result
from emdash_guard.gate.schema import Decoding, Suite, SuiteSettings
from pytest_emdash.session import model_is_recorded, session_of


class Emdash:
    """The model under test, with the gate's cache and measures."""

    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._session = session_of(item)

    def check(self, **test: Any) -> list[Result]:
        """Run a test written with a suite's keys. It fails, and is reported, as a suite's would."""
        return [self._session.check(self._item, case) for case in self._cases(test)]

    def generate(self, prompts: str | Sequence[Any], **keys: Any) -> list[str]:
        """Each prompt's answers, in order. `keys` are a suite's settings and a decoding's keys."""
        sampling = {key: keys.pop(key) for key in Decoding.model_fields.keys() & keys}
        SuiteSettings.model_validate(keys)
        if sampling and "decoding" in keys:
            raise InputError(f"Give `{min(sampling)}` inside `decoding`, or leave `decoding` out.")
        test = {
            "prompts": [prompts] if isinstance(prompts, str) else list(prompts),
            "decoding": {"given": {"temperature": 0, "samples": 1} | sampling},
            # A case needs an assertion. This one is never judged.
            "rate": {"max": 0},
        }
        cases = self._cases(test | keys)
        return [answer for case in cases for answer in self._session.answers(self._item, case)]

    def _cases(self, test: dict[str, Any]) -> list[Case]:
        suite: dict[str, Any] = {
            key: test.pop(key) for key in ("markers", "markers_file") if key in test
        }
        suite["tests"] = [{"name": self._item.name, **test}]
        return Resolver(
            Suite.model_validate(suite),
            self._item.path,
            lambda _, message: InputError(message),
            model_is_recorded(self._item.config),
        ).cases()

    count = staticmethod(api.count)
    rate = staticmethod(api.rate)
    share = staticmethod(api.share)
