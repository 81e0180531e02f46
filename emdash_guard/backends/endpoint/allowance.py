"""Room for reasoning. A server has one budget for it and the answer, and cannot cut it short."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from emdash_guard.backends.endpoint.failures import Refusal
from emdash_guard.backends.endpoint.replies import ServerReply
from emdash_guard.model.digests import digest
from emdash_guard.model.exchange import Request, Response

Ask = Callable[[int], Awaitable[ServerReply]]
"""Sends the request with this budget."""

_STEP = 4
_DEFAULT_MODE = (1024, 16384)
_SMALLEST = 64


class Allowances:
    """Learns how many tokens beyond the answer's each reasoning mode needs."""

    def __init__(self) -> None:
        self._learnt: dict[str, int] = {}

    async def answer(self, request: Request, ask: Ask, *, expects_reasoning: bool) -> Response:
        mode = digest(
            [
                request.format,
                request.reasoning_effort,
                request.reasoning_tokens,
                request.template_args,
            ]
        )
        least, most = _range(request)
        first = allowance = self._learnt.get(mode, least if expects_reasoning else 0)
        too_small, earlier = 0, None
        while True:
            try:
                reply, given = await _within_limit(ask, request.max_tokens, allowance, too_small)
            except Refusal as refusal:
                complaint, budget = refusal.complaint, request.max_tokens + allowance
                if allowance >= most or not complaint.about_budget or complaint.too_large(budget):
                    raise
            else:
                starved = reply.starved(request.max_tokens)
                if starved and self._stalled(mode, reply, earlier):
                    self._learnt.setdefault(mode, 0)
                    return reply.response
                if not starved or given < allowance or allowance >= most:
                    break
                earlier = reply
            too_small, allowance = allowance, min(max(allowance * _STEP, least), most)
        if given < allowance:
            self._learnt[mode] = given
        elif given > first or reply.reasoned:
            self._learnt[mode] = max(given or least, self._learnt.get(mode, 0))
        if starved and not reply.response.answer.strip():
            fault = f"it had not begun to answer after {request.max_tokens + given:,} tokens"
            return replace(reply.response, fault=fault)
        return reply.within(request.max_tokens) if given else reply.response

    def _stalled(self, mode: str, reply: ServerReply, earlier: ServerReply | None) -> bool:
        """Whether a limit of the server's own cuts the answer, so that more would not help."""
        answer = reply.response.answer
        if reply.reasoned or not answer:
            return False
        if earlier is None:
            return self._learnt.get(mode) == 0
        return len(answer) < 1.25 * len(earlier.response.answer)


def _range(request: Request) -> tuple[int, int]:
    """In its own mode a model reasons as long as it likes, whatever a local run allows."""
    least, most = request.reasoning_tokens, request.reasoning_tokens * _STEP
    if request.reasoning_effort == "default":
        return max(least, _DEFAULT_MODE[0]), max(most, _DEFAULT_MODE[1])
    return least, most


async def _within_limit(
    ask: Ask, max_tokens: int, allowance: int, floor: int
) -> tuple[ServerReply, int]:
    """The reply, and its allowance, which is lowered until it fits the server's context."""
    while True:
        try:
            return await ask(max_tokens + allowance), allowance
        except Refusal as refusal:
            if allowance == floor or not refusal.complaint.too_large(max_tokens + allowance):
                raise
        above = (allowance - floor) * 3 // 4
        allowance = floor + (above if above >= _SMALLEST else 0)
