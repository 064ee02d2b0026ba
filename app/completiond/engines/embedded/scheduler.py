"""Decide what the next step computes, and where its keys and values go. There are no tensors here.

Slots for a whole sequence are reserved when it is admitted, so nothing is ever preempted.
Finished sequences keep theirs, as the prefix cache, and sequences with one prefix share its slots.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from completiond.engines.base import common_prefix

_WORTH_A_WAIT = 16
MOST_KEPT = 128


@dataclass(eq=False, slots=True)
class Sequence:
    ids: list[int]
    """The prompt, then what has been generated."""
    capacity: int
    """The most positions that will be computed."""
    first_row: int
    """The first position whose logprobs are wanted. The one before it cannot come from a cache."""
    salt: str | None = None
    task: Any = None
    """What the runner is to do with the logits."""
    slots: NDArray[np.intp] = field(default_factory=lambda: np.empty(0, np.intp))
    computed: int = 0
    cached: int = 0
    ended: bool = False
    """Set by the runner at the last token, or from any thread to cancel."""
    twin: "tuple[Sequence, int] | None" = None
    """A running sequence to wait for, and the position that it must reach."""

    @property
    def remaining(self) -> int:
        return len(self.ids) - self.computed


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


class Scheduler:
    def __init__(self, slots: int, max_sequences: int, prefill_tokens: int) -> None:
        self.users = np.zeros(slots, np.int32)
        """How many sequences hold each slot."""
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._shortest_first = False
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self._kept: list[Sequence] = []  # Least recently used first.

    @property
    def idle(self) -> bool:
        return not self.waiting and all(sequence.ended for sequence in self.running)

    def schedule(self) -> list[Chunk]:
        for sequence in [sequence for sequence in self.running if sequence.ended]:
            self.running.remove(sequence)
            self._release(sequence, keep=sequence.computed)
            self._kept.append(sequence)
        while len(self._kept) > MOST_KEPT:
            self._release(self._kept.pop(0))
        self.waiting = [sequence for sequence in self.waiting if not sequence.ended]
        self._admit()
        return self._chunks()

    def _admit(self) -> None:
        # Counted as if nothing were shared, so that evicting what is kept always makes room.
        room = len(self.users) - sum(sequence.capacity for sequence in self.running)
        for sequence in list(self.waiting):
            if len(self.running) >= self._max_sequences or sequence.capacity > room:
                break
            if _still_waits(sequence):
                continue
            source = self._find_prefix(sequence)
            if not sequence.twin:
                room -= sequence.capacity
                self._reserve(sequence, source)
                self.waiting.remove(sequence)
                self.running.append(sequence)

    def _find_prefix(self, sequence: Sequence) -> Sequence:
        """Set `cached` to the longest prefix at hand, and `twin` if a longer one is on its way."""
        reusable = sequence.ids[: sequence.first_row - 1]
        source, sequence.cached, sequence.twin = sequence, 0, None
        coming = []
        for other in (*reversed(self._kept), *self.running):
            if sequence.cached == len(reusable):
                break
            beyond = slice(sequence.cached, sequence.cached + 1)
            if other.salt != sequence.salt or other.ids[beyond] != reusable[beyond]:
                continue
            shared = common_prefix(reusable, other.ids)
            if min(shared, other.computed) > sequence.cached:
                source, sequence.cached = other, min(shared, other.computed)
            if not other.ended:
                coming.append((other, shared))
        twin = max(coming, key=lambda pair: pair[1], default=None)
        if twin and twin[1] >= sequence.cached + _WORTH_A_WAIT:
            sequence.twin = twin
        return source

    def _reserve(self, sequence: Sequence, source: Sequence) -> None:
        shared, needed = source.slots[: sequence.cached], sequence.capacity - sequence.cached
        self.users[shared] += 1
        if source in self._kept:
            self._kept.remove(source)
            self._kept.append(source)
        while len(free := np.flatnonzero(self.users == 0)) < needed:
            self._release(self._kept.pop(0))
        self.users[free[:needed]] = 1
        sequence.slots = np.concatenate((shared, free[:needed]))
        sequence.computed = sequence.cached

    def _release(self, sequence: Sequence, keep: int = 0) -> None:
        self.users[sequence.slots[keep:]] -= 1
        sequence.slots = sequence.slots[:keep]

    def _chunks(self) -> list[Chunk]:
        """A token of every decoding sequence, and a budget of prefill.

        Steps take turns to serve the oldest prompt and the shortest, so that neither starves.
        """
        chunks = [Chunk(s, s.computed, len(s.ids)) for s in self.running if s.remaining == 1]
        prefilling = [sequence for sequence in self.running if sequence.remaining > 1]
        if self._shortest_first:
            prefilling.sort(key=lambda sequence: sequence.remaining)
        self._shortest_first = not self._shortest_first
        budget = self._prefill_tokens
        for sequence in prefilling:
            if size := min(sequence.remaining, budget):
                chunks.append(Chunk(sequence, sequence.computed, sequence.computed + size))
                budget -= size
        return chunks


def _still_waits(sequence: Sequence) -> bool:
    if sequence.twin is None:
        return False
    other, position = sequence.twin
    return not other.ended and other.computed < position
