"""HTTP to one server: retries, a deadline, a size limit, and replies that hold no secret."""

import asyncio
import json
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
from pydantic_core import from_json

from emdash_guard.backends.base import Spending
from emdash_guard.backends.endpoint.address import Address, Redactor
from emdash_guard.backends.endpoint.budgets import Ceiling
from emdash_guard.backends.endpoint.replies import (
    ErrorBody,
    ExchangeError,
    FatalError,
    Outage,
    Refusal,
    budget_in,
)
from emdash_guard.backends.vllm.steering import DIAL_KEY
from emdash_guard.errors import BackendError

RETRIES = 4
FIRST_WAIT = 0.5
THROTTLE_PATIENCE = 90.0
"""Seconds to wait for a rate limit. One that lasts longer is not a limit per minute."""
_LONGEST_WAIT = 10.0
_CONNECT_SECONDS = 5
_REPLY_BYTES = 2**20
_BYTES_PER_TOKEN = 32
_BYTES_PER_READING = 128
_LISTING_BYTES = 2**24
_PAGE_BYTES = 2**13
_WRONG_PLACE = "Check the model's name, and that the URL ends in /v1."
_FATAL = {
    401: ("denied access", "Check the key in {key_variable}."),
    402: ("wants payment", "Check the account's credit."),
    404: ("found nothing", _WRONG_PLACE),
    405: ("takes no such request", _WRONG_PLACE),
    501: ("takes no such request", _WRONG_PLACE),
}
_TEMPORARY = (408, 409, 425)
# These log the status line and the headers, where a server may repeat the key.
_HTTP_LOGS = ("httpx2", "httpcore2.http11")


class Connection:
    """`timeout` covers all the tries of one request, but not the waits for a rate limit."""

    def __init__(
        self,
        address: Address,
        timeout: float,
        key_variable: str,
        spending: Spending | None = None,
        ceiling: Ceiling | None = None,
    ) -> None:
        self._ceiling = ceiling
        self._spending = spending or Spending()
        self.url = address.url
        self._timeout = timeout
        self._key_variable = key_variable
        self._redactor = Redactor(address.secrets)
        self._throttled_since: float | None = None
        self._throttled = asyncio.Lock()
        self._client = httpx2.AsyncClient(
            base_url=address.url,
            headers={"Content-Type": "application/json", **address.headers},
            timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=None),
            follow_redirects=True,
        )
        for name in _HTTP_LOGS:
            logging.getLogger(name).addFilter(self._redact_log)

    async def get(self, path: str) -> Any:
        """The JSON at a path, or None if the server has none there."""
        try:
            return await self._retried(path, None)
        except ExchangeError as failure:
            if failure.status is None:
                raise
            return None

    async def post(self, path: str, body: dict[str, Any], *, retry: bool = True) -> Any:
        """The parsed reply, which has `choices`."""
        body = body | {"stream": False}  # some servers stream unless they are told not to
        if retry:
            return await self._retried(path, body)
        return await self._send(path, body, self._timeout)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncIterator[Any]:
        """The chunks of a streamed reply. It is not retried, since some may have been shown."""
        sent, waits = json.dumps(body | {"stream": True}), self._client.timeout.as_dict()
        patience = httpx2.Timeout(**waits | {"read": self._timeout})
        try:
            async with self._client.stream(
                "POST", path, content=sent, timeout=patience
            ) as response:
                if not response.is_success:
                    raise self._explain(response.status_code, self._parsed(await response.aread()))
                async for event in httpx2.EventSource(response):
                    if event.data == "[DONE]":
                        return
                    yield self._completion(self._parsed(event.data.encode()))
        except httpx2.HTTPError as error:
            raise self._unreachable(error) from None
        raise Outage(self.url, "dropped the connection before its reply had ended.")

    async def __aenter__(self) -> "Connection":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def failure(self, what: str) -> BackendError:
        return BackendError(f"The server at {self.url} {what}")

    def quote(self, said: Any) -> str:
        """The start of what a server said, with control characters escaped."""
        text = said if isinstance(said, str) else json.dumps(said, ensure_ascii=False)
        return repr(self._redactor.message(text)[:400])

    async def close(self) -> None:
        await self._client.aclose()
        for name in _HTTP_LOGS:
            logging.getLogger(name).removeFilter(self._redact_log)

    async def _retried(self, path: str, body: dict[str, Any] | None) -> Any:
        deadline, faults, backoff = time.monotonic() + self._timeout, 0, FIRST_WAIT
        async with AsyncExitStack() as turn:
            has_turn = False
            while True:
                try:
                    return await self._send(path, body, deadline - time.monotonic())
                except Outage as outage:
                    now = time.monotonic()
                    wait = max(outage.retry_after or 0, backoff * random.uniform(0.75, 1))
                    backoff = min(2 * backoff, _LONGEST_WAIT)
                    throttled = outage.status == 429
                    faults += not throttled
                    give_up = self._throttle_deadline(outage, now) if throttled else deadline
                    if faults > RETRIES or now + wait >= give_up:
                        if isinstance(
                            outage.__context__, httpx2.ConnectError | httpx2.ConnectTimeout
                        ):
                            raise FatalError(self.url, outage.what) from None
                        raise
                if throttled and not has_turn:
                    # One request waits a rate limit out, so that the rest do not each keep trying.
                    await turn.enter_async_context(self._throttled)
                    has_turn = True
                await asyncio.sleep(max(now + wait - time.monotonic(), 0))
                if throttled:
                    deadline = time.monotonic() + self._timeout

    def _throttle_deadline(self, outage: Outage, now: float) -> float:
        self._throttled_since = self._throttled_since or now
        patience = self._timeout if outage.retry_after else THROTTLE_PATIENCE
        return self._throttled_since + min(patience, self._timeout)

    async def _send(self, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        sent = None if body is None else json.dumps(body).encode()
        limit = _LISTING_BYTES if body is None else _limit(body) + len(sent or b"")
        content = bytearray()
        budget = budget_in(body or {})
        if sent:
            self._spending.require_room(1)
            if self._ceiling:
                self._ceiling.reserve(budget)
            self._spending.requests += 1
        try:
            stream = self._client.stream("POST" if sent else "GET", path, content=sent)
            async with asyncio.timeout(seconds), stream as response:
                async for chunk in response.aiter_bytes():
                    content += chunk
                    if len(content) > limit:
                        break
        except TimeoutError:
            what = f"gave no answer within {self._timeout:g} seconds."
            raise ExchangeError(self.url, what) from None
        except httpx2.RequestError as error:
            if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
                self._settle(budget, 0)
            raise self._unreachable(error) from None
        if len(content) > limit and response.is_success:
            what = f"sent a reply over the size limit of {limit / 2**20:.1f} MiB."
            raise ExchangeError(self.url, what, response.status_code)
        reply = self._parsed(content)
        if not response.is_success:
            self._settle(budget, 0)
            raise self._explain(response.status_code, reply, _retry_after(response.headers))
        if body is None:
            return None if isinstance(reply, str) else reply
        return self._completion(reply, budget)

    def _settle(self, budget: int, written: int) -> None:
        """Until this is called, a request counts as having written its whole budget."""
        if self._ceiling:
            self._ceiling.settle(budget, written)

    def _unreachable(self, error: Exception) -> Outage:
        cause = self.quote(str(error) or type(error).__name__)
        return Outage(self.url, f"cannot be reached, or dropped the connection: {cause}.")

    def _parsed(self, content: bytes | bytearray) -> Any:
        try:
            return self._redactor.data(from_json(content))
        except ValueError:
            return self._redactor.data(content[:_PAGE_BYTES].decode(errors="replace"))

    def _completion(self, reply: Any, budget: int = 0) -> Any:
        match reply:
            # A router that has begun its reply can no longer change the status.
            case {"error": {"code": int() | str() as code}} if str(code) in map(
                str, range(400, 600)
            ):
                if int(code) < 500:
                    self._settle(budget, 0)
                raise self._explain(int(code), reply)
            case {"error": error} if error:
                raise Outage(self.url, f"failed: {self.quote(reply)}.", 200)
            case {"choices": [dict(), *_]}:
                self._throttled_since = None
                self._count_tokens(reply.get("usage"), budget)
                return reply
        raise Outage(
            self.url, f"sent something that is not a completion: {self.quote(reply)}.", 200
        )

    def _count_tokens(self, usage: Any, budget: int) -> None:
        match usage:
            case {"prompt_tokens": int(read), "completion_tokens": int(written)}:
                total = usage.get("total_tokens")  # some count reasoning there alone
                written = max(written, total - read if isinstance(total, int) else 0)
                self._settle(budget, written)
                self._spending.tokens += written
                self._spending.prompt_tokens += read

    def _explain(self, status: int, reply: Any, retry_after: float | None = None) -> ExchangeError:
        said, body = f"(HTTP {status}): {self.quote(reply)}.", ErrorBody.read(reply)
        if status in _FATAL:
            what, advice = _FATAL[status]
            advice = advice.format(key_variable=self._key_variable)
            return FatalError(self.url, f"{what} {said} {advice}", status)
        # Waiting helps with a rate limit, but not with a spent quota. Only the code tells which.
        if "insufficient_quota" in body.codes:
            return FatalError(self.url, f"says that the quota is spent {said}", status)
        if status == 429:
            what = f"is throttling {said} Check the quota, or lower --emdash-concurrency."
            return Outage(self.url, what, status, retry_after)
        if status >= 500 or status in _TEMPORARY:
            return Outage(self.url, f"failed {said}", status, retry_after)
        return Refusal(self.url, f"refused a request {said}", status, body)

    def _redact_log(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._redactor.message(record.getMessage()), ()
        return True


def _limit(body: dict[str, Any]) -> int:
    readings = _BYTES_PER_READING * (DIAL_KEY in body.get("vllm_xargs", {}))
    return _REPLY_BYTES + (_BYTES_PER_TOKEN + readings) * budget_in(body)


def _retry_after(headers: httpx2.Headers) -> float | None:
    """The header holds seconds or a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return None
