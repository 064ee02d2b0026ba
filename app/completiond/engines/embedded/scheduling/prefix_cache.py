"""Which slots of the key-value pool are in use, and which prefixes they hold. No tensors here."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from completiond.core.planning.plan import CacheNamespace

Slots = NDArray[np.intp]
MAX_PREFIXES = 128


@dataclass(eq=False, slots=True)
class Prefix:
    """The keys and values of the first `len(slots)` of `ids`."""

    ids: list[int]
    namespace: CacheNamespace
    slots: Slots


class PrefixCache:
    """A slot holds one token. It is free once no running sequence or cached prefix refers to it."""

    def __init__(self, size: int) -> None:
        self._ref_counts = np.zeros(size, np.int32)
        self._stack = np.arange(size)
        self._used = 0  # The free slots are those from here on in `_stack`.
        self._prefixes: list[Prefix] = []  # Least recently used first.

    def __iter__(self) -> Iterator[Prefix]:
        return reversed(self._prefixes)

    def allocate(self, count: int) -> Slots:
        """Evict only the tail of a prefix if that is enough, so that less is recomputed."""
        while (lacking := self._used + count - len(self._stack)) > 0:
            oldest = self._prefixes[0]
            tail, oldest.slots = oldest.slots[-lacking:], oldest.slots[:-lacking]
            if self._release(tail) < lacking:
                self._release(self._prefixes.pop(0).slots)
        slots = self._stack[self._used : self._used + count].copy()
        self._used += count
        self._ref_counts[slots] = 1
        return slots

    def share(self, prefix: Prefix, length: int) -> Slots:
        if prefix in self._prefixes:
            self._prefixes.remove(prefix)
            self._prefixes.append(prefix)
        self._ref_counts[prefix.slots[:length]] += 1
        return prefix.slots[:length]

    def add(self, prefix: Prefix, unwritten: Slots) -> None:
        """Take over the slots of a sequence that has stopped running."""
        self._release(unwritten)
        if len(prefix.slots):
            self._prefixes.append(prefix)
        if len(self._prefixes) > MAX_PREFIXES:
            self._release(self._prefixes.pop(0).slots)

    def _release(self, slots: Slots) -> int:
        """Return how many became free."""
        self._ref_counts[slots] -= 1
        freed = slots[self._ref_counts[slots] == 0]
        self._used -= len(freed)
        self._stack[self._used : self._used + len(freed)] = freed
        return len(freed)
