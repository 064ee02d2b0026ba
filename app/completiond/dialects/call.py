"""One HTTP request to a dialect. It owns the request's ticket and job until the reply is sent."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Annotated, Any, TypeVar

from fastapi import Depends, Request

from completiond.core.errors import unavailable
from completiond.core.request.options import DialectOptions
from completiond.dialects.body import client_left, parse_json, read_bytes
from completiond.service.admission.offload import offload
from completiond.service.admission.tickets import Kind, Ticket
from completiond.service.admission.waiting import guard_waits
from completiond.service.jobs.completion import CompletionJob
from completiond.service.jobs.job import Job
from completiond.service.service import Service

T = TypeVar("T")
_PARSED_AT_ONCE = 2**15
"""A body of fewer bytes takes less time to parse than to hand to a thread."""
_UNWATCHED_SECONDS = 0.25
"""A request that is answered sooner is spared the task that notices a client leaving."""


def service_of(request: Request) -> Service:
    service: Service | None = request.app.state.service
    if service is None:
        raise unavailable("The model is still loading.", "loading")
    return service


def client_of(request: Request) -> str:
    """An opaque name for the request's API key. It is empty unless the server has several."""
    client: str = request.scope.get("client_key", "")
    return client


class Call:
    """The server puts two things in a request's scope. It closes the `ExitStack` under "owned" once
    the whole reply has been sent, and then logs the fields under "outcome"."""

    def __init__(self, request: Request, kind: Kind = "requests") -> None:
        self.request = request
        self.service = service_of(request)
        self.owned: ExitStack[bool | None] = request.scope["owned"]
        self.ticket: Ticket = self.owned.enter_context(self.service.admit(kind))
        self.ticket.client = client_of(request)

    async def body(self) -> dict[str, Any]:
        settings = self.service.settings
        reserve = partial(self.service.admission.reserve, self.ticket)
        data = await self.ticket.run(read_bytes(self.request, settings, reserve))
        if len(data) < _PARSED_AT_ONCE:
            return parse_json(data, settings)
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
        self.owned.callback(_report, job, self.request.scope["outcome"])
        self.owned.enter_context(job)

    async def wait(self, step: Awaitable[T]) -> T:
        """Await a step of the ticket or its job. If the client leaves, the step fails."""
        return await guard_waits(step, partial(OnDisconnect, self.request, self._left))

    def _left(self) -> None:
        self.ticket.interrupt(client_left())


async def _open(request: Request) -> Call:
    return Call(request)


async def _open_change(request: Request) -> Call:
    return Call(request, "changes")


Admitted = Annotated[Call, Depends(_open)]
"""A route's parameter."""
AdmittedChange = Annotated[Call, Depends(_open_change)]
"""The same for a route that a trainer must reach even when the server is full."""


def _report(job: Job[Any], outcome: dict[str, int]) -> None:
    for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
        outcome[name] = getattr(job, name)
    if job.error:
        outcome["status"] = job.error.status


class OnDisconnect:
    """Calls back if the client leaves during the block. The body must have been read."""

    _watcher: asyncio.TimerHandle | asyncio.Task[None]

    def __init__(self, request: Request, callback: Callable[[], None]) -> None:
        self._request, self._callback = request, callback

    async def __aenter__(self) -> None:
        self._watcher = asyncio.get_running_loop().call_later(_UNWATCHED_SECONDS, self._start)

    async def __aexit__(self, *_: object) -> None:
        self._watcher.cancel()

    def _start(self) -> None:
        self._watcher = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        self._callback()
