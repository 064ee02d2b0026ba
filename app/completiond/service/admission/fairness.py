"""Keep a large request from filling the engine's queue ahead of small ones.

vLLM serves first come, first served. So a request hands over its sequences only as there is room.
It may fill the engine to 7/8, or to 15/16 while it has less than an equal share, so what is freed
goes to those that have least. The rest is for the first sequence of whoever comes next, which
never waits here.
"""

import asyncio
import time
from dataclasses import dataclass

from completiond.engines.base import EngineInfo, Load
from completiond.engines.peers import Poller, Tally

_LIMIT = 7 / 8
_LIMIT_WITHIN_SHARE = 15 / 16


class Shares:
    """What all requests together have in the engine, whichever process took them."""

    def __init__(self, capacity: Load, sequences: Tally) -> None:
        self.capacity = capacity
        self.totals = sequences, Tally("prefill tokens")
        self.requests = Tally("shares")
        self.waiting: dict[Share, tuple[Load, asyncio.Future[None]]] = {}
        self.poller = Poller(self.grant)

    def grant(self) -> None:
        """Give free room to whichever requests it fits, longest waiting first."""
        for share, (load, granted) in list(self.waiting.items()):
            if not granted.cancelled() and share.take(load):
                del self.waiting[share]
                granted.set_result(None)
        if self.waiting:
            self.poller.look_again()


class Share:
    """One request's part of the engine. One task acquires, and leaving the block releases all."""

    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._used = [0.0] * len(shares.totals)

    def __enter__(self) -> None:
        self._shares.requests.add(1)

    def __exit__(self, *_: object) -> None:
        self._shares.requests.add(-1)
        self._shares.waiting.pop(self, None)
        self.release(Load(*self._used))

    async def acquire(self, load: Load) -> "Permit":
        if not self.take(load):
            granted = asyncio.get_running_loop().create_future()
            self._shares.waiting[self] = load, granted
            self._shares.poller.look_again()
            await granted
        return Permit(self, load)

    def take(self, load: Load) -> bool:
        """Add the load if there is room for it."""
        shares = self._shares
        for more, used, tally, capacity in zip(
            load, self._used, shares.totals, shares.capacity, strict=True
        ):
            if more and used:
                within_share = used + more <= _LIMIT * capacity / shares.requests.total
                limit = _LIMIT_WITHIN_SHARE if within_share else _LIMIT
                if tally.total + more > limit * capacity:
                    return False
        self._add(load, 1)
        return True

    def release(self, load: Load) -> None:
        self._add(load, -1)
        self._shares.grant()

    def _add(self, load: Load, sign: int) -> None:
        for kind, amount in enumerate(load):
            self._used[kind] += sign * amount
            self._shares.totals[kind].add(sign * amount)


@dataclass(slots=True)
class Permit:
    """What one sequence holds of its request's share."""

    share: Share
    load: Load

    def split(self, load: Load) -> "Permit":
        """A permit for this part of the load, which is then released by itself."""
        self.load = Load(*(whole - part for whole, part in zip(self.load, load, strict=True)))
        return Permit(self.share, load)

    def prefilled(self) -> None:
        self.share.release(Load(0, self.load.prefill_tokens))
        self.load = self.load._replace(prefill_tokens=0)

    def release(self) -> None:
        self.share.release(self.load)


class Pacer:
    """Await it inside a long loop, so that other requests and other threads get their turns."""

    _rested: float | None = None
    """The thread's CPU time at the last rest. Reading it is a system call, so it waits for use."""

    def __init__(self, engine: EngineInfo) -> None:
        # A mere yield would keep the GIL from an engine on another thread, so that needs a sleep.
        self._seconds = 0.002 if engine.shares_gil else 0

    async def __call__(self) -> None:
        now = time.thread_time()
        if self._rested is None:
            self._rested = now
        elif now - self._rested > 0.003:
            await asyncio.sleep(self._seconds)
            self._rested = time.thread_time()
