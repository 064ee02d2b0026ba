"""How many requests are in progress, how many bytes their bodies take, and who is refused."""

import asyncio
import gc
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple, TypeVar, get_args

from completiond.core.errors import CompletionError, overloaded, unavailable
from completiond.engines.peers import PEERS, Tally
from completiond.service.admission.replies import ReplyBudget, Room
from completiond.service.admission.waiting import guard_waits
from completiond.service.metrics import AdapterUse, Metrics
from completiond.settings import Settings

T = TypeVar("T")
Kind = Literal["requests", "changes"]
_SMALL_BODY = 2**16
"""Bodies up to this size are always let in. `max_pending` bounds what they take together."""
_MOST_CHANGES = 256
"""Requests that change the server have places of their own, since a pause may hold all others."""


class Admission:
    """Its limits and totals are those of all request processes together."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._settings, self._metrics = settings, metrics
        self._tickets: set[Ticket] = set()
        self._in_progress = {kind: Tally(kind) for kind in get_args(Kind)}
        self._uncollected = 0
        self.bytes = Tally("bodies")
        self.replies = ReplyBudget(settings)
        self.draining = False

    @property
    def pending(self) -> int:
        return int(self._metrics.pending.total)

    @contextmanager
    def admit(self, kind: Kind = "requests") -> Iterator["Ticket"]:
        """Count a request as in progress for the length of the block, or refuse it."""
        if self.draining:
            raise shutting_down()
        most = self._settings.max_pending if kind == "requests" else _MOST_CHANGES
        if (in_progress := self._in_progress[kind]).total >= most:
            raise overloaded(f"has {most} {kind} in progress, which is its limit")
        in_progress.add(1)
        self._metrics.pending.add(1)
        self._tickets.add(ticket := Ticket(Room(self.replies), self._metrics.queued))
        try:
            yield ticket
        finally:
            ticket.pins.close()
            ticket.room.close()
            self._tickets.remove(ticket)
            in_progress.add(-1)
            self._metrics.pending.add(-1)
            self.bytes.add(-ticket.bytes)
            ticket.queued = 0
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
        others = int(self.bytes.total) - ticket.bytes
        if others and size > (self._settings.max_pending_bytes - others) / 2:
            raise overloaded(
                f"has {others} bytes of request bodies in progress, and no room for {size} more"
            )
        self._uncollected += arrived - ticket.bytes
        self.bytes.add(arrived - ticket.bytes)
        ticket.bytes = arrived
        if self._uncollected > self._settings.max_pending_bytes / PEERS.count + self.bytes.own:
            # Streams and aborted jobs leave their prompts in reference cycles. Python's collector
            # counts objects and not bytes, so it would let many budgets' worth pile up.
            gc.collect()
            self._uncollected = int(self.bytes.own)


class Identity(NamedTuple):
    """The model or adapter that answers a request, as its reply names it."""

    name: str
    fingerprint: str


class Ticket:
    """One request's place among those in progress, from its first byte to its last."""

    def __init__(self, room: Room, all_queued: Tally) -> None:
        self.room = room
        """For its reply."""
        self.bytes = 0
        """Of its body."""
        self._queued, self._all_queued = 0, all_queued
        self.client = ""
        """Tells API keys apart, where the server has several. They share no cache."""
        self.path_name: str | None = None
        """The engine, deployment or endpoint in its URL. It matters only if it is an adapter."""
        self.identity: Identity | None = None
        self.adapter_use: AdapterUse | None = None
        self.pins = ExitStack()
        """Keeps its adapter's weights in the engine, until a job takes that over."""
        self.on_interrupt: Callable[[CompletionError], None] | None = None
        self.error: CompletionError | None = None
        self._scope: asyncio.Timeout | None = None

    @property
    def queued(self) -> int:
        """Its sequences that the engine does not have yet."""
        return self._queued

    @queued.setter
    def queued(self, count: int) -> None:
        self._all_queued.add(count - self._queued)
        self._queued = count

    async def run(self, step: Awaitable[T]) -> T:
        """Await a step of reading or checking the request, unless `interrupt` cancels it."""
        try:
            result = await guard_waits(step, self._open_scope)
        except TimeoutError:
            if not (self._scope and self._scope.expired()):
                raise
        finally:
            self._scope = None
        if self.error:
            raise self.error
        return result

    def _open_scope(self) -> asyncio.Timeout:
        """A timeout with no deadline is asyncio's way to cancel one block, and not its task."""
        self._scope = asyncio.timeout(0 if self.error else None)
        return self._scope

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
