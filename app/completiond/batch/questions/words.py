"""`completiond score --join`: a table with a word in each row, as reading times come."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from completiond.batch.questions.question import Asked, Cells
from completiond.batch.questions.score import Score
from completiond.batch.questions.templates import unfit
from completiond.batch.tables.table import as_text

_OF_THE_SERVERS_WORDS = ("position", "word", "offset")


class JoinedWords(Score):
    def groups(self, rows: Iterable[Asked]) -> Iterator[list[Asked]]:
        """A row with no word is passed over. One that cannot be read may have had a word, without
        which the rest of its text would get wrong scores."""
        group: list[Asked] = []
        text: str | None = None
        gap = unplaced = None
        for row in rows:
            word, key = (row.named[name] for name in self.columns)
            if not row.is_readable or (unfit(key) and not unfit(word)):
                gap = row.number
                # Unless it names this text, it may as well be the first word of the next.
                unplaced = None if as_text(key) == text else gap
            elif not unfit(key):
                if as_text(key) != text:
                    yield group
                    group, text, gap = [], as_text(key), unplaced
                unplaced = None
                if gap and not row.problem:
                    row = row._replace(problem=f"Its text may lack the word of data row {gap}.")
            group.append(row)
        yield group

    def added(self, example: Any) -> dict[str, type]:
        columns = super().added(example)
        return {name: kind for name, kind in columns.items() if name not in _OF_THE_SERVERS_WORDS}

    def answers(self, rows: Sequence[Asked], reply: Any) -> list[list[Cells]]:
        """The server also parts words at dashes, and in scripts with no spaces."""
        ends = list(accumulate(len(as_text(row.named[self.columns[0]])) + 1 for row in rows))
        parts: list[list[Cells]] = [[] for _ in rows]
        shared: set[int] = set()
        for part in self._layout.rows(reply["data"]):
            word, start = part["word"], part["offset"]
            last = bisect_right(ends, start + max(len(word.rstrip()) - 1, 0))
            first = min(bisect_right(ends, start + len(word) - len(word.lstrip())), last)
            parts[last].append(part)
            shared.update(range(first, last + 1) if first < last else ())
        alone = [{"error": "It shares a token with its neighbour, so it has no score of its own."}]
        return [[_sum(own)] if own and at not in shared else alone for at, own in enumerate(parts)]


def _sum(parts: list[Cells]) -> Cells:
    """The entropy stays that of the first token."""
    added = (name for name in parts[0] if name.endswith(("logprob", "surprisal")))
    return parts[0] | {name: math.fsum(part[name] for part in parts) for name in added}
