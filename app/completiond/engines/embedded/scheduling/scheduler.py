"""Decide which sequences hold memory, and what the next step computes. There are no tensors here.

A step is `schedule`, a forward pass, and `record` for each chunk. A sequence goes from waiting to
running, back to waiting if it is preempted, and from either to finished. When it stops running its
keys and values go to the prefix cache, so a preempted one recomputes only what was evicted.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from completiond.core.planning.plan import CacheNamespace
from completiond.core.tokens.tokenizer import common_prefix
from completiond.engines.embedded.scheduling.drafts import Drafter
from completiond.engines.embedded.scheduling.prefix_cache import Prefix, PrefixCache, Slots

T = TypeVar("T")
_BLOCK = 16
"""A sequence grows by this many slots at a time, so most steps allocate nothing."""
_WORTH_A_WAIT = 16
"""The fewest tokens for which a sequence waits until another has computed their common prefix."""
_SHORT_OUTPUT = 16
_MAX_DEFERRALS = 8
"""The most steps in a row that leave out long prefills for the sake of short sequences."""
_CHEAP_TOKENS = 12
"""Up to this many, a step mostly waits for its weights. Drafts only fill a step up to it."""


class Status(Enum):
    WAITING = auto()
    RUNNING = auto()
    FINISHED = auto()


@dataclass(eq=False, slots=True)
class Sequence(Generic[T]):
    """Only the scheduler changes it, except for `aborted`."""

    ids: list[int]
    """The prompt, then what has been generated."""
    max_length: int
    """The most positions that will be computed."""
    next_row: int
    """The next position whose logprobs are wanted. The one before it cannot come from a cache."""
    namespace: CacheNamespace
    task: T
    drafter: Drafter | None = None
    draft: list[int] = field(default_factory=list)
    """Guesses at its next tokens, which this step computes after its chunk."""
    aborted: bool = False
    """Any thread may set it, and the sequence is in no later step."""
    status: Status = Status.WAITING
    slots: Slots = field(default_factory=lambda: np.empty(0, np.intp))
    state: dict[str, Any] = field(default_factory=dict)
    """The model's own cache, if that takes the place of the pool. It goes when the slots do."""
    computed: int = 0
    last_step: int = 0
    leader: "tuple[Sequence[T], int] | None" = None
    """A running sequence that is computing its prefix, and the position to wait for."""
    prompt_length: int = field(init=False)
    cached: int = field(init=False)
    """Prompt tokens that it has not had to compute, neither at first nor after a preemption."""

    def __post_init__(self) -> None:
        self.prompt_length = self.cached = len(self.ids)

    @property
    def remaining(self) -> int:
        return len(self.ids) - self.computed

    @property
    def generated(self) -> int:
        return len(self.ids) - self.prompt_length

    @property
    def reach(self) -> int:
        """The most positions that it may have computed after its next step."""
        return min(len(self.ids) + (self.drafter.limit if self.drafter else 0), self.max_length)

    @property
    def slots_needed(self) -> int:
        return min(self.reach + -self.reach % _BLOCK, self.max_length)


class Chunk(NamedTuple, Generic[T]):
    sequence: Sequence[T]
    start: int
    end: int


class Scheduler(Generic[T]):
    def __init__(
        self, slots: int, max_sequences: int, prefill_tokens: int, *, shares_prefixes: bool = True
    ) -> None:
        """Unless it `shares_prefixes`, slots only count memory, and all start from position 0."""
        self._shares_prefixes = shares_prefixes
        self._cache = PrefixCache(slots)
        self._slots = slots
        self._max_sequences = max_sequences
        self._prefill_tokens = prefill_tokens
        self._sequences: list[Sequence[T]] = []  # The unfinished ones, oldest first.
        self._step = 0
        self._deferrals = 0
        self.paused = False

    @property
    def idle(self) -> bool:
        return self.paused or all(sequence.aborted for sequence in self._sequences)

    def add(self, sequence: Sequence[T]) -> None:
        sequence.last_step = self._step
        self._sequences.append(sequence)

    def schedule(self) -> list[Chunk[T]]:
        self._step += 1
        for sequence in [sequence for sequence in self._sequences if sequence.aborted]:
            self.finish(sequence)
        if self.paused:
            return []
        fitting, others = self._divide_memory()
        for sequence in others:
            self._stop(sequence, Status.WAITING)
        for sequence in fitting:
            if sequence.status is Status.WAITING:
                self._admit(sequence)
            if sequence.status is Status.RUNNING and len(sequence.slots) < sequence.reach:
                new = self._cache.allocate(sequence.slots_needed - len(sequence.slots))
                sequence.slots = np.concatenate((sequence.slots, new))
        batch = self._batch()
        for sequence, start, _ in batch:
            sequence.cached = min(sequence.cached, start)
        _add_drafts(batch)
        return batch

    def record(self, chunk: Chunk[T], token: int | None) -> None:
        """The chunk has been computed. `token` is what the sequence goes on with, if anything.

        Each token of a draft that proves right is then recorded as a chunk of its own.
        """
        sequence = chunk.sequence
        sequence.computed, sequence.last_step = chunk.end, self._step
        sequence.next_row = max(sequence.next_row, chunk.end + 1)
        if token is not None and len(sequence.ids) < sequence.max_length:
            sequence.ids.append(token)
        if not sequence.remaining:
            self.finish(sequence)

    def finish(self, sequence: Sequence[T]) -> None:
        if sequence.status is not Status.FINISHED:
            self._stop(sequence, Status.FINISHED)
            self._sequences.remove(sequence)

    def empty_cache(self) -> None:
        """Running sequences compute their keys and values again."""
        for sequence in self._running():
            self._stop(sequence, Status.WAITING)
        self._cache = PrefixCache(self._slots)

    def _stop(self, sequence: Sequence[T], status: Status) -> None:
        if sequence.status is Status.RUNNING:
            if not self._shares_prefixes:
                sequence.computed, sequence.state = 0, {}
            self._cache.add(_prefix(sequence), sequence.slots[sequence.computed :])
            sequence.slots, sequence.computed = np.empty(0, np.intp), 0
        sequence.status = status

    def _divide_memory(self) -> tuple[list[Sequence[T]], list[Sequence[T]]]:
        """Those that may hold slots, and those that must wait or be preempted.

        The oldest comes first, so each sequence finishes in its turn. Then come the smallest, by
        powers of two so that near equals do not keep preempting each other. Shared slots count
        once for each holder, so evicting the prefix cache always makes enough room.
        """
        order = self._sequences
        if sum(sequence.slots_needed for sequence in order) <= self._slots:
            return order, []
        order = order[:1] + sorted(
            order[1:], key=lambda s: max(s.prompt_length, s.generated).bit_length()
        )
        count = (np.cumsum([sequence.slots_needed for sequence in order]) <= self._slots).sum()
        return order[:count], order[count:]

    def _admit(self, sequence: Sequence[T]) -> None:
        """Start from the longest prefix at hand, unless a longer one is being computed."""
        if not self._shares_prefixes:
            sequence.status = Status.RUNNING
            return
        if sequence.leader:
            leader, position = sequence.leader
            if leader.status is Status.RUNNING and leader.computed < position:
                return
        reusable = sequence.ids[: sequence.next_row - 1]
        source, hit = _prefix(sequence), 0

        def shared(other: Prefix | Sequence[T]) -> int:
            # One comparison rules out most of those that have no more in common than the best.
            if (
                other.namespace != sequence.namespace
                or other.ids[hit : hit + 1] != reusable[hit : hit + 1]
            ):
                return 0
            return common_prefix(reusable, other.ids)

        for prefix in self._cache:
            if (length := min(shared(prefix), len(prefix.slots))) > hit:
                source, hit = prefix, length
        coming = []
        for other in self._running():
            coming.append((other, length := shared(other)))
            if min(length, other.computed) > hit:
                source, hit = _prefix(other), min(length, other.computed)
        best = max(coming, key=lambda pair: pair[1], default=None)
        sequence.leader = best if best and best[1] >= hit + _WORTH_A_WAIT else None
        if not sequence.leader:
            sequence.status, sequence.slots = Status.RUNNING, self._cache.share(source, hit)
            sequence.computed = hit

    def _batch(self) -> list[Chunk[T]]:
        """A token of each decoding sequence, and a budget of prefill.

        If they are too many for one step they take turns, and short ones have a head start.
        """
        running = self._running()
        chunks = [Chunk(s, s.computed, len(s.ids)) for s in running if s.remaining == 1]
        chunks += self._prefill_chunks(self._prefilling(running))
        if len(chunks) > self._max_sequences:
            chunks.sort(
                key=lambda c: c.sequence.last_step - _SHORT_OUTPUT * self._short(c.sequence)
            )
        return chunks[: self._max_sequences]

    def _prefilling(self, running: list[Sequence[T]]) -> list[Sequence[T]]:
        """A full budget of prefill costs many decode steps, so it yields to short generations."""
        prefilling = [sequence for sequence in running if sequence.remaining > 1]
        if prefilling and self._deferrals < _MAX_DEFERRALS:
            urgent = {s for s in running if self._short(s) and s.max_length > s.prompt_length}
            backlog = sum(s.remaining for s in prefilling if s not in urgent)
            if urgent and backlog > self._prefill_tokens // 4:
                self._deferrals += 1
                return [sequence for sequence in prefilling if sequence in urgent]
        self._deferrals = 0
        return prefilling

    def _prefill_chunks(self, prefilling: list[Sequence[T]]) -> list[Chunk[T]]:
        """The oldest prompt gets half of the budget and the shortest get the rest: none starves."""
        sizes = {s: min(s.remaining, self._prefill_tokens // 2) for s in prefilling[:1]}
        budget = self._prefill_tokens - sum(sizes.values())
        for sequence in sorted(prefilling, key=lambda sequence: sequence.remaining):
            size = sizes.get(sequence, 0)
            if more := min(sequence.remaining - size, budget):
                sizes[sequence] = size + more
                budget -= more
        return [Chunk(s, s.computed, s.computed + size) for s, size in sizes.items()]

    def _running(self) -> list[Sequence[T]]:
        return [sequence for sequence in self._sequences if sequence.status is Status.RUNNING]

    def _short(self, sequence: Sequence[T]) -> bool:
        return (
            sequence.prompt_length <= self._prefill_tokens // 4
            and sequence.generated < _SHORT_OUTPUT
        )


def _add_drafts(batch: list[Chunk[T]]) -> None:
    spare = _CHEAP_TOKENS - sum(end - start for _, start, end in batch)
    for sequence, _, end in batch:
        sequence.draft = []
        if sequence.drafter and spare > 0 and end == len(sequence.ids):
            sequence.draft = sequence.drafter.draft(sequence.ids, min(spare, sequence.reach - end))
            spare -= len(sequence.draft)


def _prefix(sequence: Sequence[T]) -> Prefix:
    return Prefix(sequence.ids, sequence.namespace, sequence.slots[: sequence.computed])
