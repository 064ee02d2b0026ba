"""One JSON object a line. The columns are the keys of all lines, in order of appearance."""

import json
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, BinaryIO

from completiond.batch.tables.table import (
    Column,
    Row,
    Source,
    Table,
    as_json,
    distinct_names,
    text_lines,
)
from completiond.core.errors import StartupError, first_line, shown


def _integer(digits: str) -> int | Decimal:
    """A Decimal keeps every digit of one that is too long for 64 bits."""
    return number if abs(number := int(digits)) < 2**63 else Decimal(digits)


_DECODER = json.JSONDecoder(parse_int=_integer)


def read(source: Source) -> Table:
    names: list[str] = []

    def rows() -> Iterator[Row]:
        first = ""
        for number, line in enumerate(text_lines(source), 1):
            if not (line := line.strip().removeprefix("\ufeff")):
                continue
            first = first or line
            try:
                cells = _DECODER.decode(line)
                if not isinstance(cells, dict):
                    raise TypeError("it is another kind of value")
                as_json(cells)  # Half a surrogate pair can be read, but not written again.
            except (ValueError, TypeError, RecursionError) as error:
                cause = getattr(error, "msg", None) or first_line(error)
                yield Row([], f"Line {number} is not a JSON object ({cause}): {line}")
            else:
                names.extend([name for name in cells if name not in names])
                yield Row([cells.get(name) for name in names])
        if not first:
            raise StartupError(f"{source.path} is empty.")
        if not names or first.startswith("["):
            raise StartupError(
                f"{source.path} needs one JSON object a line, but starts with {shown(first)}. "
                "Convert an array, as with `jq -c '.[]'`."
            )

    return Table(names, rows())


def write(file: BinaryIO, columns: Sequence[Column], rows: Iterable[list[Any]], _: str) -> None:
    names = distinct_names(columns)
    file.writelines(as_json(dict(zip(names, row, strict=True))) + b"\n" for row in rows)
