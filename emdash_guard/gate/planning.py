"""What a run would cost, worked out without asking the model anything."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from emdash_guard.backends.base import Backend, Limit, in_one_attempt, most_spent_locally
from emdash_guard.gate.cases import Case
from emdash_guard.gate.replaying import replay_requests
from emdash_guard.model.digests import request_key
from emdash_guard.model.request import Request

_BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Cost:
    responses: int
    cached: int
    requests: int
    """This and the tokens are for the responses that are not cached."""
    prompt_tokens: int
    """An estimate, with no chat template."""
    answer_tokens: int
    reasoning_tokens: int
    """All that may be written besides the answers. A model seldom uses these two budgets up."""


@dataclass(frozen=True)
class RunPlan:
    tests: int
    least: Cost
    """If every test is settled in its first round, and no request has to be sent again."""
    most: Cost
    """A ceiling, which the run never exceeds."""


def plan_run(
    cases: Sequence[Case],
    unknown: Callable[[Iterable[Request]], list[Request]],
    backend: Backend | None = None,
) -> RunPlan:
    """`unknown` leaves out what is cached. With no backend, the plan is for a local model."""
    circuit = backend.circuit if backend else None

    def cost(size: int, limit: Callable[[Sequence[Request]], Limit]) -> Cost:
        asked: dict[str, Request] = {}
        # A server's own circuit is not known yet, so these cannot be looked up in the cache.
        unread: dict[str, Request] = {}
        for case in cases:
            dial = (case.dial or circuit) if case.reads_circuit else None
            requests = _requests(replace(case, dial=dial), size)
            into = unread if case.reads_circuit and dial is None else asked
            into.update((request_key(request), request) for request in requests)
        sent, responses = [*unknown(asked.values()), *unread.values()], len(asked) + len(unread)
        most = limit(sent)
        prompts = sum(len(m.content.encode()) for request in sent for m in request.messages)
        answers = sum(request.max_tokens for request in sent if not request.replay)
        return Cost(
            responses=responses,
            cached=responses - len(sent),
            requests=most.requests,
            prompt_tokens=prompts * most.requests // max(len(sent), 1) // _BYTES_PER_TOKEN,
            answer_tokens=answers,
            reasoning_tokens=most.tokens - answers,
        )

    ceiling = backend.most_spent_on if backend else most_spent_locally
    return RunPlan(len(cases), cost(0, in_one_attempt), cost(-1, ceiling))


def _requests(case: Case, size: int) -> Iterable[Request]:
    if case.contexts:
        return replay_requests(case, case.contexts)
    return case.requests(case.rounds[size])
