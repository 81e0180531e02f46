"""What a run would cost, worked out without asking the model anything."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from emdash_guard.gate.case import Case
from emdash_guard.model.digests import request_key
from emdash_guard.model.exchange import Request
from emdash_guard.steering.circuit import Circuit

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Cost:
    """The tokens are those of the requests that would be sent."""

    requests: int
    cached: int
    prompt_tokens: int
    """An estimate, with no chat template."""
    answer_tokens: int
    reasoning_tokens: int
    """These two are budgets, which a model seldom uses up."""


@dataclass(frozen=True)
class RunPlan:
    tests: int
    least: Cost
    """If every test is settled at its first look."""
    most: Cost


def plan_run(
    cases: Sequence[Case],
    unknown: Callable[[Iterable[Request]], list[Request]],
    circuit: Circuit | None = None,
) -> RunPlan:
    """`unknown` leaves out what is cached. `circuit` is for dial tests that name none."""
    sampled = [
        replace(case, dial=case.dial or circuit) if case.reads_circuit else case
        for case in cases
        if not case.contexts
    ]

    def cost(look: int) -> Cost:
        asked = {request_key(r): r for case in sampled for r in case.requests(case.looks[look])}
        sent = unknown(asked.values())
        prompts = (message.content.encode() for request in sent for message in request.messages)
        return Cost(
            requests=len(asked),
            cached=len(asked) - len(sent),
            prompt_tokens=sum(map(len, prompts)) // _BYTES_PER_TOKEN,
            answer_tokens=sum(request.max_tokens for request in sent),
            reasoning_tokens=sum(request.reasoning_tokens for request in sent),
        )

    return RunPlan(len(cases), cost(0), cost(-1))
