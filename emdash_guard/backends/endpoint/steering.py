"""Checking that a server really steers.

A gate run compares the server's status with the steering that it asks for. `verify` goes further,
and sends test requests to see that the server does what its status says.
"""

import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import ValidationError

from emdash_guard.backends.base import BackendSettings
from emdash_guard.backends.endpoint.address import read_address
from emdash_guard.backends.endpoint.replies import Refusal
from emdash_guard.backends.vllm.steering import (
    CIRCUIT_KEY,
    CIRCUIT_PATH,
    GUARD_KEY,
    NEEDS_A_DIAL,
    STATUS_PATH,
    as_arguments,
)
from emdash_guard.config.problems import first_problem
from emdash_guard.errors import RequestError, SteeringError
from emdash_guard.markers.dashes import any_prose_dashes
from emdash_guard.steering.circuit import Circuit
from emdash_guard.steering.steering import Steering

if TYPE_CHECKING:
    from emdash_guard.backends.endpoint.connection import Connection

_STATUS_FORMAT = 1
_DASH, _EN_DASH = "—", "–"
# Long enough to fill cache blocks, and in a style that invites the mark.
_PROMPT = 3 * "The rain did not stop—it only slowed. We waited—not for the sun, but for a reason. "
_PLAIN_PROMPT = "The rain did not stop"
_STEPS = 16
_LEAST_EFFECT = 0.01
_WATCHED_TOKENS = 8


def confirm_steering(steering: Steering, status: Any, url: str) -> None:
    """Raise unless the status shows this steering. A server may ignore what it is asked for."""
    if not as_arguments(steering):
        return
    try:
        problem = _problem(steering, status)
    except (LookupError, TypeError):
        problem = "gives no status. Check the key, and that `emdash-guard serve` started it"
    if problem:
        raise SteeringError(f"Steering was asked for, but the server at {url} {problem}.")


def _problem(steering: Steering, status: Any) -> str | None:
    if status["format"] != _STATUS_FORMAT:
        return f"reports status format {status['format']!r:.20}. Upgrade emdash-guard here"
    strength, circuit = as_arguments(steering).get(CIRCUIT_KEY), status["circuit"]
    if strength and circuit is None:
        return "runs no circuit"
    if steering.circuit and circuit["digest"] != steering.circuit.digest():
        return "runs another circuit"
    if strength not in (None, 1) and circuit and circuit["always_on"]:
        return "has its circuit always on"
    if steering.guard not in (None, *status["guard"]["modes"]):
        return f"has no guard '{steering.guard}'"
    if steering.words and (status.get("words") or {}).get("digest") != steering.words_digest:
        return "does not guard just those words"
    return None


def require_dial(status: Any, url: str) -> None:
    """Raises a RequestError, so that only the tests which read the dial fail."""
    if status is None:
        raise RequestError(
            f"The server at {url} gives no dial. Check the key, and that `emdash-guard serve` "
            "started it."
        )
    if not status.get("dial"):
        raise RequestError(f"The server at {url} has no dial. {NEEDS_A_DIAL}")


async def served_dial(connection: "Connection") -> tuple[Any, Circuit]:
    """A server's status, and the circuit that it reads."""
    status = plugin_status(await connection.get(STATUS_PATH))
    require_dial(status, connection.url)
    try:
        return status, Circuit.model_validate(await connection.get(CIRCUIT_PATH))
    except ValidationError as error:
        raise connection.failure(
            f"has a circuit that is unreadable: {first_problem(error)}."
        ) from None


def plugin_status(reply: Any) -> dict[str, Any] | None:
    """The reply if it is our plugin's status. Some other servers answer on any path."""
    return reply if isinstance(reply, dict) and {"format", "workers"} <= reply.keys() else None


def served_steering(status: dict[str, Any], model: str) -> list[Any]:
    """The parts of a status that decide what a request for this model gets."""
    adapter = status.get("adapters", {}).get(model)
    parts = [status.get(key) for key in ("circuit", "guard", "words")]
    return [*parts, adapter] if adapter else parts


@dataclass(frozen=True)
class ServerCheck:
    passed: bool
    text: str


async def verify(settings: BackendSettings) -> AsyncIterator[ServerCheck]:
    """Send a running server test requests, and yield the result of each check."""
    # The HTTP client takes a while to import, and a cached gate run has no use for it.
    from emdash_guard.backends.endpoint.connection import Connection

    connection = Connection(read_address(settings), settings.timeout, settings.api_key_env)
    try:
        status = plugin_status(await connection.get(STATUS_PATH))
        if status is None:
            raise connection.failure(
                "gives no status from the plugin. Check that `emdash-guard serve` started it, "
                f"and the key in {settings.api_key_env}."
            )
        circuit, probe = status["circuit"], _Probe(connection)
        neurons = len(circuit["neurons"]) if circuit else 0
        adapters = status.get("adapters", {})
        found = f"workers: {len(status['workers'])}, steered neurons: {neurons}"
        yield ServerCheck(True, found + f", adapters: {', '.join(adapters)}" * bool(adapters))
        yield await probe.refuses(0 if circuit and circuit["always_on"] else 2)
        await probe.find_the_dash()
        yield await probe.guards(status["guard"])
        if circuit and not circuit["always_on"]:
            yield await probe.circuit_is_apart("on", "off")
            yield await probe.circuit_is_apart("off", "on")
        # No request can reach the base of an adapter that is in the weights.
        if names := [name for name, adapter in adapters.items() if not adapter["in_weights"]]:
            for earlier, name in pairwise([None, *names]):
                yield await probe.adapter_is_apart(name, None, earlier)
            yield await probe.adapter_is_apart(None, names[0])
    finally:
        await connection.close()


class _Setting(NamedTuple):
    """How a test request is steered. None leaves the choice to the server."""

    circuit: str | None = None
    adapter: str | None = None


class _Probe:
    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._dash = 0

    async def find_the_dash(self) -> None:
        self._dash = await self._last_token(_DASH)

    async def refuses(self, strength: float) -> ServerCheck:
        text = f"a request for strength {strength} is refused"
        try:
            await self._complete({CIRCUIT_KEY: strength})
        except Refusal:
            return ServerCheck(True, text)
        return ServerCheck(False, text)

    async def guards(self, guard: dict[str, Any]) -> ServerCheck:
        """An em dash is banned before it is drawn, and an en dash is taken back afterwards."""
        takes_back = guard.get("takes_back")
        passed = await self._dashed_in(guard["modes"], self._dash) == ["off"]
        if takes_back:  # With the guard off it may be missing too, if no one token spells it.
            en_dash = await self._last_token(_EN_DASH)
            passed &= await self._dashed_in(guard["modes"], en_dash) in ([], ["off"])
        what = "dash" if takes_back else "em dash"
        limit = "" if takes_back else " (this server cannot take other dashes back)"
        return ServerCheck(passed, f"a forced {what} gets through only with the guard off{limit}")

    async def _dashed_in(self, modes: list[str], token: int) -> list[str]:
        """The guard modes in which a dash gets through when this token is forced."""
        dashed = []
        for mode in ("off", *modes):
            forcing = {"prompt": _PLAIN_PROMPT, "logit_bias": {token: 100}, "max_tokens": 1}
            [choice] = await self._complete({GUARD_KEY: mode}, **forcing)
            dashed += [mode] * bool(any_prose_dashes(choice["text"]))
        return dashed

    async def _last_token(self, text: str) -> int:
        [choice] = await self._complete({}, prompt=text, add_special_tokens=False)
        return int(choice["prompt_token_ids"][-1])

    async def circuit_is_apart(self, own: str, other: str) -> ServerCheck:
        near, far = await self._gaps([self._dash], _Setting(own), _Setting(other))
        return ServerCheck(
            far > max(2 * near, _LEAST_EFFECT),
            f"decoding with the circuit {own}: the dash's logprob is within {near:.2g} of a "
            f"fresh pass with it {own}, and {far:.2g} from one with it {other}",
        )

    async def adapter_is_apart(self, own: str | None, *others: str | None) -> ServerCheck:
        """None is the base model. An adapter may leave dashes alone, so more tokens are watched."""
        [choice] = await self._complete({})
        tokens = [*dict.fromkeys([self._dash, *choice["prompt_token_ids"]])][:_WATCHED_TOKENS]
        settings = [_Setting(adapter=name) for name in dict.fromkeys([own, *others])]
        near, far = await self._gaps(tokens, *settings)
        mine, other = (f"'{name}'" if name else "the base model" for name in (own, others[0]))
        return ServerCheck(
            far > max(2 * near, _LEAST_EFFECT),
            f"decoding with {mine}: logprobs are within {near:.2g} of a fresh pass with it, and "
            f"{far:.2g} from one with {other}",
        )

    async def _gaps(self, tokens: list[int], own: _Setting, *others: _Setting) -> list[float]:
        """How far decoding with `own` is from a fresh pass with it, and with the first of `others`.

        The others fill the prefix cache first. Several steps are then decoded, since on a GPU those
        run through CUDA graphs, which a prompt's pass does not.
        """
        salt = uuid.uuid4().hex
        for other in others:
            await self._scores(other, tokens, cache_salt=salt)
        [choice], decoded = await self._scores(own, tokens, cache_salt=salt, max_tokens=_STEPS)
        prompts = [choice["prompt_token_ids"] + choice["token_ids"][:n] for n in range(_STEPS)]
        gaps = []
        for setting in (own, others[0]):
            salt = uuid.uuid4().hex
            _, fresh = await self._scores(setting, tokens, prompt=prompts, cache_salt=salt)
            gaps.append(max(abs(a - b) for a, b in zip(decoded, fresh, strict=True)))
        return gaps

    async def _scores(
        self, setting: _Setting, tokens: list[int], **fields: Any
    ) -> tuple[list[Any], list[float]]:
        choices = await self._complete(
            {GUARD_KEY: "off"} | ({CIRCUIT_KEY: setting.circuit} if setting.circuit else {}),
            model=setting.adapter,
            logprobs=1,
            logprob_token_ids=tokens,
            return_tokens_as_token_ids=True,
            **fields,
        )
        steps = [step for choice in choices for step in choice["logprobs"]["top_logprobs"]]
        return choices, [step[f"token_id:{token}"] for step in steps for token in tokens]

    async def _complete(self, arguments: dict[str, Any], **fields: Any) -> list[Any]:
        body = {"prompt": _PROMPT, "max_tokens": 1, "temperature": 0, "ignore_eos": True}
        body |= {"return_token_ids": True, "vllm_xargs": arguments, **fields}
        return list((await self._connection.post("/completions", body))["choices"])
