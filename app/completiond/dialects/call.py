"""One HTTP request to a dialect. It owns the request's ticket and job until the reply is sent."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from completiond.core.errors import unavailable
from completiond.core.options import DialectOptions
from completiond.dialects.body import client_left, parse_json, read_bytes
from completiond.service.completion import CompletionJob
from completiond.service.job import Job
from completiond.service.offload import offload
from completiond.service.service import Service

T = TypeVar("T")
OUTCOME = ContextVar[dict[str, int]]("outcome")
"""Fields for the request's log line. The server sets it, and a call adds how its job ended."""


def service_of(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise unavailable("The model is still loading.", "loading")
    return service


class Call:
    def __init__(self, request: Request, owned: ExitStack) -> None:
        self.request = request
        self.service = service_of(request)
        self.ticket = owned.enter_context(self.service.admit())
        self.owned = owned

    async def body(self) -> dict[str, Any]:
        settings = self.service.settings
        reserve = partial(self.service.admission.reserve, self.ticket)
        data = await self.ticket.run(read_bytes(self.request, settings, reserve))
        return await self.offload(data, lambda: parse_json(data, settings))

    async def offload(self, data: object, work: Callable[[], T]) -> T:
        """Work on a body off the event loop, for as long as the client waits."""
        return await self.wait(self.ticket.run(offload(data, work)))

    async def complete(
        self, fields: Mapping[str, Any], options: DialectOptions | None = None
    ) -> CompletionJob:
        job = await self.wait(self.service.completion(self.ticket, fields, options))
        self.start(job)
        return job

    def start(self, job: Job[Any]) -> None:
        self.owned.callback(_report, job, OUTCOME.get())
        self.owned.enter_context(job)

    async def wait(self, step: Awaitable[T]) -> T:
        """Await a step of the ticket or its job. If the client leaves, the step fails at once."""
        with on_disconnect(self.request, lambda: self.ticket.interrupt(client_left())):
            return await step


async def _open(request: Request) -> AsyncIterator[Call]:
    with ExitStack() as owned:
        yield Call(request, owned)


Admitted = Annotated[Call, Depends(_open)]
"""A route's parameter. FastAPI leaves the block above once the whole reply has been sent."""


def _report(job: Job[Any], outcome: dict[str, int]) -> None:
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        outcome[name] = getattr(job, name)
    if job.error:
        outcome["status"] = job.error.status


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
