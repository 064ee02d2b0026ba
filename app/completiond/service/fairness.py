"""Keep a large request from filling the engine's queue ahead of small ones.

Engines serve first come, first served. So a request hands over its sequences only as there is
room, and waits in its own lane for the rest.
"""

import asyncio
import time
from dataclasses import dataclass

from completiond.engines.base import Load

_USABLE = 7 / 8
"""The rest of the engine is left free for the first sequence of whoever comes next."""


class Shares:
    def __init__(self, capacity: Load) -> None:
        self.limits = [amount * _USABLE for amount in capacity]
        self.total = [0.0] * len(capacity)
        self.lanes = 0


class Lane:
    """One request's part of the engine: what is free, or else an equal share."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._used = [0.0] * len(shares.total)
        self._freed = asyncio.Event()

    def __enter__(self) -> None:
        self._shares.lanes += 1

    def __exit__(self, *_: object) -> None:
        self.give_back(Load(*self._used))
        self._shares.lanes -= 1

    async def enter(self, load: Load) -> "Place":
        while not self._has_room(load):
            self._freed.clear()
            await self._freed.wait()
        self._add(load, 1)
        return Place(self, load)

    def give_back(self, load: Load) -> None:
        self._add(load, -1)
        self._freed.set()

    def _has_room(self, load: Load) -> bool:
        shares = self._shares
        return all(
            not used or total + more <= limit or used + more <= limit / shares.lanes
            for more, used, total, limit in zip(
                load, self._used, shares.total, shares.limits, strict=True
            )
        )

    def _add(self, load: Load, sign: int) -> None:
        for kind, amount in enumerate(load):
            self._used[kind] += sign * amount
            self._shares.total[kind] += sign * amount


@dataclass(slots=True)
class Place:
    """What one sequence holds of its lane."""

    lane: Lane
    load: Load

    def prefilled(self) -> None:
        self.lane.give_back(Load(0, self.load.prefill_tokens, 0))
        self.load = self.load._replace(prefill_tokens=0)

    def leave(self) -> None:
        self.lane.give_back(self.load)


class Pacer:
    """Await it inside a long loop, so that other requests and other threads get their turns."""

    def __init__(self) -> None:
        self._rested = time.thread_time()

    async def __call__(self) -> None:
        if time.thread_time() - self._rested > 0.003:
            # A real sleep: a mere yield would keep the GIL from the embedded engine's thread.
            await asyncio.sleep(0.002)
            self._rested = time.thread_time()
