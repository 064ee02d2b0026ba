"""What all formats share: a table that is being read, and the columns of one to write."""

import datetime
import io
import json
import math
import sys
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import orjson
from tqdm import tqdm

from completiond.batch.files.paths import File
from completiond.core.errors import StartupError, shown


class Source(NamedTuple):
    path: File
    wanted: Sequence[str]
    """The columns that the user named. They tell the header from a title above it."""
    sheet: str | None = None
    encoding: str | None = None
    quoting: Literal["csv", "none"] | None = None


class EmptyFile(StartupError):
    """It has not even a header."""


class Row(NamedTuple):
    cells: list[Any]
    problem: str | None = None


class NoValue(str):
    """What a cell shows in place of a value, such as a spreadsheet's #N/A. It is never scored."""


class LongInt:
    """Among a column's kinds, it stands for an integer that a float cannot hold."""


class Column(NamedTuple):
    name: str
    kinds: set[type]
    """The types of its cells."""
    field: Any = None
    """Its Arrow field, if it comes from Parquet."""
    is_added: bool = False


class Table(NamedTuple):
    names: list[str]
    """In a format with no fixed header, they grow as the rows are read."""
    rows: Iterable[Row]
    fields: Sequence[Any] = ()


def text_lines(source: Source) -> Iterator[str]:
    """With their line ends. The file is read once, since it may be a pipe."""
    with source.path.reading() as file:
        encoding = source.encoding or json.detect_encoding(file.peek(4)[:4])
        try:
            lines = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
        except LookupError:
            raise StartupError(f"There is no encoding {shown(encoding)}.") from None
        for number, line in enumerate(lines, 1):
            try:
                line.encode()
            except UnicodeEncodeError:
                raise StartupError(
                    f"Line {number} of {source.path} is not {encoding}. Save the file as UTF-8, or "
                    "name its encoding, as with --encoding cp1252."
                ) from None
            yield line.removeprefix("\ufeff") if number == 1 else line


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: object) -> str:
    match cell:
        case str():
            return cell
        case None:
            return ""
        case bool() | list() | dict():
            return as_json(cell).decode()
        case bytes():
            return b64encode(cell).decode()
        case datetime.date() | datetime.time():
            return cell.isoformat()
    return str(cell)


def as_json(value: object) -> bytes:
    return orjson.dumps(_with_infinities(value), _json_form)


def _with_infinities(value: object) -> object:
    """orjson would write them, and NaN, as null. Python, pandas and Arrow read these words."""
    match value:
        case float() if not math.isfinite(value):
            return orjson.Fragment(json.dumps(value))
        case dict():
            return {name: _with_infinities(item) for name, item in value.items()}
        case list() | tuple():
            return list(map(_with_infinities, value))
    return value


def _json_form(cell: object) -> object:
    return orjson.Fragment(str(cell)) if isinstance(cell, Decimal) else as_text(cell)


def distinct_names(columns: Sequence[Column]) -> list[str]:
    """For a format that finds a cell by its name, where a name used twice would lose one."""
    given, names = {column.name for column in columns}, dict[str, None]()
    for place, column in enumerate(columns, 1):
        name = column.name
        while name in names or (name != column.name and name in given):
            name = f"{name}_{place}"
        names[name] = None
    return list(names)


def tell(message: str) -> None:
    tqdm.write(message, sys.stderr)
