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

# How one exchange with a server fails, and what the server's error says about the request.

# Under these keys a server repeats the request, which says nothing of what is wrong with it.
_ECHOES = frozenset({"input", "flagged_input", "body", "request", "messages"})
_NO_SUCH_FIELD = frozenset({"unknown_parameter", "unsupported_parameter", "extra_forbidden"})
_ABOUT_BUDGET = re.compile(r"tokens\b|(token|output)[ _](limit|budget)|context[ _]", re.IGNORECASE)
_TOO_LARGE = re.compile(r"context|too (large|long|high)|(input|prompt)s? tokens", re.IGNORECASE)
_LIMIT = re.compile(r"(?<![\w-])\d{3,7}(?![\w-])")
_LEAST_LIMIT = 512


@dataclass(frozen=True)
class ErrorBody:
    text: str = ""
    fields: frozenset[str] = frozenset()
    """The request's fields that it points at, as OpenAI's `param` or pydantic's `loc`."""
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

    def __init__(self, url: str, what: str, status: int, complaint: ErrorBody) -> None:
        super().__init__(url, what, status)
        self.complaint = complaint


class Outage(ExchangeError):
    """A fault that may pass."""

    def __init__(
        self, url: str, what: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(url, what, status)
        self.retry_after = retry_after


# From a server's reply to a response.

_FILTERS = ("filter", "safety", "refusal", "sensitive")
_ANTHROPIC_ID = "msg_"
_OPENING_CHARACTERS = 40
_BYTES_PER_TOKEN = 4
# However short the budget, this much is taken, since not every server heeds it.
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


class _Completion(BaseModel):
    readings: _Readings = Field(_Readings(), validation_alias=READINGS_KEY)
    id: Any = None
    model: str | None = None
    system_fingerprint: str | None = None
    choices: list[_Choice]
    usage: _Usage | None = None


@dataclass(frozen=True)
class ServerReply:
    response: Response
    model: str | None
    fingerprint: str | None
    interrupted: bool
    """Its fault may pass."""
    reasoned: bool
    untagged: bool
    """Its text began with reasoning that only a closing tag marked."""
    from_anthropic: bool
    fewest_tokens: float
    most_tokens: float
    """Bounds on the answer's tokens. A server's count may include reasoning that it hides."""

    @property
    def may_be_reasoning(self) -> bool:
        """Whether it was cut short before anything showed that its text is the answer."""
        response = self.response
        return response.truncated and bool(response.answer) and not (self.reasoned or self.untagged)

    def as_reasoning(self) -> "ServerReply":
        response = replace(self.response, answer="", reasoning=self.response.answer)
        return replace(self, response=response, reasoned=True, fewest_tokens=0, most_tokens=0)

    def starved(self, max_tokens: int) -> bool:
        """Whether the budget ran out before the answer had its share."""
        response = self.response
        return response.truncated and not response.fault and self.most_tokens < 0.9 * max_tokens

    def within(self, max_tokens: int) -> Response:
        """The answer cut to about its own budget, where it ran on into the reasoning's."""
        if self.fewest_tokens <= max_tokens:
            return self.response
        answer = self.response.answer
        kept = answer[: round(len(answer) * max_tokens / self.fewest_tokens)]
        return replace(self.response, answer=kept, truncated=True)


def read_reply(data: Any, request: Request, sent: dict[str, Any]) -> ServerReply:
    """Raises ValueError unless `data` has the form of a completion."""
    completion = _Completion.model_validate(data)
    choice, usage = completion.choices[0], completion.usage or _Usage()
    message = choice.message or {"content": choice.text}
    turn = read_content(message.get("content"))
    opened = request.format == "raw" and request.prompt.rstrip().endswith("<think>")
    split = split_reasoning(turn.text, starts_in_reasoning=opened)
    reasoning = reasoning_in(message) or turn.reasoning or split.reasoning
    # Reasoning that is repeated as the content is still no answer.
    answer = "" if split.answer.strip() == reasoning.strip() else split.answer
    budget = sent.get("max_tokens") or sent["max_completion_tokens"]
    reason = _finish_reason(choice, answer, used_up=(usage.completion_tokens or 0) >= budget)
    fault, interrupted = _fault(reason, message.get("refusal") or turn.refusal)
    if len(answer) > _ANSWER_CHARACTERS + _CHARACTERS_PER_TOKEN * budget:
        fault = f"the answer is over the size limit for a budget of {budget:,} tokens"
        answer = ""
    details = {
        "sent": sent,
        "model": completion.model,
        "finish_reason": choice.finish_reason,
        "usage": usage.model_dump(exclude_none=True),
    }
    truncated = reason in CUT_SHORT
    response = Response(
        answer, reasoning, truncated, usage.completion_tokens, details=details, fault=fault
    )
    if request.dial:
        dial = [round(t.dial, 4) for t in completion.readings.tokens if t.phase == "answer"]
        response = replace(response, dial=tuple(dial[: request.max_tokens]))
    return ServerReply(
        response,
        completion.model,
        completion.system_fingerprint,
        interrupted,
        bool(reasoning.strip()) or usage.answer is not None,
        _is_untagged(turn.text),
        str(completion.id).startswith(_ANTHROPIC_ID),
        *_answer_tokens(response, usage, budget),
    )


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


def _fault(reason: str, refusal: Any) -> tuple[str | None, bool]:
    """Why a reply is no answer, and whether asking again may help."""
    if refusal:
        return f"the provider refused: {str(refusal)[:200]!r}", False
    if reason in FINISHED or reason in CUT_SHORT:
        return None, False
    if any(word in reason for word in _FILTERS):
        return f"a filter stopped it (finish reason {reason[:60]!r})", False
    return f"it was interrupted (finish reason {reason[:60]!r})", True


def _answer_tokens(response: Response, usage: _Usage, budget: int) -> tuple[float, float]:
    answer = response.answer
    if not answer:
        return 0, 0
    if usage.answer is not None:
        return usage.answer, usage.answer
    spent = usage.completion_tokens or budget
    share = spent * len(answer) / (len(answer) + len(response.reasoning))
    by_length = len(answer.encode()) / _BYTES_PER_TOKEN
    # Code and digits take twice the tokens of prose, and a few words can take any number.
    return min(share, by_length), min(share, 2 * by_length + 8)
