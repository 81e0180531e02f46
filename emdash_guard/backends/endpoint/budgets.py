"""How many tokens each request to a server may use, and how much a whole run may spend.

A server has one token budget for reasoning and answer together, and cannot cut the reasoning short.
So an allowance for reasoning is added to the answer's budget. If the answer still has no room, the
request is sent again with a larger allowance. A ceiling limits what all these retries may cost.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from emdash_guard.backends.base import CapError, Limit
from emdash_guard.backends.endpoint.replies import UNTAGGED, Refusal, answer_tokens, has_reasoned
from emdash_guard.backends.untagged import is_noise
from emdash_guard.model.digests import digest, request_key
from emdash_guard.model.request import GREETING, Request, Response

Ask = Callable[[Request, int], Awaitable[Response]]
"""Sends a request with this token budget."""

REQUESTS_PER_RESPONSE = 4
GREETING_TOKENS = 4096
_GROWTH = 4
_LONG_EFFORTS = ("default", "xhigh", "max")
_LONG_ALLOWANCES = (1024, 16384)
_SMALLEST_STEP = 64
# At the start of a run, each request may be refused several times while we learn which parameters
# the server takes.
_SPARE_REQUESTS_PER_WORKER = 16
_FEWEST_SPARE_REQUESTS = 256
_SPARE_TOKENS = 4 * GREETING_TOKENS
_NEVER_ENDS = (
    "it was cut short and may be reasoning, since the model did not finish its reply to "
    f"{GREETING.content!r} either"
)


@dataclass
class _Opening:
    """What is known about how responses begin, under one reasoning mode and system prompt."""

    untagged: bool | None = None
    """Whether they begin with reasoning that has no opening tag."""
    greeted: bool = False
    in_flight: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def learn_from(self, asking: Awaitable[Response]) -> Response:
        self.in_flight += 1
        try:
            response = await asking
            if not (_may_be_reasoning(response) or response.fault):
                self.untagged = self.untagged or UNTAGGED in response.details
            return response
        finally:
            self.in_flight -= 1
            self.changed.set()


class Allowances:
    """Learns how many tokens each reasoning mode needs beyond those of the answer."""

    def __init__(self) -> None:
        self._learnt: dict[str, int] = {}
        self._openings: dict[str, _Opening] = defaultdict(_Opening)

    def begin_batch(self) -> None:
        """Each batch has an event loop of its own, and so needs new events."""
        for opening in self._openings.values():
            opening.changed = asyncio.Event()

    async def answer(self, request: Request, ask: Ask, *, expects_reasoning: bool) -> Response:
        """Ask with a growing allowance, until the answer has had its own budget."""

        async def ask_with(budget: int) -> Response:
            return await self._ask_and_split(request, ask, budget)

        mode, (least, most) = _mode(request), _allowance_range(request)
        first = allowance = self._learnt.get(mode, least if expects_reasoning else 0)
        too_small, earlier = 0, None
        while True:
            try:
                response, given = await _ask_within_context(
                    ask_with, request.max_tokens, allowance, too_small
                )
            except Refusal as refusal:
                said, budget = refusal.body, request.max_tokens + allowance
                if allowance >= most or not said.about_budget or said.too_large(budget):
                    raise
            else:
                had_no_room = _had_no_room(response, request.max_tokens)
                if had_no_room and self._is_cut_by_server(mode, response, earlier):
                    self._learnt.setdefault(mode, 0)
                    return response
                if not had_no_room or given < allowance or allowance >= most:
                    break
                earlier = response
            too_small, allowance = allowance, _next_allowance(allowance, least, most)
        if given < allowance:
            self._learnt[mode] = given
        elif given > first or has_reasoned(response):
            self._learnt[mode] = max(given or least, self._learnt.get(mode, 0))
        if had_no_room and not response.answer.strip():
            fault = f"it had not begun to answer after {request.max_tokens + given:,} tokens"
            return replace(response, fault=fault)
        return _cut_to(response, request.max_tokens) if given else response

    async def _ask_and_split(self, request: Request, ask: Ask, budget: int) -> Response:
        """Ask once, and make sure that reasoning which was cut short is not taken for an answer.

        Some chat templates write the opening tag themselves. A response then shows whether it began
        with reasoning only once it reaches the closing tag, or its end. If no response in flight
        gets that far, the model is sent a greeting to find out.
        """
        if request.format == "raw":
            return await ask(request, budget)
        greeting = request.greeting()
        opening = self._openings[digest([_mode(request), greeting.messages])]
        response = await opening.learn_from(ask(request, budget))
        if not _may_be_reasoning(response):
            return response
        while opening.untagged is None and (opening.in_flight or not opening.greeted):
            if opening.in_flight:
                opening.changed.clear()
                await opening.changed.wait()
            else:
                if is_noise((await opening.learn_from(_greet(greeting, ask))).answer):
                    opening.untagged = False
                opening.greeted = True
        if opening.untagged is None:
            return replace(response, fault=_NEVER_ENDS)
        if opening.untagged:
            return replace(response, answer="", reasoning=response.answer)
        return response

    def _is_cut_by_server(self, mode: str, response: Response, earlier: Response | None) -> bool:
        """Whether a limit of the server's own cuts the answer, so that more would not help."""
        if has_reasoned(response) or not response.answer:
            return False
        if earlier is None:
            return self._learnt.get(mode) == 0
        return len(response.answer) < 1.25 * len(earlier.answer)


class Ceiling:
    """The most that a run may spend. `--emdash-plan` prints it, and every request is held to it.

    Each response adds its share when it is first asked for. The shares are pooled, so that a prompt
    which needs many tries can use what the others left.
    """

    def __init__(self, concurrency: int) -> None:
        self._spare_requests = max(_SPARE_REQUESTS_PER_WORKER * concurrency, _FEWEST_SPARE_REQUESTS)
        self._requests, self._tokens = self._spare_requests, _SPARE_TOKENS
        self._asked: set[str] = set()

    def for_run(self, requests: Sequence[Request]) -> Limit:
        """The ceiling of a run that asks for all of these."""
        if not requests:
            return Limit()
        return Limit(
            self._spare_requests + REQUESTS_PER_RESPONSE * len(requests),
            _SPARE_TOKENS + sum(_most_tokens(request) for request in requests),
        )

    def allow_for(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if (key := request_key(request)) not in self._asked:
                self._asked.add(key)
                self._requests += REQUESTS_PER_RESPONSE
                self._tokens += _most_tokens(request)

    def reserve(self, budget: int) -> None:
        """Count one request, and all the tokens that it may write, before it is sent."""
        if self._requests < 1 or self._tokens < budget:
            raise CapError(
                "The server needed so many retries that the run would have spent more than "
                "--emdash-plan allows for. The answers so far are kept, so check the server and "
                "run the same command again."
            )
        self._requests -= 1
        self._tokens -= budget

    def settle(self, budget: int, written: int) -> None:
        """Replace a reservation with what the server is known to have written."""
        self._tokens += budget - written


def _most_tokens(request: Request) -> int:
    """The budgets of all attempts together, if the answer never has room."""
    allowances, (least, most) = [0], _allowance_range(request)
    while allowances[-1] < most:
        allowances.append(_next_allowance(allowances[-1], least, most))
    return sum(request.max_tokens + allowance for allowance in allowances)


def _may_be_reasoning(response: Response) -> bool:
    """Whether it was cut short before anything showed that its text is the answer."""
    is_cut = response.truncated and bool(response.answer)
    return is_cut and not (has_reasoned(response) or UNTAGGED in response.details)


def _had_no_room(response: Response, max_tokens: int) -> bool:
    """Whether the budget ran out before the answer had its share."""
    is_cut = response.truncated and not response.fault
    return is_cut and answer_tokens(response)[1] < 0.9 * max_tokens


def _cut_to(response: Response, max_tokens: int) -> Response:
    """Cut an answer to about its own budget, if it also used the allowance for reasoning."""
    fewest, _ = answer_tokens(response)
    if fewest <= max_tokens:
        return response
    kept = response.answer[: round(len(response.answer) * max_tokens / fewest)]
    return replace(response, answer=kept, truncated=True)


async def _greet(greeting: Request, ask: Ask) -> Response:
    # At a high temperature a model may ramble for the whole budget. Some servers take only 1.
    sampling = replace(greeting.sampling, temperature=min(greeting.sampling.temperature, 1))
    greeting = replace(greeting, sampling=sampling, dial=None)
    least = min(greeting.max_tokens, GREETING_TOKENS)
    response, _ = await _ask_within_context(
        lambda budget: ask(greeting, budget), least, GREETING_TOKENS - least, 0
    )
    return response


def _mode(request: Request) -> str:
    return digest(
        [request.format, request.reasoning_effort, request.reasoning_tokens, request.template_args]
    )


def _allowance_range(request: Request) -> tuple[int, int]:
    """In its default mode, or at the highest efforts, a model gets more than in a local run."""
    least, most = request.reasoning_tokens, request.reasoning_tokens * _GROWTH
    if request.reasoning_effort in _LONG_EFFORTS:
        return max(least, _LONG_ALLOWANCES[0]), max(most, _LONG_ALLOWANCES[1])
    return least, most


def _next_allowance(allowance: int, least: int, most: int) -> int:
    return min(max(allowance * _GROWTH, least), most)


async def _ask_within_context(
    ask: Callable[[int], Awaitable[Response]], max_tokens: int, allowance: int, floor: int
) -> tuple[Response, int]:
    """The response and its allowance, which is lowered until it fits the server's context."""
    while True:
        try:
            return await ask(max_tokens + allowance), allowance
        except Refusal as refusal:
            if allowance == floor or not refusal.body.too_large(max_tokens + allowance):
                raise
        above = (allowance - floor) * 3 // 4
        allowance = floor + (above if above >= _SMALLEST_STEP else 0)
