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
    filled = [line for line in start if line.strip()]
    tabbed = [line.split("\t") for line in filled if "\t" in line]
    if 2 * len(tabbed) >= len(filled) and header_rows(source, tabbed):
        return delimited.parse(source, lines)
    return Table(["text"], (Row([line.rstrip("\r\n")]) for line in lines if line.strip()))
