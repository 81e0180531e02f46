"""The most that a run may spend on a server. The plan prints it, and every request is held to it.

Each response adds its share when it is first asked for. The shares are pooled, so that a prompt
which needs many tries can use what the others left.
"""

from collections.abc import Sequence

from emdash_guard.backends.base import CapError, Limit
from emdash_guard.backends.endpoint.allowance import GREETING_TOKENS, budgets
from emdash_guard.model.digests import request_key
from emdash_guard.model.request import Request

REQUESTS_A_RESPONSE = 4
# At the start, each request in flight may be refused several times while we learn what the
# server takes.
_SPARE_REQUESTS_A_WORKER = 16
_FEWEST_SPARE_REQUESTS = 256
_SPARE_TOKENS = 4 * GREETING_TOKENS


class Ceiling:
    def __init__(self, concurrency: int) -> None:
        self._spare_requests = max(_SPARE_REQUESTS_A_WORKER * concurrency, _FEWEST_SPARE_REQUESTS)
        self._requests, self._tokens = self._spare_requests, _SPARE_TOKENS
        self._asked: set[str] = set()

    def for_run(self, requests: Sequence[Request]) -> Limit:
        """The ceiling of a run that asks for all of these."""
        if not requests:
            return Limit()
        return Limit(
            self._spare_requests + REQUESTS_A_RESPONSE * len(requests),
            _SPARE_TOKENS + sum(sum(budgets(request)) for request in requests),
        )

    def allow_for(self, requests: Sequence[Request]) -> None:
        for request in requests:
            if (key := request_key(request)) not in self._asked:
                self._asked.add(key)
                self._requests += REQUESTS_A_RESPONSE
                self._tokens += sum(budgets(request))

    def reserve(self, budget: int) -> None:
        """Count one request, and all the tokens that it may write."""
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
