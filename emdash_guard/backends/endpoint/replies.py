"""Reading what a server sends back: a completion, or an error."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, Field

from emdash_guard.backends.vllm.steering import READINGS_KEY
from emdash_guard.errors import BackendError
from emdash_guard.markers.reasoning import split_reasoning
from emdash_guard.model.request import Request, Response
from emdash_guard.records.conversations import read_content, reasoning_in
from emdash_guard.records.replies import CUT_SHORT, FINISHED

# Under these keys an error only repeats the request, so they say nothing about its cause.
_ECHOES = frozenset({"input", "flagged_input", "body", "request", "messages"})
_NO_SUCH_FIELD = frozenset({"unknown_parameter", "unsupported_parameter", "extra_forbidden"})
_ABOUT_BUDGET = re.compile(r"tokens\b|(token|output)[ _](limit|budget)|context[ _]", re.IGNORECASE)
_TOO_LARGE = re.compile(
    r"context|too (large|long|high)|(input|prompt)s? tokens|fewer (output )?tokens", re.IGNORECASE
)
_LIMIT = re.compile(r"(?<![\w-])\d{3,7}(?![\w-])")
_LEAST_LIMIT = 512


@dataclass(frozen=True)
class ErrorBody:
    """What a server said when it refused a request."""

    text: str = ""
    fields: frozenset[str] = frozenset()
    """The fields of the request that it names, in OpenAI's `param` or pydantic's `loc`."""
    codes: frozenset[str] = frozenset()

    @classmethod
    def read(cls, body: Any) -> "ErrorBody":
        leaves = list(_leaves(body, ""))
        return cls(
            "\n".join(text for _, text in leaves),
            frozenset(text for key, text in leaves if key in ("param", "loc")),
            frozenset(text for key, text in leaves if key in ("code", "type")),
        )

    def mentions(self, word: str) -> bool:
        return bool(re.search(rf"\b{word}\b", self.text, re.IGNORECASE))

    def blames(self, sent: dict[str, Any]) -> set[str]:
        """The sent fields that it objects to. Its text is searched only if it names no field."""
        return sent.keys() & self.fields or set(filter(self.mentions, sent))

    @property
    def no_such_field(self) -> bool:
        return bool(self.codes & _NO_SUCH_FIELD)

    @property
    def about_budget(self) -> bool:
        return bool(_ABOUT_BUDGET.search(self.text))

    def too_large(self, budget: int) -> bool:
        """Whether it says that the token budget is over a limit. No provider has a code for it."""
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
    """Every other prompt would fail too."""


class Refusal(ExchangeError):
    """The server objects to something in the request, so a retry would fail too."""

    def __init__(self, url: str, what: str, status: int, body: ErrorBody) -> None:
        super().__init__(url, what, status)
        self.body = body


class Outage(ExchangeError):
    """A failure that may be temporary, and is worth a retry."""

    def __init__(
        self, url: str, what: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(url, what, status)
        self.retry_after = retry_after


# Reading a completion.

_FILTERS = ("filter", "safety", "refusal", "sensitive")
_ANTHROPIC_ID = "msg_"
_INTERRUPTED = "it was interrupted"
UNTAGGED = "untagged_reasoning"
"""In a response's details if its text began with reasoning that only a closing tag marked."""
_OPENING_CHARACTERS = 40
_BYTES_PER_TOKEN = 4
# An answer this long is accepted under any budget, since some servers ignore the budget.
_ANSWER_CHARACTERS = 2**16
_CHARACTERS_PER_TOKEN = 64


class _Choice(BaseModel):
    message: dict[str, Any] | None = None
    text: str | None = None
    finish_reason: str | None = None
    error: Any = None


class _TokenDetails(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None

    @property
    def reasoning(self) -> int:
        return (self.completion_tokens_details or _TokenDetails()).reasoning_tokens or 0

    @property
    def answer(self) -> int | None:
        """The answer's own tokens, if the counts tell them from the reasoning's."""
        if self.completion_tokens is None:
            return None
        # Gemini and xAI leave reasoning out of completion_tokens, and OpenAI counts it in.
        counted = (self.prompt_tokens or 0) + self.completion_tokens
        in_total_only = self.prompt_tokens and (self.total_tokens or 0) > counted
        if in_total_only or self.reasoning > self.completion_tokens:
            return self.completion_tokens
        return self.completion_tokens - self.reasoning if self.reasoning else None


class _Reading(BaseModel):
    phase: str
    dial: float


class _Readings(BaseModel):
    tokens: list[_Reading] = []


class Completion(BaseModel):
    """The JSON with which a server answers."""

    readings: _Readings = Field(_Readings(), validation_alias=READINGS_KEY)
    id: Any = None
    model: str | None = None
    system_fingerprint: str | None = None
    choices: list[_Choice]
    usage: _Usage | None = None

    @property
    def is_from_anthropic(self) -> bool:
        return str(self.id).startswith(_ANTHROPIC_ID)


def read_response(completion: Completion, request: Request, sent: dict[str, Any]) -> Response:
    """The response to `request`, which went to the server with the parameters in `sent`."""
    choice, usage = completion.choices[0], completion.usage or _Usage()
    message = choice.message or {"content": choice.text}
    turn = read_content(message.get("content"))
    opened = request.format == "raw" and request.prompt.rstrip().endswith("<think>")
    split = split_reasoning(turn.text, starts_in_reasoning=opened)
    reasoning = reasoning_in(message) or turn.reasoning or split.reasoning
    # Reasoning that is repeated as the content is still no answer.
    answer = "" if split.answer.strip() == reasoning.strip() else split.answer
    budget = budget_in(sent)
    reason = _finish_reason(choice, answer, used_up=(usage.completion_tokens or 0) >= budget)
    fault = _fault(reason, message.get("refusal") or turn.refusal)
    if len(answer) > _ANSWER_CHARACTERS + _CHARACTERS_PER_TOKEN * budget:
        fault = f"the answer is over the size limit for a budget of {budget:,} tokens"
        answer = ""
    details: dict[str, Any] = {
        "sent": sent,
        "model": completion.model,
        "finish_reason": choice.finish_reason,
        "usage": usage.model_dump(exclude_none=True),
    }
    if _is_untagged(turn.text):
        details[UNTAGGED] = True
    truncated = reason in CUT_SHORT
    response = Response(
        answer, reasoning, truncated, usage.completion_tokens, details=details, fault=fault
    )
    if request.dial:
        dial = [round(t.dial, 4) for t in completion.readings.tokens if t.phase == "answer"]
        response = replace(response, dial=tuple(dial[: request.max_tokens]))
    return response


def budget_in(sent: dict[str, Any]) -> int:
    """The most tokens that a request with these parameters lets the model write."""
    return int(sent.get("max_tokens") or sent.get("max_completion_tokens", 0))


def was_interrupted(response: Response) -> bool:
    """Whether generation broke off, so that asking again may help."""
    return (response.fault or "").startswith(_INTERRUPTED)


def has_reasoned(response: Response) -> bool:
    """Whether the model reasoned first, even if the server hides the reasoning's text."""
    return bool(response.reasoning.strip()) or _usage(response).answer is not None


def answer_tokens(response: Response) -> tuple[float, float]:
    """The fewest and the most tokens that the answer can have, without the reasoning."""
    answer, usage = response.answer, _usage(response)
    if not answer:
        return 0, 0
    if usage.answer is not None:
        return usage.answer, usage.answer
    spent = usage.completion_tokens or budget_in(response.details["sent"])
    share = spent * len(answer) / (len(answer) + len(response.reasoning))
    by_length = len(answer.encode()) / _BYTES_PER_TOKEN
    # Code and digits take twice the tokens of prose, and a few words can take any number.
    return min(share, by_length), min(share, 2 * by_length + 8)


def _usage(response: Response) -> _Usage:
    return _Usage.model_validate(response.details["usage"])


def _is_untagged(text: str) -> bool:
    """Whether the text has reasoning that would pass for an answer if it were cut short."""
    reasoning = split_reasoning(text).reasoning
    return bool(reasoning) and text.lstrip().startswith(reasoning[:_OPENING_CHARACTERS])


def _finish_reason(choice: _Choice, answer: str, used_up: bool) -> str:
    if choice.error:
        return "error"
    if choice.finish_reason:
        return choice.finish_reason.strip().casefold()
    if used_up:
        return "length"
    # Some servers never give a reason. Others leave it null when generation breaks off.
    broke_off = "finish_reason" in choice.model_fields_set and answer.rstrip()[-1:].isalnum()
    return "null" if broke_off or (choice.message is None and choice.text is None) else "stop"


def _fault(reason: str, refusal: Any) -> str | None:
    """Why a response does not count as an answer, if it does not."""
    if refusal:
        return f"the provider refused: {str(refusal)[:200]!r}"
    if reason in FINISHED or reason in CUT_SHORT:
        return None
    if any(word in reason for word in _FILTERS):
        return f"a filter stopped it (finish reason {reason[:60]!r})"
    return f"{_INTERRUPTED} (finish reason {reason[:60]!r})"
