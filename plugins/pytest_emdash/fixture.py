"""The `emdash` fixture."""

from collections.abc import Sequence
from typing import Any

import pytest

from emdash_guard.errors import InputError
from emdash_guard.files.prompts import Prompt
from emdash_guard.runs.result import Result
from emdash_guard.stats import intervals
from emdash_guard.stats.tally import Tally
from emdash_guard.suite.case import make_request
from emdash_guard.suite.decoding import Decoding
from emdash_guard.suite.evidence import is_answer
from emdash_guard.suite.loading import Resolver, find_marker, require_fit_for_format
from emdash_guard.suite.schema import Settings, Suite
from emdash_guard.text.document import Counting, Document, Unit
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

    def count(self, text: str, marker: str = "em_dash", counting: Counting = "prose") -> int:
        """The marks in one text."""
        return Document(text, counting).count(find_marker(marker))

    def rate(
        self,
        answers: Sequence[str],
        marker: str = "em_dash",
        per: Unit = "chars",
        counting: Counting = "prose",
    ) -> float:
        """Marks per 1,000 units, pooled over the answers."""
        return intervals.rate(_tally(answers, marker, per, counting), None).value

    def share(
        self, answers: Sequence[str], marker: str = "em_dash", counting: Counting = "prose"
    ) -> float:
        """The share of answers with at least one mark."""
        return intervals.share(_tally(answers, marker, "chars", counting), None).value


def _tally(answers: Sequence[str], name: str, per: Unit, counting: Counting) -> Tally:
    marker = find_marker(name)
    texts = [answers] if isinstance(answers, str) else answers
    documents = [d for text in texts if is_answer(d := Document(text, counting), marker)]
    if not documents:
        pytest.fail("No evidence: there is no answer to measure.")
    marks, sizes = [d.count(marker) for d in documents], [d.size(per) for d in documents]
    return Tally.of(marks, sizes, range(len(documents)))
