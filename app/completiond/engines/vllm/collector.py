"""A sequence's tokens on their way from vLLM's core, and the choice of when to wake its reader.

Waking a task and writing to a socket cost several times what a token does. So tokens that cannot
end a choice are handed over several at a time.
"""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from completiond.core.choices.events import Token
from completiond.engines.base import Delivery, Mask

LONGEST_HOLD = 0.02
"""In seconds, for a streamed token."""
MOST_HELD = 64
BUSY = 32
"""With fewer sequences than this in the engine, no streamed token is held."""


class Collector:
    """The tap fills it, and the sequence's own task empties it."""

    def __init__(
        self, delivery: Delivery, width: int, *, wants_masks: bool = False, scores: bool = False
    ) -> None:
        self.streamed, self.is_urgent = delivery
        self.width = width
        """One for the sampled token's logprob and one for each alternative, or 0 for none."""
        self.ids: list[int] = []
        self.tokens: list[Token] = []
        """Filled only if logprobs are wanted. vLLM gives all as many as the widest in the batch."""
        self.scores = scores
        self.rows: Sequence[Any] = ()
        """If it `scores`, these replace `tokens`: an array each of ids, logprobs and ranks."""
        self.masks: list[Mask] | None = [] if wants_masks else None
        self.cached = 0
        self.final: Any = None
        """The core's last output, or vLLM's exception."""
        self.ready: asyncio.Future[None] = asyncio.Future()

    def wake(self) -> None:
        if not self.ready.done():
            self.ready.set_result(None)

    def put(self, final: Any) -> None:
        """vLLM calls this, since we stand in for its own collector."""
        self.final = final
        self.wake()

    def take(self) -> tuple[list[int], list[Token]]:
        """Call once `ready` is done."""
        if isinstance(self.final, Exception):
            raise self.final
        taken = self.ids, self.tokens
        self.ids, self.tokens, self.ready = [], [], self.ready.get_loop().create_future()
        return taken


class Batcher:
    """Holds a stream's tokens only if the engine is busy, and its next step is due in time."""

    def __init__(self) -> None:
        self._held: deque[tuple[float, Collector]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._step_began = self._next_step = 0.0
        self._busy = False

    def begin_step(self, sequences: int) -> None:
        now = time.monotonic()
        self._next_step, self._step_began = 2 * now - self._step_began, now
        self._busy = sequences >= BUSY

    def add(self, collector: Collector, ids: list[int]) -> None:
        """Take tokens that are neither a sequence's first nor its last."""
        held = collector.ids
        if collector.streamed and not held and self._busy:
            self._held.append((self._step_began + LONGEST_HOLD, collector))
        held += ids
        at_once = collector.streamed and not self._busy
        if at_once or len(held) >= MOST_HELD or collector.is_urgent(ids):
            collector.wake()

    def end_step(self) -> None:
        self._release(self._next_step)

    def _release(self, until: float) -> None:
        held = self._held
        while held and held[0][0] <= until:
            if (collector := held.popleft()[1]).ids:
                collector.wake()
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if held:  # The next step may be late, as when it has a long prefill.
            due, loop = held[0][0], asyncio.get_running_loop()
            self._timer = loop.call_later(due - time.monotonic(), self._release, due)
