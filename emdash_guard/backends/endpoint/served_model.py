"""Asking one model on a server for one response."""

from typing import Any

from emdash_guard.backends.endpoint.connection import Connection, Refusal
from emdash_guard.backends.endpoint.model_names import same_model
from emdash_guard.backends.endpoint.parameters import Parameters
from emdash_guard.backends.endpoint.replies import Reply, hidden_marks, read_reply
from emdash_guard.errors import BackendError, RequestError
from emdash_guard.model.exchange import Request, Response

_SECOND_ALLOWANCE = 4


class ServedModel:
    def __init__(self, connection: Connection, name: str, parameters: Parameters) -> None:
        self._connection = connection
        self._name = name
        self._parameters = parameters

    async def answer(self, request: Request) -> Response:
        """A server has one budget for reasoning and answer, so a starved answer is asked again."""
        allowance = request.reasoning_tokens if self._parameters.expects_reasoning(request) else 0
        reply = await self._ask(request, request.max_tokens + allowance)
        larger = allowance * _SECOND_ALLOWANCE or request.reasoning_tokens
        if reply.starved(request.max_tokens) and larger:
            reply = await self._ask(request, request.max_tokens + larger)
        return reply.within(request.max_tokens)

    async def _ask(self, request: Request, budget: int) -> Reply:
        path, prompt = _prompt_fields(request)
        sent = self._parameters.body(request, budget)
        while True:
            try:
                raw = await self._connection.post(path, {"model": self._name, **prompt, **sent})
                return self._checked(raw, request, sent)
            except Refusal as refusal:
                # What is learnt is never unlearnt, so this ends.
                self._parameters.learn(request, sent, refusal.complaint)
                refused, sent = sent, self._parameters.body(request, budget)
                if sent == refused:
                    raise RequestError(f"{refusal}. The prompt was {request.excerpt}.") from None

    def _checked(self, raw: bytes, request: Request, sent: dict[str, Any]) -> Reply:
        failure, quote = self._connection.failure, self._connection.quote
        try:
            reply = read_reply(raw, request, sent)
        except ValueError:
            raise failure(f"sent something that is not a completion: {quote(raw)}") from None
        if reply.model and not same_model(self._name, reply.model):
            raise failure(f"was asked for '{self._name}' and answered with {reply.model!r}.")
        if sign := hidden_marks(reply.response.answer):
            raise failure(
                f"sent garbled text, in which marks cannot be counted: its answer to "
                f"{request.excerpt} holds {sign}."
            )
        return reply


async def served_name(connection: Connection, asked: str, example: Request) -> str:
    """The server's own name for the model, such as the hub id behind a short name."""
    listed = await connection.models()
    if not listed or asked in listed:
        return asked
    alike = [name for name in listed if same_model(asked, name)]
    if len(alike) == 1:
        return alike[0]
    # Some servers load unlisted models on demand. Others answer to any name at all.
    path, prompt = _prompt_fields(example)
    probe = {"model": "emdash-guard-no-such-model", "max_tokens": 1, **prompt}
    try:
        await connection.post(path, probe, retry=False)
    except BackendError:
        return asked
    raise connection.failure(f"has no model '{asked}'. It serves {listed[:10]}.")


def _prompt_fields(request: Request) -> tuple[str, dict[str, Any]]:
    if request.format == "raw":
        return "/completions", {"prompt": request.prompt}
    turns = [{"role": m.role, "content": m.content} for m in request.messages]
    return "/chat/completions", {"messages": turns}
