"""Decide what the next step computes. There are no tensors here.

Memory for a whole sequence is reserved when it is admitted, so nothing is ever preempted.
Finished sequences keep theirs, as the prefix cache, until it is needed.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from completiond.engines.base import common_prefix

_WORTH_A_WAIT = 16
_MOST_KEPT = 128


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
    memory: Any = None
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


@dataclass
class Schedule:
    admitted: list[tuple[Sequence, Sequence | None]] = field(default_factory=list)
    """Each with the sequence from whose memory its first `cached` positions are copied."""
    chunks: list[Chunk] = field(default_factory=list)
    """Single tokens first."""


class Scheduler:
    def __init__(self, memory_tokens: int, max_sequences: int, prefill_tokens: int) -> None:
        self._memory_tokens = memory_tokens
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._shortest_first = False
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.kept: list[Sequence] = []
        """Least recently used first."""

    def schedule(self) -> Schedule:
        self.kept += [sequence for sequence in self.running if sequence.ended and sequence.computed]
        del self.kept[:-_MOST_KEPT]
        self.running = [sequence for sequence in self.running if not sequence.ended]
        self.waiting = [sequence for sequence in self.waiting if not sequence.ended]
        return Schedule(self._admit(), self._chunks())

    def _admit(self) -> list[tuple[Sequence, Sequence | None]]:
        admitted = []
        free = self._memory_tokens - sum(sequence.capacity for sequence in self.running)
        for sequence in list(self.waiting):
            if self.running and (
                len(self.running) >= self._max_sequences or sequence.capacity > free
            ):
                break
            if _still_waits(sequence):
                continue
            source = self._find_prefix(sequence)
            if sequence.twin:
                continue
            free -= sequence.capacity
            self._evict(free, recent=source)
            sequence.computed = sequence.cached
            self.waiting.remove(sequence)
            self.running.append(sequence)
            admitted.append((sequence, source))
        return admitted

    def _find_prefix(self, sequence: Sequence) -> Sequence | None:
        """Set `cached` to the longest prefix at hand, and `twin` if a longer one is on its way."""
        reusable = sequence.ids[: sequence.first_row - 1]
        source, sequence.cached, sequence.twin = None, 0, None
        coming = []
        for other in (*reversed(self.kept), *self.running):
            shared = common_prefix(reusable, other.ids) if other.salt == sequence.salt else 0
            if min(shared, other.computed) > sequence.cached:
                source, sequence.cached = other, min(shared, other.computed)
            if not other.ended:
                coming.append((other, shared))
        twin = max(coming, key=lambda pair: pair[1], default=None)
        if twin and twin[1] >= sequence.cached + _WORTH_A_WAIT:
            sequence.twin = twin
        return source

    def _evict(self, free: int, recent: Sequence | None) -> None:
        if recent is not None and recent in self.kept:
            self.kept.remove(recent)
            self.kept.append(recent)
        used = sum(sequence.capacity for sequence in self.kept)
        while self.kept and used > free:
            used -= self.kept.pop(0).capacity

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
        return sorted(chunks, key=lambda chunk: chunk.end - chunk.start > 1)


def _still_waits(sequence: Sequence) -> bool:
    if sequence.twin is None:
        return False
    other, position = sequence.twin
    return not other.ended and other.computed < position
