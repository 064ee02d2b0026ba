"""Plain lines, as a table with the one column `text`."""

from itertools import chain, islice

from completiond.batch.tables import delimited
from completiond.batch.tables.header import HEAD, header_rows
from completiond.batch.tables.table import Row, Source, Table, text_lines


def read(source: Source) -> Table:
    rest = text_lines(source)
    start = list(islice(rest, HEAD))
    lines = chain(start, rest)
    # A spreadsheet saves its tab-separated "Unicode text" under the same ending.
    if header_rows(source, [line.split("\t") for line in start if "\t" in line]):
        return delimited.parse(source, lines)
    return Table(["text"], (Row([line.rstrip("\r\n")]) for line in lines if line.strip()))
