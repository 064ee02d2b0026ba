"""Whole and streamed responses, each of which drops a client that stops reading."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from urllib.parse import quote

import orjson
from sse_starlette import EventSourceResponse
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from completiond.core.errors import CompletionError
from completiond.service.admission.waiting import guard_waits

_SLICE = 2**18
_HEADER_BYTES = 2048
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
"""JSON may hold these as they are, but clients that use `str.splitlines` cut an event at them."""


class EventStream(EventSourceResponse):
    """Server-sent events. Chunks that are ready together go out in one write.

    The library sends the headers, keep-alives and ending, and notices a client that leaves. Chunks
    go around it, since the timeout that it sets up for each write is costly on a busy server.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[list[bytes]],
        failure: Callable[[CompletionError], object],
        ignored: Sequence[str],
        done: bytes = b"",
    ) -> None:
        self._writing_since = time.monotonic()  # The headers come first.
        super().__init__(
            self._events(chunks, failure, done),
            headers=_ignored_header(ignored),
            sep="\n",
            data_sender_callable=self._watch_reader,
            shutdown_grace_period=2,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._write, self._timeout = send, scope["app"].state.settings.client_timeout
        await super().__call__(scope, receive, send)

    async def _events(
        self,
        chunks: AsyncGenerator[list[bytes]],
        failure: Callable[[CompletionError], object],
        ending: bytes,
    ) -> AsyncGenerator[bytes]:
        self._writing_since = math.inf
        try:
            async for batch in chunks:
                body = _as_events(batch)
                self._writing_since = time.monotonic()
                await self._write({"type": "http.response.body", "body": body, "more_body": True})
                self._writing_since = math.inf
        except CompletionError as error:
            ending = _as_events([orjson.dumps(failure(error))])
        self._writing_since = time.monotonic()
        if ending:
            yield ending

    async def _watch_reader(self) -> None:
        while time.monotonic() - self._writing_since < self._timeout:  # noqa: ASYNC110
            await asyncio.sleep(self._timeout / 4)
        raise TimeoutError


def _as_events(documents: list[bytes]) -> bytes:
    events = b"data: " + b"\n\ndata: ".join(documents) + b"\n\n"
    if not events.isascii():
        for raw, escaped in _LINE_BREAKS:
            events = events.replace(raw, escaped)
    return events


class JsonReply(Response):
    """Sent in slices, so that a client which stops reading a large one is noticed and dropped."""

    media_type = "application/json"

    def __init__(self, content: object, ignored: Sequence[str] = ()) -> None:
        body = content if isinstance(content, bytes) else orjson.dumps(content)
        super().__init__(body, headers=_ignored_header(ignored))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        timeout = partial(asyncio.timeout, scope["app"].state.settings.client_timeout)
        # Even the headers wait, if an earlier reply on this connection lies unread.
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        await guard_waits(send(start), timeout)
        for at in range(0, len(self.body), _SLICE):
            part, more = self.body[at : at + _SLICE], at + _SLICE < len(self.body)
            message = {"type": "http.response.body", "body": part, "more_body": more}
            await guard_waits(send(message), timeout)


def _ignored_header(names: Sequence[str]) -> dict[str, str]:
    listed = ", ".join(quote(name, safe="") for name in names)
    if len(listed) > _HEADER_BYTES:
        listed = listed[:_HEADER_BYTES].rpartition(" ")[0] + " ..."
    return {"X-Ignored-Parameters": listed.strip()} if names else {}
