"""Decide which sequences of a step share a call to attention. There are no tensors here."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.intp]

# Costs are in products of one query with one key.
_READING_A_KEY = 8
_A_CALL = 2000
_GROUP_KEYS = 4096
"""Keeps what a group gathers within a CPU's cache."""
_MOST_QUERIES = 128
"""A longer span goes in pieces, each of which skips the keys that come after it."""


class Span(NamedTuple):
    """The positions of one sequence that a step computes."""

    slots: Indices
    """The pool's slot for each position of the sequence."""
    start: int
    end: int
    adapter: str | None = None
    state: dict[str, Any] | None = None
    """Where a decoder that has no pool keeps the sequence's cache."""


def token_adapters(spans: Sequence[Span]) -> list[str | None]:
    return [span.adapter for span in spans for _ in range(span.start, span.end)]


class _Member(NamedTuple):
    span: Span
    token: int
    """Where its first token is among the step's."""
    shared: int
    """How many leading slots it has in common with the first member of its cascade."""


class Cascade:
    """Spans with a prefix in common, which is read once for all of them: cascade attention."""

    def __init__(self, span: Span, token: int) -> None:
        self.members = [_Member(span, token, 0)]
        self.queries, self.keys = span.end - span.start, span.end

    def merge(self, span: Span, token: int) -> bool:
        """Take the span in, if that costs less than attending to it apart."""
        first, size = self.members[0].span, span.end - span.start
        if first.slots[0] != span.slots[0]:
            return False
        length = min(first.end, span.start)
        shared = int(np.append(first.slots[:length] == span.slots[:length], False).argmin())
        queries, keys = self.queries + size, self.keys + span.end - shared
        apart = _cost(self.queries, self.keys) + _cost(size, span.end)
        if queries > _MOST_QUERIES or _cost(queries, keys) > apart:
            return False
        self.members.append(_Member(span, token, shared))
        self.queries, self.keys = queries, keys
        return True

    def tokens(self) -> list[int]:
        return [token + i for span, token, _ in self.members for i in range(span.end - span.start)]

    def slots(self, width: int) -> Indices:
        """Padding repeats its own slots: a mask cannot hide a NaN in an unwritten one."""
        own = [span.slots[shared : span.end] for span, _, shared in self.members]
        return np.resize(np.concatenate(own), width)

    def distances(self, width: int) -> Indices:
        """How far back each key lies from each query. Negative where the query must not see it."""
        distances = np.full((self.queries, width), -1)
        row = column = 0
        for (_, start, end, *_), _, shared in self.members:
            own = np.arange(start, end)[:, None] - np.arange(end)
            rows = distances[row : row + len(own)]
            rows[:, :shared] = own[:, :shared]
            rows[:, column : column + end - shared] = own[:, shared:]
            row, column = row + len(own), column + end - shared
        return distances


def arrange(spans: Sequence[Span]) -> list[list[Cascade]]:
    """Groups of cascades with equally many queries, each in order of keys. A group is one call."""
    groups: list[list[Cascade]] = []
    for cascade in sorted(_cascades(spans), key=lambda cascade: (cascade.queries, cascade.keys)):
        if groups and _fits(groups[-1], cascade):
            groups[-1].append(cascade)
        else:
            groups.append([cascade])
    return groups


def _cascades(spans: Sequence[Span]) -> list[Cascade]:
    pieces, token = [], 0
    for slots, start, end, *_ in spans:
        for at in range(start, end, _MOST_QUERIES):
            pieces.append((Span(slots, at, min(at + _MOST_QUERIES, end)), token + at - start))
        token += end - start
    cascades: list[Cascade] = []
    # Sorting by slots puts spans with a common prefix next to each other.
    for piece in sorted(pieces, key=lambda piece: piece[0].slots.tobytes()):
        if not (cascades and cascades[-1].merge(*piece)):
            cascades.append(Cascade(*piece))
    return cascades


def _fits(group: list[Cascade], cascade: Cascade) -> bool:
    padding = len(group) * (cascade.keys - group[-1].keys)
    return (
        cascade.queries == group[-1].queries
        and (cascade.queries + _READING_A_KEY) * padding < _A_CALL
        and len(group) * cascade.keys < _GROUP_KEYS
    )


def _cost(queries: int, keys: int) -> int:
    return _A_CALL + (queries + _READING_A_KEY) * keys
