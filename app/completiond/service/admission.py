"""How many requests are in progress, how many bytes their bodies take, and who is refused."""

import asyncio
import gc
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple, TypeVar

from completiond.core.errors import CompletionError, overloaded, unavailable
from completiond.service.metrics import Metrics
from completiond.service.replies import ReplyBudget, Room
from completiond.settings import Settings

T = TypeVar("T")
Kind = Literal["requests", "changes"]
_SMALL_BODY = 2**16
"""Bodies up to this size are always let in. `max_pending` bounds what they take together."""
_MOST_CHANGES = 256
"""Requests that change the server have places of their own, since a pause may hold all others."""


class Admission:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings = settings
        self._tickets: set[Ticket] = set()
        self._in_progress = Counter[Kind]()
        self._uncollected = 0
        self.bytes = 0
        self.replies = ReplyBudget(settings)
        self.draining = False
        metrics.pending.set_function(lambda: self.pending)
        metrics.queued.set_function(lambda: sum(ticket.queued for ticket in self._tickets))

    @property
    def pending(self) -> int:
        return len(self._tickets)

    @contextmanager
    def admit(self, kind: Kind = "requests") -> Iterator["Ticket"]:
        """Count a request as in progress for the length of the block, or refuse it."""
        if self.draining:
            raise shutting_down()
        most = self._settings.max_pending if kind == "requests" else _MOST_CHANGES
        if self._in_progress[kind] >= most:
            raise overloaded(f"has {most} {kind} in progress, which is its limit")
        self._in_progress[kind] += 1
        self._tickets.add(ticket := Ticket(Room(self.replies)))
        try:
            yield ticket
        finally:
            ticket.pins.close()
            ticket.room.close()
            self._tickets.remove(ticket)
            self._in_progress[kind] -= 1
            self.bytes -= ticket.bytes
            # The old one's traceback would keep the body alive in a reference cycle.
            ticket.error = ticket.error and cancelled()

    def end_all(self, error: CompletionError) -> None:
        self.draining = True
        for ticket in self._tickets:
            ticket.interrupt(error)

    def reserve(self, ticket: "Ticket", arrived: int, size: int) -> None:
        """Count the bytes that have arrived of a body, or refuse it if all `size` would not fit.

        A body may take half of what is free, so large ones always leave room for smaller ones. A
        lone body is limited by `max_body_bytes` only.
        """
        if size <= max(ticket.bytes, _SMALL_BODY):
            return
        others = self.bytes - ticket.bytes
        if others and size > (self._settings.max_pending_bytes - others) / 2:
            raise overloaded(
                f"has {others} bytes of request bodies in progress, and no room for {size} more"
            )
        self._uncollected += arrived - ticket.bytes
        self.bytes, ticket.bytes = others + arrived, arrived
        if self._uncollected > self._settings.max_pending_bytes + self.bytes:
            # Streams and aborted jobs leave their prompts in reference cycles. Python's collector
            # counts objects and not bytes, so it would let many budgets' worth pile up.
            gc.collect()
            self._uncollected = self.bytes


class Identity(NamedTuple):
    """The model or adapter that answers a request, as its reply names it."""

    name: str
    fingerprint: str


class Ticket:
    """One request's place among those in progress, from its first byte to its last."""

    def __init__(self, room: Room) -> None:
        self.room = room
        """For its reply."""
        self.bytes = 0
        """Of its body."""
        self.queued = 0
        """Its job's sequences that the engine does not have yet."""
        self.client = ""
        """Tells API keys apart, where the server has several. They share no cache."""
        self.path_name: str | None = None
        """The engine, deployment or endpoint in its URL. It matters only if it is an adapter."""
        self.identity: Identity | None = None
        self.pins = ExitStack()
        """Keeps its adapter's weights in the engine, until a job takes that over."""
        self.on_interrupt: Callable[[CompletionError], None] | None = None
        self.error: CompletionError | None = None
        self._scope: asyncio.Timeout | None = None

    async def run(self, step: Awaitable[T]) -> T:
        """Await a step of reading or checking the request, unless `interrupt` cancels it."""
        # A timeout with no deadline is asyncio's way to cancel one block and not its whole task.
        scope = asyncio.timeout(0 if self.error else None)
        try:
            async with scope as self._scope:
                result = await step
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._scope = None
        if self.error:
            raise self.error
        return result

    def interrupt(self, error: CompletionError) -> None:
        """Make the current step and any later one raise this error, and fail the job."""
        if not self.error:
            self.error = error
            if self._scope:
                self._scope.reschedule(0)
            if self.on_interrupt:
                self.on_interrupt(error)


def cancelled() -> CompletionError:
    return CompletionError("The request was cancelled.", status=499, code="cancelled")


def shutting_down() -> CompletionError:
    return unavailable("The server is shutting down.", "shutting_down")
