"""One HTTP request to a dialect: its body in, and a job's output out."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import orjson
from sse_starlette import EventSourceResponse
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from completiond.core.errors import CompletionError, unavailable
from completiond.core.rules import Style
from completiond.dialects.body import client_left, parse_json, read_bytes
from completiond.service.admission import Ticket
from completiond.service.aside import aside
from completiond.service.job import Job
from completiond.service.service import Service

T = TypeVar("T")
_SLICE = 2**18
_HEADER_BYTES = 2048
_LINE_BREAKS = [(chr(code).encode(), b"\\u%04x" % code) for code in (0x85, 0x2028, 0x2029)]
"""JSON may hold these as they are, but clients that use `str.splitlines` cut an event at them."""


def service_of(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise unavailable("The model is still loading.", "loading")
    return service


async def read_body(request: Request) -> dict[str, Any]:
    """From here on the request is in hand, until its job or the middleware closes its ticket."""
    service = service_of(request)
    ticket = request.state.ticket = service.arrive()
    reserve = partial(service.admission.reserve, ticket)
    data = await ticket.run(read_bytes(request, service.settings, reserve))
    return await prepare(request, data, lambda: parse_json(data, service.settings))


async def prepare(request: Request, data: object, work: Callable[[], T]) -> T:
    """Work on a body as `aside` does, for as long as the client waits and the server runs."""
    ticket: Ticket = request.state.ticket
    with on_disconnect(request, lambda: ticket.interrupt(client_left())):
        return await ticket.run(aside(data, work))


async def start_job(request: Request, fields: Mapping[str, Any], style: Style | None) -> Job:
    """Start a job for the caller to close. A client that leaves first cancels its validation."""
    ticket: Ticket = request.state.ticket
    with on_disconnect(request, lambda: ticket.interrupt(client_left())):
        return await service_of(request).submit(fields, style, ticket)


async def submit(request: Request, fields: Mapping[str, Any], style: Style | None = None) -> Job:
    """Start a job that lasts as long as this request. The outermost middleware closes it."""
    job = request.state.job = await start_job(request, fields, style)
    return job


async def reply(request: Request, job: Job, rendering: Awaitable[bytes]) -> Response:
    """An unstreamed reply. A client that leaves while it is being made cancels the job."""
    with on_disconnect(request, job.close):
        return JsonReply(await rendering, job.plan.ignored)


@contextmanager
def on_disconnect(request: Request, callback: Callable[[], None]) -> Iterator[None]:
    """Call back if the client leaves during the block. The body must have been read."""
    watcher: asyncio.Handle | asyncio.Task[None]

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        callback()

    def start() -> None:
        nonlocal watcher
        watcher = asyncio.create_task(watch())

    # A block that never waits, as for a small request, is spared the cost of a task.
    watcher = asyncio.get_running_loop().call_soon(start)
    try:
        yield
    finally:
        watcher.cancel()


def stream(
    request: Request,
    job: Job,
    chunks: AsyncGenerator[list[bytes]],
    failure: Callable[[CompletionError], object],
    done: bytes = b"",
) -> Response:
    patience = service_of(request).settings.client_timeout
    return _EventStream(chunks, failure, done, patience, _ignored_header(job.plan.ignored))


class _EventStream(EventSourceResponse):
    """Server-sent events. Chunks that are ready together go out in one write.

    The library sends the headers, keep-alives and ending, and notices a client that leaves. Chunks
    go around it, since the timeout that it sets up for each write is costly on a busy server.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[list[bytes]],
        failure: Callable[[CompletionError], object],
        done: bytes,
        patience: float,
        headers: dict[str, str],
    ) -> None:
        self._writing_since = math.inf
        super().__init__(
            self._events(chunks, failure, done),
            headers=headers,
            sep="\n",
            data_sender_callable=partial(self._watch_reader, patience),
            shutdown_grace_period=2,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._write = send
        await super().__call__(scope, receive, send)

    async def _events(
        self,
        chunks: AsyncGenerator[list[bytes]],
        failure: Callable[[CompletionError], object],
        ending: bytes,
    ) -> AsyncGenerator[bytes]:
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

    async def _watch_reader(self, patience: float) -> None:
        while time.monotonic() - self._writing_since < patience:  # noqa: ASYNC110
            await asyncio.sleep(patience / 4)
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
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        for at in range(0, len(self.body), _SLICE):
            part, more = self.body[at : at + _SLICE], at + _SLICE < len(self.body)
            async with asyncio.timeout(scope["app"].state.settings.client_timeout):
                await send({"type": "http.response.body", "body": part, "more_body": more})


def _ignored_header(names: Sequence[str]) -> dict[str, str]:
    listed = ", ".join(quote(name, safe="") for name in names)
    if len(listed) > _HEADER_BYTES:
        listed = listed[:_HEADER_BYTES].rpartition(" ")[0] + " ..."
    return {"X-Ignored-Parameters": listed.strip()} if names else {}
