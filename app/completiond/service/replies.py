"""One budget of memory for all the replies in progress."""

import asyncio
from collections import deque
from contextlib import suppress

from completiond.core.errors import overloaded
from completiond.settings import Settings

_SMALL_REPLY = 2**18
"""Replies up to this size never wait. `max_pending` bounds what they take together."""


class ReplyBudget:
    """What a request's prompts will take in its reply is set aside first, and it waits for room.

    Generated text is counted as it comes, since most requests stop far short of `max_tokens`. A
    reply that is alone is limited only by the limits on one reply.
    """

    def __init__(self, settings: Settings) -> None:
        self.limit, self.patience = settings.max_pending_reply_bytes, settings.client_timeout
        self.bytes = 0
        self.waiting: deque[tuple[Room, int, asyncio.Event]] = deque()

    def grant(self) -> None:
        """In order of arrival, so that small replies cannot starve a large one."""
        while self.waiting and (not self.bytes or self.bytes + self.waiting[0][1] <= self.limit):
            room, size, granted = self.waiting.popleft()
            room.bytes = size
            self.bytes += size
            granted.set()


class Room:
    """One reply's part of the budget."""

    def __init__(self, budget: ReplyBudget) -> None:
        self._budget = budget
        self.bytes = 0

    async def reserve(self, size: int) -> None:
        if size <= _SMALL_REPLY:
            return
        budget = self._budget
        budget.waiting.append(place := (self, size, granted := asyncio.Event()))
        budget.grant()
        try:
            async with asyncio.timeout(budget.patience):
                await granted.wait()
        except TimeoutError:
            raise self._no_room(size) from None
        finally:
            with suppress(ValueError):
                budget.waiting.remove(place)
            budget.grant()

    def grow(self, size: int) -> None:
        """Count it as at least `size` bytes. Work is thrown away only at twice the budget."""
        budget = self._budget
        if size > max(self.bytes, _SMALL_REPLY):
            others = budget.bytes - self.bytes
            if others and others + size > 2 * budget.limit:
                raise self._no_room(size)
            budget.bytes, self.bytes = others + size, size

    def close(self) -> None:
        budget = self._budget
        if self.bytes or budget.waiting:
            budget.waiting = deque(place for place in budget.waiting if place[0] is not self)
            budget.bytes -= self.bytes
            self.bytes = 0
            budget.grant()

    def _no_room(self, size: int) -> Exception:
        others = self._budget.bytes - self.bytes
        return overloaded(f"has {others} bytes of replies in progress, and no room for {size} more")
