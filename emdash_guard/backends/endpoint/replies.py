"""From a server's reply to a response."""

import re
from dataclasses import dataclass, replace
from typing import Any

from pydantic import BaseModel, Field

from emdash_guard.markers.mojibake import garbled
from emdash_guard.markers.reasoning import split_reasoning
from emdash_guard.model.exchange import Request, Response

_LOST_BETWEEN_WORDS = re.compile("[A-Za-z]{2} ?\ufffd{1,3} ?[A-Za-z]{2}")


class _Message(BaseModel):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _Choice(BaseModel):
    message: _Message | None = None
    text: str | None = None
    finish_reason: str | None = None


class _TokenDetails(BaseModel):
    reasoning_tokens: int | None = None


class _Usage(BaseModel):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    completion_tokens_details: _TokenDetails | None = None


class _Completion(BaseModel):
    model: str | None = None
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


@dataclass(frozen=True)
class Reply:
    response: Response
    model: str | None
    answer_tokens: float
    """An estimate, where the server does not count reasoning apart."""

    def starved(self, max_tokens: int) -> bool:
        """Whether reasoning took tokens that the answer needed."""
        return self.response.truncated and self.answer_tokens < 0.9 * max_tokens

    def within(self, max_tokens: int) -> Response:
        """The answer cut to about its own budget, where it ran on into the reasoning's."""
        if self.answer_tokens <= max_tokens:
            return self.response
        answer = self.response.answer
        kept = answer[: round(len(answer) * max_tokens / self.answer_tokens)]
        return replace(self.response, answer=kept, truncated=True)


def read_reply(raw: bytes, request: Request, sent: dict[str, Any]) -> Reply:
    """Raises ValueError unless `raw` is a finished completion in UTF-8 JSON."""
    completion = _Completion.model_validate_json(raw)
    choice, usage = completion.choices[0], completion.usage or _Usage()
    textless = choice.message is None and choice.text is None
    if textless or choice.finish_reason in ("abort", "error"):
        raise ValueError("no finished text")
    message = choice.message or _Message(content=choice.text)
    opened = request.format == "raw" and request.prompt.rstrip().endswith("<think>")
    split = split_reasoning(message.content or "", starts_in_reasoning=opened)
    reasoning = message.reasoning or message.reasoning_content or split.reasoning
    # Reasoning that is repeated as the content is still no answer.
    answer = "" if split.answer.strip() == reasoning.strip() else split.answer
    details = {
        "sent": sent,
        "model": completion.model,
        "finish_reason": choice.finish_reason,
        "usage": usage.model_dump(exclude_none=True),
    }
    truncated = choice.finish_reason == "length"
    response = Response(answer, reasoning, truncated, usage.completion_tokens, details=details)
    budget = sent.get("max_tokens") or sent["max_completion_tokens"]
    return Reply(response, completion.model, _answer_tokens(response, usage, budget))


def hidden_marks(answer: str) -> str | None:
    """The sign, if any, that wrong decoding hides this answer's marks from the counters.

    A model may sample a broken character by itself, and Maltese has the letters Ġ and Ċ. So U+FFFD
    counts only where a dash would stand, and those letters only in text that has no spaces.
    """
    if not _LOST_BETWEEN_WORDS.search(answer):
        answer = answer.replace("\ufffd", "")
    if " " in answer.strip():
        answer = answer.replace("Ġ", "").replace("Ċ", "")
    return garbled(answer)


def _answer_tokens(response: Response, usage: _Usage, budget: int) -> float:
    spent = budget if response.truncated else min(usage.completion_tokens or 0, budget)
    if (details := usage.completion_tokens_details) and details.reasoning_tokens:
        return spent - details.reasoning_tokens
    return spent * len(response.answer) / max(1, len(response.answer) + len(response.reasoning))
