"""The interface of a backend, and the settings that choose one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from emdash_guard.backends.untagged import greetings
from emdash_guard.errors import EmdashError, RequestError
from emdash_guard.model.request import Reading, Request, Response
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import UNSTEERED, Steering

GENERATION_VERSION = 1
"""Part of every cache scope. Raise it when a change makes cached responses wrong.

The package's own version is not, so that an upgrade keeps the cache. When you raise it, delete
`migration.py` too, since the responses that it finds are older still.
"""


@dataclass(frozen=True)
class BackendSettings:
    """Which model to ask, and how to reach it."""

    model: str
    backend: str | None = None
    endpoint: str | None = None
    api_key_env: str = "OPENAI_API_KEY"
    concurrency: int = 16
    timeout: float = 300.0
    reuse_endpoint: bool = False
    served_as: str | None = None
    """Another name under which the server may answer for `model`."""
    server_sampling: bool = False
    """Send no sampling parameter, for a provider that refuses them."""
    text_field: str | None = None
    prompt_field: str | None = None
    where: Sequence[str] = ()
    """Which rows of a file of recorded responses to keep. Each condition is FIELD=VALUE."""
    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    trust_remote_code: bool = False
    steering: Steering = UNSTEERED
    needs_readings: bool = False
    """Whether a test needs logits or neurons. If so, vLLM is used only when it is named."""
    max_requests: int | None = None


@dataclass
class Spending:
    """The requests and tokens that a run has used, and its cap on requests."""

    cap: int | None = None
    requests: int = 0
    tokens: int = 0
    """The tokens that the model wrote, reasoning included."""
    prompt_tokens: int = 0
    """Known only where a server reports them."""

    def allows(self, requests: int) -> bool:
        return self.cap is None or self.requests + requests <= self.cap

    def require_room(self, requests: int) -> None:
        if not self.allows(requests):
            raise CapError(
                f"This would go past --emdash-max-requests={self.cap}. --emdash-plan shows what "
                "the tests may need."
            )


@dataclass(frozen=True)
class Limit:
    """The most that may be spent on some responses."""

    requests: int = 0
    tokens: int = 0
    """The tokens that the model writes, reasoning included."""


def in_one_attempt(requests: Sequence[Request]) -> Limit:
    """The most that these requests cost if each is sent only once."""
    return Limit(len(requests), sum(r.most_tokens for r in requests if not r.replay))


def most_spent_locally(requests: Sequence[Request]) -> Limit:
    return in_one_attempt([*requests, *greetings(requests).values()])


class CapError(EmdashError):
    """The run may send no more requests."""


class Backend(ABC):
    """Turns requests into responses. Making one is cheap: weights load on first `generate`."""

    name: str
    readings: frozenset[Reading] = frozenset()
    circuit: Circuit | None = None
    """The circuit that steers every response, where the backend applies it itself."""
    spending: Spending | None = None
    """Set by a backend that keeps count itself, since one response may take several requests."""
    may_change = False
    """Whether the weights can change while `cache_scope` stays the same, as on a server."""
    full_batch = 0
    """A batch with fewer requests than this is filled up with the requests of later tests."""

    @property
    def is_log(self) -> bool:
        """Whether its responses are a log of what users received, and not those of a gate run."""
        return False

    @abstractmethod
    def identity(self) -> str | None:
        """A digest of everything besides the request that affects a response.

        None means that it cannot be known, so responses are not reused by a later run.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Plain data for the run record. Never holds a key."""

    @abstractmethod
    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[int, Response]]:
        """Yield each request's position and response, as soon as it is finished."""

    def cache_scope(self) -> str | None:
        """The digest under which responses are cached, or None if they are not.

        With a scope and no identity, responses are read back only to resume a stopped run.
        """
        return self.identity()

    def former_scopes(self) -> list[str]:
        """The scopes under which earlier releases cached the same responses."""
        return []

    def can_reuse(self, response: Response) -> bool:
        """Whether a cached response has all that is needed. If not, it is generated again."""
        return True

    def most_spent_on(self, requests: Sequence[Request]) -> Limit:
        """The most that a run can spend to get these responses."""
        return most_spent_locally(requests)

    def compare_models(self, earlier: Response, now: Response) -> bool | None:
        """Whether the responses' details show that one model wrote both, or None if they cannot."""
        return None

    def circuit_to_read(self) -> Circuit | None:
        """The circuit whose dial a test reads if the test names no circuit itself."""
        return self.circuit

    def samples_held(self, request: Request) -> int | None:
        """How many distinct samples of this request exist, or None if any number can be drawn."""
        return None

    def close(self) -> None:  # noqa: B027 (most backends hold nothing)
        """Release the model or the connections."""


def require_own_dial(requests: Sequence[Request], digest: str | None, reader: str) -> None:
    """vLLM can read only the neurons of the circuit that it steers with."""
    dials = {id(request.dial): request.dial for request in requests if request.dial}
    if any(dial.digest() != digest for dial in dials.values()):
        raise RequestError(
            f"{reader} can read only the circuit that it was started with, and this test has "
            "another. Use --emdash-backend=transformers for it."
        )
