"""One HTTP request, as the code that serves it sees it. No other request can reach it."""

import json
import re
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import Message, Send

from emdash_guard.backends.vllm.steering import READINGS_KEY

_OBJECT = re.compile(rb'(?:\A|^data: )\{(?=")', re.MULTILINE)


@dataclass
class Exchange:
    is_structured: bool = False
    """Whether the client constrained the answer. A parser may add constraints of its own."""
    readings: list[dict[str, Any]] | None = field(default=None, repr=False)
    """Those that have not been sent yet. None unless it asked for the dial."""

    def adding_readings(self, send: Send) -> Send:
        """Puts them in a reply's JSON, or in the next event of its stream."""
        waiting: list[Message] = []

        async def sending(message: Message) -> None:
            if message["type"] == "http.response.start" and self.readings is not None:
                if "content-length" in Headers(raw=message["headers"]):
                    waiting.append(message)
                    return
            elif self.readings is not None and (self.readings or waiting):
                message = {**message, "body": self._spliced(message.get("body", b""))}
                for start in waiting:
                    MutableHeaders(scope=start)["content-length"] = str(len(message["body"]))
                    await send(start)
                waiting.clear()
            await send(message)

        return sending

    def _spliced(self, body: bytes) -> bytes:
        if self.readings is None or not (opening := _OBJECT.search(body)):
            return body
        member = json.dumps({READINGS_KEY: {"tokens": self.readings}}, separators=(",", ":"))
        self.readings.clear()
        return b"%s%s,%s" % (body[: opening.end()], member[1:-1].encode(), body[opening.end() :])


CURRENT: ContextVar[Exchange | None] = ContextVar("emdash_exchange", default=None)
