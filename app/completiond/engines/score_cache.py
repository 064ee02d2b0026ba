"""Score only what is new: reuse stored rows, and let requests that share a prefix take turns."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from completiond.engines.base import Engine, Rows, Scores, last_position
from completiond.engines.score_store import ScoreStore

_WORTH_A_WAIT = 8
"""The fewest unseen tokens that two prompts must share for one to wait for the other."""
_LEAD_PER_SHARED = 32
"""Nobody waits for a prompt whose unseen part is more than this many times the shared part."""


@dataclass(eq=False, slots=True)
class _Pending:
    """A prompt that is being scored."""

    ids: list[int]
    top_k: int
    salt: str | None
    done: asyncio.Event = field(default_factory=asyncio.Event)

    def covers(self, other: "_Pending", start: int) -> bool:
        """Whether this prompt will compute enough of what `other` lacks from `start` on."""
        end = start + max(_WORTH_A_WAIT, (len(self.ids) - start) // _LEAD_PER_SHARED)
        return (
            self.ids[start : start + _WORTH_A_WAIT] == other.ids[start : start + _WORTH_A_WAIT]
            and self.top_k >= other.top_k
            and self.salt == other.salt
            and self.ids[:end] == other.ids[:end]
        )


class ScoreCache:
    """Wraps any engine's `score`. With no bytes to spend it only passes calls on."""

    def __init__(self, engine: Engine, max_bytes: int, on_hit: Callable[[int], None]) -> None:
        """`on_hit` is told how many positions the store answered."""
        self.store = ScoreStore(max_bytes)
        self._on_hit = on_hit
        self._engine = engine
        self._pending: list[_Pending] = []

    async def score(self, ids: list[int], top_k: int, salt: str | None) -> Scores:
        """Rows for every position from 1, as `Engine.score` gives them."""
        if not self.store.max_bytes:
            return await self._engine.score(ids, 1, top_k, salt)
        prompt = _Pending(ids, top_k, salt)
        last = last_position(ids, self._engine.info.abilities.window)
        while True:
            known = self.store.find(ids, top_k, salt)
            start = 1 + sum(map(len, known))
            if start > last:
                self._on_hit(last)
                return Scores(Rows.join(known)[:last], len(ids))
            leader = next((other for other in self._pending if other.covers(prompt, start)), None)
            if leader is None:
                return await self._lead(prompt, known, start)
            await leader.done.wait()

    async def _lead(self, prompt: _Pending, known: list[Rows], start: int) -> Scores:
        self._pending.append(prompt)
        try:
            new = await self._engine.score(prompt.ids, start, prompt.top_k, prompt.salt)
        finally:
            self._pending.remove(prompt)
            prompt.done.set()
        rows = Rows.join([*known, new.rows])
        self.store.add(prompt.ids[0], rows, prompt.salt)
        self._on_hit(start - 1)
        return Scores(rows, new.cached)
