"""One JSON object a line. The columns are the keys of all lines, in order of appearance."""

import json
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, BinaryIO

from completiond.batch.tables.table import (
    Column,
    EmptyFile,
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
_SPARSE_KEYS = 1000
"""Every row gets every column, so without this limit the output could grow with the square."""


def read(source: Source) -> Table:
    return parse(source, text_lines(source))


def parse(source: Source, lines: Iterable[str]) -> Table:
    names: list[str] = []

    def rows() -> Iterator[Row]:
        first, known, widest = "", set[str](), 0
        for number, line in enumerate(lines, 1):
            if not (line := line.strip().removeprefix("\ufeff")):
                continue
            first = first or line
            cells, problem = parse_line(line)
            names.extend([name for name in cells if name not in known])
            known.update(cells)
            if len(names) > (widest := max(widest, len(cells))) + _SPARSE_KEYS:
                raise StartupError(
                    f"By line {number}, {source.path} has {_SPARSE_KEYS} more keys than any one "
                    "line, and each is a column. Put those that vary inside one object."
                )
            yield Row([cells.get(name) for name in names], problem and f"Line {number} {problem}")
        if not first:
            raise EmptyFile(f"{source.path} is empty.")
        if not names or first.startswith("["):
            raise StartupError(
                f"{source.path} needs one JSON object a line, but starts with {shown(first)}. "
                "Convert an array, as with `jq -c '.[]'`."
            )

    return Table(names, rows())


def parse_line(line: str) -> tuple[dict[str, Any], str | None]:
    """Its cells, and what is wrong with it."""
    try:
        cells = _DECODER.decode(line)
        if not isinstance(cells, dict):
            raise TypeError("it is another kind of value")
        if _is_writable(cells):
            return cells, None
        # The other cells stay, so that the row can be found. These become their JSON, as text.
        bad = [name for name, cell in cells.items() if not _is_writable({name: cell})]
        cells |= {name: json.dumps(cells[name], default=str) for name in bad}
    except (ValueError, TypeError, RecursionError) as error:
        cause = getattr(error, "msg", None) or first_line(error)
        return {}, f"is not a JSON object ({cause}): {line}"
    cells = {name.encode(errors="backslashreplace").decode(): cells[name] for name in cells}
    return cells, f"has half a surrogate pair, or too deep a nesting, in {shown(bad[0])}."


def _is_writable(value: object) -> bool:
    try:
        as_json(value)
    except (TypeError, RecursionError):
        return False
    return True


def write(file: BinaryIO, columns: Sequence[Column], rows: Iterable[list[Any]], _: str) -> None:
    names = distinct_names(columns)
    file.writelines(as_json(dict(zip(names, row, strict=True))) + b"\n" for row in rows)
