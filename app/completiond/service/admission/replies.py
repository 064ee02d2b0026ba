"""One budget of memory for all the replies in progress."""

import asyncio
from itertools import count

from completiond.core.errors import overloaded
from completiond.engines.peers import Poller, Tally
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
        self.bytes = Tally("replies")
        self.ever_granted = Tally("granted replies")
        self._poller = Poller(self.grant)
        self.waiting: dict[Room, tuple[int, asyncio.Event]] = {}
        self.granted: set[Room] = set()
        self.arrivals = count()

    def grant(self) -> None:
        """Whatever fits goes at once. The first in line does not count those that have passed it,
        so they cannot starve it. That may take the total up to twice the budget for a while."""
        for room, (size, granted) in list(self.waiting.items()):
            taken = self.bytes.total
            if room is next(iter(self.waiting)):
                taken -= sum(each.bytes for each in self.granted if each.arrival > room.arrival)
                if self.bytes.total + size <= 2 * self.limit:
                    taken -= min(
                        self.bytes.of_peers, self.ever_granted.of_peers - room.peers_before
                    )
            if not taken or taken + size <= self.limit:
                del self.waiting[room]
                self.granted.add(room)
                room.bytes = size
                self.bytes.add(size)
                self.ever_granted.add(size)
                granted.set()
        if self.waiting:
            self._poller.look_again()


class Room:
    """One reply's part of the budget."""

    def __init__(self, budget: ReplyBudget) -> None:
        self._budget = budget
        self.bytes = self.arrival = 0
        self.peers_before = 0.0
        """What other processes had been granted in all, when it began to wait."""

    async def reserve(self, size: int) -> None:
        if size <= _SMALL_REPLY:
            return
        budget = self._budget
        self.arrival, granted = next(budget.arrivals), asyncio.Event()
        self.peers_before = budget.ever_granted.of_peers
        budget.waiting[self] = size, granted
        budget.grant()
        try:
            async with asyncio.timeout(budget.patience):
                await granted.wait()
        except TimeoutError:
            raise self._no_room(size) from None
        finally:
            if budget.waiting.pop(self, None):
                budget.grant()

    def grow(self, size: int) -> None:
        """Count it as at least `size` bytes. Work is thrown away only at twice the budget."""
        budget = self._budget
        if size > max(self.bytes, _SMALL_REPLY):
            others = budget.bytes.total - self.bytes
            if others and others + size > 2 * budget.limit:
                raise self._no_room(size)
            budget.bytes.add(size - self.bytes)
            self.bytes = size

    def close(self) -> None:
        budget = self._budget
        if self.bytes or self in budget.waiting:
            budget.waiting.pop(self, None)
            budget.granted.discard(self)
            budget.bytes.add(-self.bytes)
            self.bytes = 0
            budget.grant()

    def _no_room(self, size: int) -> Exception:
        others = int(self._budget.bytes.total) - self.bytes
        return overloaded(f"has {others} bytes of replies in progress, and no room for {size} more")
