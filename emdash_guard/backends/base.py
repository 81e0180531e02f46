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
    """With the two above, how a file of recorded responses is read. Each is FIELD=VALUE."""
    device: str = "auto"
    dtype: str = "auto"
    batch_size: int | None = None
    trust_remote_code: bool = False
    steering: Steering = UNSTEERED
    needs_readings: bool = False
    """Whether a reading may be asked for, which rules out vLLM when no backend is named."""
    max_requests: int | None = None


@dataclass
class Spending:
    """What a run has asked of its model, and the most that it may."""

    cap: int | None = None
    requests: int = 0
    tokens: int = 0
    """Those that the model wrote, reasoning included."""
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
    """Those that the model writes, reasoning included."""


def in_one_attempt(requests: Sequence[Request]) -> Limit:
    """The most that these cost where each is answered once, within its own budgets."""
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
    """Of a backend that keeps count itself, since a response may take it several requests."""
    may_change = False
    """Whether other weights can come to answer under the same `cache_scope`."""
    full_batch = 0
    """Fewer requests than this leave the model underused, so later tests' requests join them."""

    @property
    def is_log(self) -> bool:
        """Its responses are what users received, and were not asked for by a gate run."""
        return False

    @abstractmethod
    def identity(self) -> str | None:
        """A digest of all that decides a response besides the request.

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

    def most_spent_on(self, requests: Sequence[Request]) -> Limit:
        """What a run that needs these responses will never exceed."""
        return most_spent_locally(requests)

    def compare_models(self, earlier: Response, now: Response) -> bool | None:
        """Whether one model wrote both, going by what they say of it. None if that is unknown."""
        return None

    def circuit_to_read(self) -> Circuit | None:
        """The circuit of a test that names none."""
        return self.circuit

    def samples_held(self, request: Request) -> int | None:
        """How many distinct samples of this request exist, or None if any number can be drawn."""
        return None

    def close(self) -> None:  # noqa: B027 (most backends hold nothing)
        """Release the model or the connections."""


def require_own_dial(requests: Sequence[Request], digest: str | None, reader: str) -> None:
    """vLLM reads the neurons that it steers, and no others."""
    dials = {id(request.dial): request.dial for request in requests if request.dial}
    if any(dial.digest() != digest for dial in dials.values()):
        raise RequestError(
            f"{reader} can read only the circuit that it was started with, and this test has "
            "another. Use --emdash-backend=transformers for it."
        )
