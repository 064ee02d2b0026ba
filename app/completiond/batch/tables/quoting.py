"""Quotation marks in delimited text: reading them, and telling whether a TSV file uses them.

Python, pandas, R and spreadsheets quote a TSV cell as they would in CSV. Other programs quote
nothing, so that a mark is part of the text. The ending does not say which, but the cells often do.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from completiond.batch.tables.table import Source
from completiond.core.errors import StartupError

_LONGEST_RECORD = 2**26
_MAY_NEED_QUOTES = re.compile(r"[,;]|^\s|\s$")
"""Spreadsheets and some libraries quote such a cell, though tabs do not require it."""


class Record(NamedTuple):
    lines: list[str]
    cells: list[str] | None
    """None for a line with a stray quotation mark."""


def as_typed(line: str, separator: str) -> list[str]:
    return line.rstrip("\r\n").split(separator)


def quoted_records(lines: Iterable[str], separator: str, *, padded: bool) -> Iterator[Record]:
    """A stray quotation mark fails its own line, and the lines that it swallowed are read again."""
    csv.field_size_limit(_LONGEST_RECORD)
    rest, taken, again = iter(lines), list[str](), list[str]()

    def reader(lines: Iterable[str]) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=True)

    def feed() -> Iterator[str]:
        size = 0
        while line := again.pop() if again else next(rest, ""):
            size = len(line) + (size if taken else 0)
            taken.append(line)
            if size > _LONGEST_RECORD:
                raise csv.Error
            yield line

    while True:
        try:
            for cells in reader(feed()):
                yield Record(taken.copy(), cells)
                taken.clear()
            return
        except csv.Error:
            first, *swallowed = taken
            taken.clear()
        yield Record([first], None)
        # A cell that one of these leaves open would run on to the same error. Each is therefore
        # read alone, which keeps the time linear. Only the last may begin a cell of several lines.
        for line in swallowed[:-1]:
            try:
                yield Record([line], next(reader([line])))
            except csv.Error:
                yield Record([line], None)
        again.extend(swallowed[-1:])


def has_quoted_cells(source: Source, records: Iterator[Record], first_line: int) -> bool:
    """For a TSV file, whose header is the first of `records`. Raises if the file does not tell."""
    header = next(records)
    names = header.cells or []
    if names != as_typed(header.lines[0], "\t"):
        return header.cells is not None
    seen: dict[str, int] = {}
    """The first line that gives each kind of evidence."""
    number = first_line + 1
    for record in records:
        seen.setdefault(_evidence(record, len(names)), number)
        number += len(record.lines)
    if "indented" in seen:
        kind = "either" if "blank start" in seen else "quoted"
        seen.setdefault(kind, seen["indented"])
    if "quoted" in seen and "typed" in seen:
        problem = (
            f"Line {seen['quoted']} of {source.path} is quoted, but line {seen['typed']} is not"
        )
    elif "either" in seen and seen.keys().isdisjoint(("quoted", "typed", "bare mark")):
        problem = (
            f"The quotation marks in line {seen['either']} of {source.path} can be read two ways"
        )
    else:
        return "quoted" in seen
    raise StartupError(
        f"{problem}. Give --quoting none if each line is a row and its marks are text, or "
        "--quoting csv if marks enclose cells."
    )


def _evidence(record: Record, width: int) -> str:
    """What one record says of the program that wrote it."""
    lines, cells = record
    if cells is None:
        return "typed"
    typed = as_typed(lines[0], "\t")
    if cells == typed or not cells:
        if '"' in lines[0]:
            return "bare mark"  # A program that quotes would mostly have doubled it.
        return "blank start" if lines[0].startswith("\t") and lines[0].strip() else "none"
    if len(lines) == 1 and len(cells) == len(typed):
        enclosed = [cell for cell, raw in zip(cells, typed, strict=True) if cell != raw]
        if any('"' in cell or not cell for cell in enclosed):
            return "quoted"
        return "either" if all(map(_MAY_NEED_QUOTES.search, enclosed)) else "typed"
    filled = [line for line in lines if line.strip()]
    rows = [line for line in filled if line.count("\t") == width - 1]
    if len(cells) != width:
        return "typed" if rows == filled else "either"
    # Python's csv and Excel end a row with CRLF, and leave a cell's own line breaks as they are.
    if lines[-1].endswith("\r\n") and not lines[0].endswith("\r\n"):
        return "quoted"
    if len(rows) < min(2, len(filled)):
        return "quoted"
    if width > 1 and all(line.startswith("\t") for line in rows[1:]):
        return "indented"
    return "typed" if width > 1 and len(rows) > 2 and rows == filled else "either"
