"""The sequences that the engine runs to score one context's continuations."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from completiond.core.loglikelihood.boundary import Split

_ANY_TOKEN = 0


class Window(NamedTuple):
    """A sequence that scores a part of one continuation."""

    continuation: int
    offset: int
    """How many of the continuation's tokens earlier windows have scored."""
    ids: list[int]
    start: int
    """The ids from here on are scored."""


class Labels(NamedTuple):
    """A sequence that scores several continuations of one token each, all after its last id."""

    continuations: list[int]
    ids: list[int]

    @property
    def start(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Windows:
    split: Split
    bos: list[int]
    """What every window starts with."""
    size: int
    stride: int
    scores_ends: bool
    """Whether the position after each continuation is scored, for the chance that a word ends."""
    most_labels: int
    """How many continuations of one token may share a sequence."""

    @property
    def longest(self) -> int:
        """The tokens of the longest continuation, with the context."""
        return len(self.split.context) + max(len(each.ids) for each in self.split.continuations)

    def __len__(self) -> int:
        count = len(self._label_groups)
        for _, length, ends in self._ends():
            count += len(ends) + (self.scores_ends and length >= self.size)
        return count

    def __iter__(self) -> Iterator[Window | Labels]:
        """Every token is scored once, with at least `size - stride` tokens before it."""
        context, start = self.split.context, len(self.split.context)
        for group in self._label_groups:
            yield Labels(group, self.bos + context[self._begin(self._first_end) :])
        for number, length, ends in self._ends():
            own, scored = self.split.continuations[number].ids, start
            for end in ends:
                # A last window reaches back as far as it can.
                end = min(end, length) if end > ends.start else end
                begin = self._begin(end)
                ids = self.bos + context[begin:] + own[max(begin - start, 0) : end - start]
                # The last word's correction needs the distribution after it, so a token follows.
                if self.scores_ends and length < self.size:
                    ids.append(_ANY_TOKEN)
                yield Window(number, scored - start, ids, len(self.bos) + scored - begin)
                scored = end
            # If that token did not fit, it gets a window of its own.
            if self.scores_ends and length >= self.size:
                ids = self.bos + ids[max(len(ids) + 1 - self.size, 0) + len(self.bos) :]
                yield Window(number, len(own), [*ids, _ANY_TOKEN], len(ids))

    @cached_property
    def _label_groups(self) -> list[list[int]]:
        labels = [at for at, each in enumerate(self.split.continuations) if len(each.ids) == 1]
        if (most := min(self.most_labels, len(labels))) < 2:
            return []
        return [labels[at : at + most] for at in range(0, len(labels), most)]

    @cached_property
    def _first_end(self) -> int:
        """The first window ends at the same place for all, so that all see the same context."""
        start = len(self.split.context)
        return self.size if start < self.size else min(start + self.stride, self.longest)

    def _begin(self, end: int) -> int:
        return end - self.size + len(self.bos)

    def _ends(self) -> Iterator[tuple[int, int, range]]:
        """For each continuation with windows of its own: its number, its length with the context,
        and where its windows would end."""
        first = self._first_end
        for number, each in enumerate(self.split.continuations):
            if len(each.ids) > 1 or not self._label_groups:
                length = len(self.split.context) + len(each.ids)
                yield number, length, range(first, max(first, length) + self.stride, self.stride)
