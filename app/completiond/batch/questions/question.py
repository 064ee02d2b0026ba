"""What every question offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from completiond.batch.questions.templates import invisible_part
from completiond.batch.runner import Asker
from completiond.batch.tables.table import Source, tell
from completiond.batch.tally import Tally

Cells = dict[str, Any]


class Asked(NamedTuple):
    number: int
    """Counted from 1, without the header and empty rows."""
    cells: list[Any]
    named: Cells
    """The cells of the question's columns."""
    problem: str | None
    is_readable: bool
    """Whether its line could be split into cells."""


class Question(Asker, ABC):
    command: str
    verb: str
    """As in "no row to score"."""

    def __init__(self, columns: Sequence[str], key: object) -> None:
        self.columns = columns
        """Those that it reads, as the user spelt them."""
        self.key = [self.command, columns, key]
        """As JSON, whatever decides the added columns beside the input and the model."""
        self._told: set[str] = set()

    def check(self, source: Source, names: Collection[str]) -> None:
        """Refuse a table by the names of its columns."""

    def groups(self, rows: Iterable[Asked]) -> Iterator[list[Asked]]:
        """All rows in order, with those together that share a request."""
        return ([row] for row in rows)

    @abstractmethod
    def request(self, rows: Sequence[Asked], shard: str) -> dict[str, Any]:
        """As a line for `completiond run`. `rows` are those of a group that have no problem."""

    @abstractmethod
    def added(self, example: Any) -> dict[str, type]:
        """The name and type of each new column, given one reply if there is any."""

    @abstractmethod
    def answers(self, rows: Sequence[Asked], reply: Any) -> list[list[Cells]]:
        """For each of the rows, the new cells of its rows in the output."""

    @abstractmethod
    def count(self, tally: Tally, reply: Any, where: str) -> None: ...

    @abstractmethod
    def report(self, tally: Tally) -> None: ...

    def look_at(self, source: Source, rows: Sequence[Asked]) -> None:
        """Tell of the first cell that is not what it seems."""
        for row in () if "invisible" in self._told else rows:
            if part := next(filter(None, map(invisible_part, row.named.values())), None):
                message = f"Data row {row.number} of {source.path} has {part}."
                self.tell_once("invisible", f"{message} Cells are used as they are.")

    def tell_once(self, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            tell(message)
