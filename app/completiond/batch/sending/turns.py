"""Models in one process take turns, since each has a thread for every core."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager


class Turns:
    def __init__(self, are_own: Sequence[bool]) -> None:
        """For each model, whether it runs in this process."""
        self._are_own = are_own
        self._running: list[int] = []
        self._free = asyncio.Event()

    @asynccontextmanager
    async def take(self, model: int) -> AsyncIterator[None]:
        """Requests to the same model go on together, so that its engine can batch them."""
        if not self._are_own[model]:
            yield
            return
        while self._running and self._running[0] != model:
            await self._free.wait()
        self._running.append(model)
        self._free.clear()
        try:
            yield
        finally:
            self._running.pop()
            if not self._running:
                self._free.set()
