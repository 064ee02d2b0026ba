"""A file whose name tells no format: plain lines as the column `text`, unless it is a table."""

import re
from collections.abc import Sequence
from itertools import chain, islice

from completiond.batch.tables import delimited, jsonl
from completiond.batch.tables.header import HEAD, folded, header_rows
from completiond.batch.tables.table import Row, Source, Table, text_lines

_OPENS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def read(source: Source) -> Table:
    rest = text_lines(source)
    start = list(islice(rest, HEAD))
    lines, filled = chain(start, rest), [line for line in start if line.strip()]
    is_txt = source.path.ending == ".txt"
    if _has_objects(source, filled) or (not is_txt and _OPENS_JSON.match("".join(filled))):
        return jsonl.parse(source, lines)
    # A spreadsheet saves its tab-separated "Unicode text" as .txt, and a pipe may carry any table.
    for head in delimited.heads(source, filled)[: 1 if is_txt else None]:
        split = [row for row in head if len(row) > 1]
        if 2 * len(split) >= len(head) and header_rows(source, split):
            return delimited.parse(source, lines)
    return Table(["text"], (Row([line.rstrip("\r\n")]) for line in lines if line.strip()))


def _has_objects(source: Source, lines: Sequence[str]) -> bool:
    """Whether half of the lines are JSON objects with the wanted keys."""
    wanted = set(map(folded, source.wanted))
    found = [line for line in lines if wanted <= set(map(folded, jsonl.parse_line(line)[0]))]
    return bool(found) and 2 * len(found) >= len(lines)
