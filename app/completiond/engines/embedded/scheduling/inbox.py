"""Sequences and jobs on their way from the event loop to the engine's thread."""

import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Generic, TypeVar

from completiond.engines.embedded.scheduling.scheduler import Scheduler, Sequence

T = TypeVar("T")
Job = Callable[[], None]
"""Runs on the engine's thread, between two steps."""
_PAUSE_PER_STEP = 1 / 16
_LONGEST_PAUSE = 0.01
_MOST_PAUSES = 8


class Inbox(Generic[T]):
    """Clients that were answered together ask again together, and one step for all of them costs
    far less than one each. So an idle engine waits for a pause in arrivals, or until as many have
    come as each of its last two batches held. So a lone client soon stops waiting."""

    def __init__(self) -> None:
        # SimpleQueue.get can wait for ever if its timeout is a few microseconds, as a pause can be.
        self._queue = queue.Queue[Sequence[T] | Job | None]()
        self._batch_sizes = deque[int](maxlen=2)
        self._step_began = time.monotonic()

    def put(self, arrival: Sequence[T] | Job) -> None:
        self._queue.put(arrival)

    def close(self) -> None:
        self._queue.put(None)

    def hand_over(self, scheduler: Scheduler[T], last_batch_size: int) -> bool:
        """Call before each step. Blocks while there is nothing to do, and is false once closed."""
        pause = min(_PAUSE_PER_STEP * (time.monotonic() - self._step_began), _LONGEST_PAUSE)
        self._batch_sizes.append(last_batch_size)
        arrivals = []
        if scheduler.idle:
            arrivals.append(self._queue.get())
            while set(self._batch_sizes) != {len(arrivals)} and len(arrivals) <= _MOST_PAUSES:
                try:
                    arrivals.append(self._queue.get(timeout=pause))
                except queue.Empty:
                    break
        while not self._queue.empty():
            arrivals.append(self._queue.get())
        for arrival in filter(None, arrivals):
            if isinstance(arrival, Sequence):
                scheduler.add(arrival)
            else:
                arrival()
        self._step_began = time.monotonic()
        return None not in arrivals
