"""What a summary is made from. Tallies add up, so each finished file can keep its own."""

from collections import Counter
from heapq import nlargest
from typing import Any

_LEADERS = 5


class Tally:
    def __init__(
        self, sums: dict[str, float] | None = None, leaders: dict[str, list[Any]] | None = None
    ) -> None:
        self.sums: Any = Counter(sums)
        self.leaders = leaders or {}
        """For each name, the few entries that have the largest first item."""

    def add(self, **amounts: float) -> None:
        self.sums.update(amounts)

    def enter(self, name: str, entries: list[Any]) -> None:
        self.leaders[name] = nlargest(_LEADERS, self.leaders.get(name, []) + entries)

    def merge(self, other: "Tally") -> None:
        self.sums.update(other.sums)
        for name, entries in other.leaders.items():
            self.enter(name, entries)
