"""A table copied to a temporary file, so that its own file may change during a long run."""

import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from tempfile import TemporaryFile

from completiond.batch.tables.table import Column, LongInt, Row, Table


class Copy:
    """Close it to delete the file, which has no name, so that no other process can alter it."""

    def __init__(self, table: Table) -> None:
        self.count = 0
        self.longest_text = 0
        with ExitStack() as opened:
            self._file = opened.enter_context(TemporaryFile())
            self.columns = self._fill(table)
            self.close = opened.pop_all().close

    def _fill(self, table: Table) -> list[Column]:
        kinds = defaultdict[int, set[type]](set)
        for row in table.rows:
            pickle.dump(tuple(row), self._file)
            self.count += 1
            for place, cell in enumerate(row.cells):
                kinds[place].add(type(cell))
                if isinstance(cell, str):
                    self.longest_text = max(self.longest_text, len(cell))
                elif isinstance(cell, int) and abs(cell) > 2**53:
                    kinds[place].add(LongInt)
        self._file.flush()
        return [
            Column(name, kinds[place], table.fields[place] if table.fields else None)
            for place, name in enumerate(table.names)
        ]

    def __iter__(self) -> Iterator[Row]:
        """Each row with a cell for every column. One pass must end before the next begins."""
        self._file.seek(0)
        for _ in range(self.count):
            cells, problem = pickle.load(self._file)
            yield Row(cells + [None] * (len(self.columns) - len(cells)), problem)
