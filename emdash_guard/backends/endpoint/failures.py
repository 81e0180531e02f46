"""How one exchange with a server fails, and what the server's error says about the request."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from emdash_guard.errors import BackendError

# Under these keys a server repeats the request, which says nothing of what is wrong with it.
_ECHOES = frozenset({"input", "flagged_input", "body", "request", "messages"})
_NO_SUCH_FIELD = frozenset({"unknown_parameter", "unsupported_parameter", "extra_forbidden"})
_ABOUT_BUDGET = re.compile(r"tokens\b|(token|output)[ _](limit|budget)|context[ _]", re.IGNORECASE)
_TOO_LARGE = re.compile(r"context|too (large|long|high)|(input|prompt)s? tokens", re.IGNORECASE)
_LIMIT = re.compile(r"(?<![\w-])\d{3,7}(?![\w-])")
_LEAST_LIMIT = 512


@dataclass(frozen=True)
class Complaint:
    text: str = ""
    fields: frozenset[str] = frozenset()
    """The request's fields that it points at, as OpenAI's `param` or pydantic's `loc`."""
    codes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, body: Any) -> "Complaint":
        leaves = list(_leaves(body, ""))
        return cls(
            "\n".join(text for _, text in leaves),
            frozenset(text for key, text in leaves if key in ("param", "loc")),
            frozenset(text for key, text in leaves if key in ("code", "type")),
        )

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"\b{word}\b", self.text, re.IGNORECASE))

    def blames(self, sent: dict[str, Any]) -> set[str]:
        """The wording counts only where the structure names no field."""
        return sent.keys() & self.fields or set(filter(self.mentions, sent))

    @property
    def no_such_field(self) -> bool:
        return bool(self.codes & _NO_SUCH_FIELD)

    @property
    def about_budget(self) -> bool:
        return bool(_ABOUT_BUDGET.search(self.text))

    def too_large(self, budget: int) -> bool:
        """Whether the budget was over a limit, and not used up. No provider has a code for it."""
        limits = map(int, _LIMIT.findall(self.text))
        over = any(_LEAST_LIMIT <= limit < budget for limit in limits)
        return self.about_budget and (over or bool(_TOO_LARGE.search(self.text)))


def _leaves(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            if name not in _ECHOES:
                yield from _leaves(item, name)


class ExchangeError(BackendError):
    """One request failed. The trouble may lie with its prompt, or with every prompt."""

    def __init__(self, url: str, what: str, status: int | None = None) -> None:
        super().__init__(f"The server at {url} {what}")
        self.what = what
        self.status = status
        """None where no reply came."""


class FatalError(ExchangeError):
    """No prompt would fare better."""


class Refusal(ExchangeError):
    """The server objects to something in the request, so the same again would fail again."""

    def __init__(self, url: str, what: str, status: int, complaint: Complaint) -> None:
        super().__init__(url, what, status)
        self.complaint = complaint


class Outage(ExchangeError):
    """A fault that may pass."""

    def __init__(
        self, url: str, what: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(url, what, status)
        self.retry_after = retry_after
