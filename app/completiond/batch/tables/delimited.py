"""CSV and TSV. Every cell is text, and the separator is the one that gives the header."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from tempfile import TemporaryFile
from typing import Any, BinaryIO

from completiond.batch.tables.header import HEAD, Head, choose_header
from completiond.batch.tables.quoting import Record, as_typed, has_quoted_cells, quoted_records
from completiond.batch.tables.table import Column, Row, Source, Table, as_json, as_text, text_lines

_SEPARATORS = "\t,;|"
"""Any of them finds a header of one column. The tab is tried first, so that the sentences of
such a file are not split at their commas."""
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


def read(source: Source) -> Table:
    return parse(source, text_lines(source))


def heads(source: Source, start: Sequence[str]) -> list[Head]:
    """The first rows, as each separator would give them."""
    ways = (_split(start, each, source.quoting, padded=True) for each in _SEPARATORS)
    return [[row.cells for row in islice(rows, HEAD)] for rows in ways]


def parse(source: Source, lines: Iterator[str]) -> Table:
    start = list(islice(lines, 2 * HEAD))
    way, at = choose_header(source, heads(source, start))
    separator = _SEPARATORS[way]
    if source.quoting != "none":  # A quoted title may have several lines.
        at = sum(len(r.lines) for r in islice(quoted_records(start, separator, padded=True), at))
    # A space that starts a cell matters to its score, unless the header has such spaces too.
    later_names = next(_split(start[at:], separator, source.quoting), Row([])).cells[1:]
    padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    lines = chain(start[at:], lines)
    is_tsv = separator == "\t" and (later_names or source.path.ending != ".csv")
    if is_tsv and not source.quoting:
        records = _split_tsv(source, lines, at + 1, padded=padded)
    else:
        records = _split(lines, separator, source.quoting, padded=padded)
    names = next(records).cells
    return Table(names, _rows(records, names))


def _split_tsv(source: Source, lines: Iterable[str], first: int, *, padded: bool) -> Iterator[Row]:
    """Its last line may decide how its first is read, so it is read twice, and may be a pipe."""
    with TemporaryFile("w+", encoding="utf-8", newline="") as copy:
        copy.writelines(lines)
        copy.seek(0)
        # The padding is left in, so that a cell differs from what was typed only by its quotes.
        is_quoted = has_quoted_cells(source, quoted_records(copy, "\t", padded=False), first)
        copy.seek(0)
        yield from _split(copy, "\t", None if is_quoted else "none", padded=padded)


def _split(
    lines: Iterable[str], separator: str, quoting: str | None, *, padded: bool = False
) -> Iterator[Row]:
    if quoting == "none":
        records: Iterable[Record] = (Record([line], None) for line in lines)
    else:
        records = quoted_records(lines, separator, padded=padded)
    # Between tabs a stray mark is likely to be text, unless the user says that cells are quoted.
    is_strict = quoting == "csv" or (quoting is None and separator != "\t")
    problem = "A quotation mark is not closed, or not doubled." if is_strict else None
    for (line, *_), cells in records:
        if cells is not None:
            yield Row(cells)
        elif line.strip("\r\n"):
            typed = as_typed(line, separator)
            yield Row([cell.lstrip(" ") for cell in typed] if padded else typed, problem)
        else:
            yield Row([])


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
    writer = csv.writer(text, delimiter="," if ending == ".csv" else "\t")
    writer.writerow(column.name for column in columns)
    writer.writerows(map(_cell, columns, row) for row in rows)
    text.detach()


def _cell(column: Column, cell: object) -> str:
    if column.is_added and isinstance(cell, str) and cell.startswith(_FORMULA):
        return f"'{cell}"
    return as_text(cell)
