"""Score only what is new: reuse stored rows, and let requests that share a prefix take turns."""

import asyncio
from collections.abc import Callable, Hashable

from completiond.engines.base import Engine, Rows, ScoreRequest, Scores
from completiond.engines.peers import Tally
from completiond.engines.score_store import ScoreStore

_WORTH_A_WAIT = 8
"""The fewest unseen tokens that two prompts must share for one to wait for the other."""
_LEAD_PER_SHARED = 32
"""Nobody waits for a prompt whose unseen part is more than this many times the shared part."""


def _kind(request: ScoreRequest) -> Hashable:
    """Rows with entropies are kept apart from those without."""
    return request.namespace, bool(request.word_starts)


def _covers(pending: ScoreRequest, other: ScoreRequest) -> bool:
    """Whether the pending request will compute enough of what the other lacks."""
    start = other.start
    end = start + max(_WORTH_A_WAIT, (len(pending.ids) - start) // _LEAD_PER_SHARED)
    return (
        pending.ids[start : start + _WORTH_A_WAIT] == other.ids[start : start + _WORTH_A_WAIT]
        and pending.top_k >= other.top_k
        and _kind(pending) == _kind(other)
        and pending.ids[:end] == other.ids[:end]
    )


class ScoreCache:
    """Wraps any engine's `score`. With no bytes to spend it only passes calls on."""

    def __init__(
        self, engine: Engine, max_bytes: int, on_hit: Callable[[int], None], size: Tally
    ) -> None:
        """`on_hit` is told how many positions the store answered, and `size` has its bytes."""
        self.store = ScoreStore(max_bytes)
        self._on_hit, self._size = on_hit, size
        self._engine = engine
        self._pending: dict[asyncio.Event, ScoreRequest] = {}

    async def score(self, request: ScoreRequest) -> Scores:
        """Only rows from position 1 are kept, so a request with a context bypasses the store."""
        if request.start > 1 or not self.store.max_bytes:
            return await self._engine.score(request)
        ids, end = request.ids, request.end
        while True:
            known = self.store.find(ids, request.top_k, _kind(request))
            request = request._replace(start=1 + sum(map(len, known)))
            if request.start > end:
                self._on_hit(end)
                return Scores(Rows.join(known)[:end], len(ids))
            leaders = (done for done, other in self._pending.items() if _covers(other, request))
            if (leader := next(leaders, None)) is None:
                return await self._lead(request, known)
            await leader.wait()

    def clear(self) -> None:
        """What is under way goes to the old store, which nothing reads any more."""
        self.store = ScoreStore(self.store.max_bytes)
        self._size.own = 0

    async def _lead(self, request: ScoreRequest, known: list[Rows]) -> Scores:
        store = self.store
        self._pending[done := asyncio.Event()] = request
        try:
            new = await self._engine.score(request)
        finally:
            del self._pending[done]
            done.set()
        rows = Rows.join([*known, new.rows])
        store.add(request.ids[0], rows, _kind(request))
        self._size.own = self.store.bytes
        self._on_hit(request.start - 1)
        return Scores(rows, new.cached)
