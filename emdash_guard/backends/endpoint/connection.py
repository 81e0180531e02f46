"""HTTP to one server: bounded retries, one deadline, and errors that hold no secret."""

import asyncio
import json
from collections.abc import Awaitable
from typing import Any

import openai

from emdash_guard.backends.endpoint.address import Address
from emdash_guard.errors import BackendError, RequestError

RETRIES = 4
_CONNECT_SECONDS = 5
_ABOUT_ONE_REQUEST = (400, 413, 422)


class Refusal(RequestError):
    """The server objects to something in one request."""

    def __init__(self, message: str, complaint: str) -> None:
        super().__init__(message)
        self.complaint = complaint


class Connection:
    """The client waits as `Retry-After` says, or backs off. `timeout` covers all the tries."""

    def __init__(self, address: Address, timeout: float, key_variable: str) -> None:
        self._address = address
        self._timeout = timeout
        self._key_variable = key_variable
        self._client = openai.AsyncOpenAI(
            base_url=address.url,
            api_key=address.key or "none",
            default_headers=address.headers,
            max_retries=RETRIES,
            timeout=openai.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=openai.DefaultAsyncHttpxClient(
                event_hooks={"response": [_give_up_without_quota]}
            ),
        )

    async def models(self) -> list[str]:
        """The names that the server lists. Not every server keeps a list."""
        try:
            return [str(entry["id"]) for entry in (await self.get("/models"))["data"]]
        except (LookupError, TypeError):
            return []

    async def get(self, path: str) -> Any:
        """The JSON at a path, or None if the server has none there."""
        try:
            return json.loads(await self._timed(self._client.get(path, cast_to=bytes)))
        except (openai.APIStatusError, ValueError):
            return None

    async def post(self, path: str, body: dict[str, Any], *, retry: bool = True) -> bytes:
        client = self._client if retry else self._client.with_options(max_retries=0)
        try:
            return await self._timed(client.post(path, cast_to=bytes, body=body))
        except openai.APIStatusError as error:
            raise self._explain(error.status_code, error.response.content) from None

    def failure(self, what: str) -> BackendError:
        return BackendError(self._address.redact(f"The server at {self._address.url} {what}"))

    def quote(self, raw: bytes) -> str:
        """The start of what a server said, with control characters escaped."""
        return repr(self._address.redact(raw.decode(errors="replace"))[:400])

    async def close(self) -> None:
        await self._client.close()

    async def _timed(self, call: Awaitable[bytes]) -> bytes:
        try:
            return await asyncio.wait_for(call, self._timeout)
        except TimeoutError:
            raise self.failure(f"gave no answer within {self._timeout:g} seconds.") from None
        except openai.APIConnectionError as error:
            cause = str(error.__cause__ or "") or error.message
            raise self.failure(f"cannot be reached, or dropped the connection: {cause}") from None

    def _explain(self, status: int, content: bytes) -> BackendError:
        said = f"(HTTP {status}): {self.quote(content)}"
        if status in _ABOUT_ONE_REQUEST:
            complaint = self._address.redact(content.decode(errors="replace"))
            return Refusal(str(self.failure(f"refused a request {said}")), complaint)
        if status in (401, 403):
            return self.failure(f"denied access {said}. Check the key in {self._key_variable}.")
        if status == 404:
            return self.failure(
                f"found nothing {said}. Check the model's name, and that the URL ends in /v1."
            )
        if status == 429:
            return self.failure(f"is throttling {said}. Check the quota, or lower the concurrency.")
        return self.failure(f"failed {said}")


async def _give_up_without_quota(response: Any) -> None:
    """Waiting mends a rate limit and not a spent quota. Only the error's code tells them apart."""
    if response.status_code != 429:
        return
    try:
        code = json.loads(await response.aread())["error"]["code"]
    except (ValueError, LookupError, TypeError):
        return
    if code == "insufficient_quota":
        response.headers["x-should-retry"] = "false"
