"""CSV and TSV. Every cell is text, and the separator is the one that gives the header."""

import csv
import io
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, BinaryIO

from completiond.batch.tables.header import HEAD, choose_header
from completiond.batch.tables.table import Column, Row, Source, Table, as_json, as_text, text_lines

_SEPARATORS = "\t,;|"
"""Any of them finds a header of one column. The tab is tried first, so that the sentences of
such a file are not split at their commas."""
_FORMULA = ("=", "+", "-", "@", "\t", "\r")
_LONGEST_CELL = 2**26


def read(source: Source) -> Table:
    return parse(source, text_lines(source))


def parse(source: Source, lines: Iterator[str]) -> Table:
    csv.field_size_limit(_LONGEST_CELL)
    start = list(islice(lines, 2 * HEAD))
    heads = [
        [row.cells for row in islice(_records(start, separator, padded=True), HEAD)]
        for separator in _SEPARATORS
    ]
    way, at = choose_header(source, heads)
    separator = _SEPARATORS[way]
    # A space that starts a cell matters to its score, unless the header has such spaces too.
    later_names = next(islice(_records(start, separator), at, None), Row([])).cells[1:]
    padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    tabs = len(later_names) if separator == "\t" else 0
    records = islice(_records(chain(start, lines), separator, tabs, padded=padded), at, None)
    names = next(records).cells
    return Table(names, _rows(records, names))


def _records(
    lines: Iterable[str], separator: str, tabs: int = 0, *, padded: bool = False
) -> Iterator[Row]:
    """A stray quotation mark fails its own line, and the lines that it swallowed are read again.

    `tabs` is how many the header has. Lines that each have as many are rows, even if a mark on
    the first happens to be closed on the last.
    """
    rest, again, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(rest, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in csv.reader(
                feed(), delimiter=separator, skipinitialspace=padded, strict=True
            ):
                if tabs and taken[1:] and {line.count("\t") for line in taken} == {tabs}:
                    raise csv.Error
                taken.clear()
                yield Row(cells)
            return
        except csv.Error:
            cells = taken[0].rstrip("\r\n").split(separator)
            again.extendleft(reversed(taken[1:]))
            taken.clear()
        # Most programs that write tabs quote nothing, so there the mark is part of the text.
        problem = None if separator == "\t" else "A quotation mark is not closed, or not doubled."
        yield Row(cells, problem)


def _rows(records: Iterable[Row], names: Sequence[str]) -> Iterator[Row]:
    width = len(names)
    for cells, problem in records:
        # A quoted empty cell is how a table of one column tells it from an empty row.
        if not "".join(cells).strip() and not (width == 1 and cells == [""]):
            continue
        if "".join(cells[width:]).strip() or "".join(names[len(cells) :]).strip():
            problem = problem or f"The header has {width} cells, but this row has {len(cells)}."
            if cells[width:]:
                problem += f" Left over: {as_json(cells[width:]).decode()}"
        yield Row(cells[:width], problem)


def write(
    file: BinaryIO, columns: Sequence[Column], rows: Iterable[list[Any]], ending: str
) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text, delimiter="\t" if ending == ".tsv" else ",")
    writer.writerow(column.name for column in columns)
    writer.writerows(map(_cell, columns, row) for row in rows)
    text.detach()


def _cell(column: Column, cell: object) -> str:
    if column.is_added and isinstance(cell, str) and cell.startswith(_FORMULA):
        return f"'{cell}"
    return as_text(cell)
