"""Getting past a model's reasoning to its answer.

A server has one budget for both, and cannot cut the reasoning short. So the gate adds an allowance
to the answer's budget, and asks again with a larger one if the answer had no room.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from emdash_guard.backends.endpoint.replies import Refusal, ServerReply
from emdash_guard.model.digests import digest
from emdash_guard.model.request import GREETING, Request, Response

Ask = Callable[[Request, int], Awaitable[ServerReply]]
"""Sends a request with this budget."""

GREETING_TOKENS = 4096
_STEP = 4
_UNHURRIED = ("default", "xhigh", "max")
_UNHURRIED_RANGE = (1024, 16384)
_SMALLEST = 64
_NEVER_ENDS = (
    "it was cut short and may be reasoning, since the model did not finish its reply to "
    f"{GREETING.content!r} either"
)


@dataclass
class _Opening:
    """What is known of how replies begin, under one reasoning mode and system prompt."""

    untagged: bool | None = None
    """Whether they begin with reasoning that has no opening tag."""
    greeted: bool = False
    in_flight: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def learn(self, reply: ServerReply) -> None:
        if not (reply.may_be_reasoning or reply.response.fault):
            self.untagged = self.untagged or reply.untagged


class Allowances:
    """Learns how many tokens beyond the answer's each reasoning mode needs."""

    def __init__(self) -> None:
        self._learnt: dict[str, int] = {}
        self._openings: dict[str, _Opening] = defaultdict(_Opening)

    def begin_batch(self) -> None:
        """Each batch has an event loop of its own."""
        for opening in self._openings.values():
            opening.changed = asyncio.Event()

    async def answer(self, request: Request, ask: Ask, *, expects_reasoning: bool) -> Response:
        async def ask_with(budget: int) -> ServerReply:
            return await self._told_apart(request, ask, budget)

        mode, (least, most) = _mode(request), _range(request)
        first = allowance = self._learnt.get(mode, least if expects_reasoning else 0)
        too_small, earlier = 0, None
        while True:
            try:
                reply, given = await _within_limit(
                    ask_with, request.max_tokens, allowance, too_small
                )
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
            too_small, allowance = allowance, _next(allowance, least, most)
        if given < allowance:
            self._learnt[mode] = given
        elif given > first or reply.reasoned:
            self._learnt[mode] = max(given or least, self._learnt.get(mode, 0))
        if starved and not reply.response.answer.strip():
            fault = f"it had not begun to answer after {request.max_tokens + given:,} tokens"
            return replace(reply.response, fault=fault)
        return reply.within(request.max_tokens) if given else reply.response

    async def _told_apart(self, request: Request, ask: Ask, budget: int) -> ServerReply:
        """The reply, with reasoning that was cut short never taken for an answer.

        Some templates write the opening tag themselves, so only a reply that gets as far as the
        closing tag, or to its end, shows which it began with. If no reply in flight does, the
        model is asked for a greeting.
        """
        if request.format == "raw":
            return await ask(request, budget)
        greeting = request.greeting()
        opening = self._openings[digest([_mode(request), greeting.messages])]
        reply = await _watched(opening, ask(request, budget))
        if not reply.may_be_reasoning:
            return reply
        while opening.untagged is None and (opening.in_flight or not opening.greeted):
            if opening.in_flight:
                opening.changed.clear()
                await opening.changed.wait()
            else:
                await _watched(opening, _greet(greeting, ask))
                opening.greeted = True
        if opening.untagged is None:
            return replace(reply, response=replace(reply.response, fault=_NEVER_ENDS))
        return reply.as_reasoning() if opening.untagged else reply

    def _stalled(self, mode: str, reply: ServerReply, earlier: ServerReply | None) -> bool:
        """Whether a limit of the server's own cuts the answer, so that more would not help."""
        answer = reply.response.answer
        if reply.reasoned or not answer:
            return False
        if earlier is None:
            return self._learnt.get(mode) == 0
        return len(answer) < 1.25 * len(earlier.response.answer)


def budgets(request: Request) -> list[int]:
    """The budget of each attempt, for a model that is always starved of room."""
    allowances, (least, most) = [0], _range(request)
    while allowances[-1] < most:
        allowances.append(_next(allowances[-1], least, most))
    return [request.max_tokens + allowance for allowance in allowances]


async def _watched(opening: _Opening, asking: Awaitable[ServerReply]) -> ServerReply:
    opening.in_flight += 1
    try:
        reply = await asking
        opening.learn(reply)
        return reply
    finally:
        opening.in_flight -= 1
        opening.changed.set()


async def _greet(greeting: Request, ask: Ask) -> ServerReply:
    # At a high temperature a model may ramble for the whole budget. Some servers take only 1.
    sampling = replace(greeting.sampling, temperature=min(greeting.sampling.temperature, 1))
    greeting = replace(greeting, sampling=sampling, dial=None)
    least = min(greeting.max_tokens, GREETING_TOKENS)
    reply, _ = await _within_limit(
        lambda budget: ask(greeting, budget), least, GREETING_TOKENS - least, 0
    )
    return reply


def _mode(request: Request) -> str:
    return digest(
        [request.format, request.reasoning_effort, request.reasoning_tokens, request.template_args]
    )


def _range(request: Request) -> tuple[int, int]:
    """In its own mode, or at the highest efforts, a model gets more room than a local run gives."""
    least, most = request.reasoning_tokens, request.reasoning_tokens * _STEP
    if request.reasoning_effort in _UNHURRIED:
        return max(least, _UNHURRIED_RANGE[0]), max(most, _UNHURRIED_RANGE[1])
    return least, most


def _next(allowance: int, least: int, most: int) -> int:
    return min(max(allowance * _STEP, least), most)


async def _within_limit(
    ask: Callable[[int], Awaitable[ServerReply]], max_tokens: int, allowance: int, floor: int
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
