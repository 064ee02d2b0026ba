"""How many requests are in hand, how many bytes their bodies take, and who is refused."""

import asyncio
import gc
from collections.abc import Awaitable
from typing import TypeVar

from completiond.core.errors import CompletionError
from completiond.settings import Settings

T = TypeVar("T")
_SMALL_BODY = 2**16
"""Bodies up to this size are always let in. `max_pending` bounds what they take together."""


class Admission:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.tickets: set[Ticket] = set()
        self.bytes = 0
        self._uncollected = 0

    def admit(self) -> "Ticket":
        if len(self.tickets) >= self._settings.max_pending:
            raise _overloaded(f"has {len(self.tickets)} requests in hand, which is its limit")
        ticket = Ticket(self)
        self.tickets.add(ticket)
        return ticket

    def reserve(self, ticket: "Ticket", size: int) -> None:
        """Count a request's body as at least `size` bytes until its ticket is closed, or refuse.

        A body may take half of what is free, so large ones always leave room for smaller ones. A
        lone body is limited by `max_body_bytes` only.
        """
        if size <= max(ticket.bytes, _SMALL_BODY):
            return
        others = self.bytes - ticket.bytes
        if others and size > (self._settings.max_pending_bytes - others) / 2:
            raise _overloaded(
                f"has {others} bytes of request bodies in hand, and no room for {size} more"
            )
        self._uncollected += size - ticket.bytes
        self.bytes, ticket.bytes = others + size, size
        if self._uncollected > self._settings.max_pending_bytes + self.bytes:
            # Streams and aborted jobs leave their prompts in reference cycles. Python's collector
            # counts objects and not bytes, so it would let many budgets' worth pile up.
            gc.collect()
            self._uncollected = self.bytes


class Ticket:
    """One request's place among those in hand, from its first byte until it is closed."""

    def __init__(self, admission: Admission) -> None:
        self.bytes = 0
        self._admission = admission
        self._error: CompletionError | None = None
        self._scope: asyncio.Timeout | None = None

    async def run(self, step: Awaitable[T]) -> T:
        """Await a step of reading or checking the request, unless `interrupt` cancels it."""
        # A timeout with no deadline is asyncio's way to cancel one block and not its whole task.
        scope = asyncio.timeout(0 if self._error else None)
        try:
            async with scope as self._scope:
                result = await step
        except TimeoutError:
            if not scope.expired():
                raise
        finally:
            self._scope = None
        if self._error:
            raise self._error
        return result

    def interrupt(self, error: CompletionError) -> None:
        """Make the current step and any later one raise this error."""
        if not self._error:
            self._error = error
            if self._scope:
                self._scope.reschedule(0)

    def transfer(self) -> "Ticket":
        """The same place for a new owner. Closing this ticket no longer frees it."""
        successor = Ticket(self._admission)
        successor.bytes, self.bytes = self.bytes, 0
        self._admission.tickets.add(successor)
        self.close()
        return successor

    def close(self) -> None:
        self._admission.tickets.discard(self)
        self._admission.bytes -= self.bytes
        self.bytes = 0
        self._error = None  # Its traceback would keep the body alive in a reference cycle.


def _overloaded(state: str) -> CompletionError:
    return CompletionError(f"The server {state}. Try again.", status=429, code="overloaded")
