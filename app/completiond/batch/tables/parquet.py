"""Parquet, a batch of rows at a time."""

import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from completiond.batch.tables.header import find_columns
from completiond.batch.tables.table import (
    Column,
    LongInt,
    Row,
    Source,
    Table,
    as_text,
    distinct_names,
)
from completiond.core.errors import StartupError, first_line

_BATCH = 4096
_HAS_TIME = re.compile("time|date|duration")
_TYPES: list[tuple[set[type], Any]] = [
    ({str}, pa.string()),
    ({bool}, pa.bool_()),
    ({int, LongInt}, pa.int64()),
    ({int, float}, pa.float64()),
    ({datetime.datetime}, pa.timestamp("us")),
    ({datetime.date}, pa.date32()),
    ({datetime.time}, pa.time64("us")),
]


class _Time(str):
    """A time that Python cannot hold, such as one with nanoseconds, as text and as it is stored."""

    ticks: int


def read(source: Source) -> Table:
    names: list[str] = []
    fields: list[Any] = []

    def rows() -> Iterator[Row]:
        with source.path.reading() as raw:
            try:
                file = pq.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
                fields.extend(file.schema_arrow)
                names.extend(file.schema_arrow.names)
                find_columns(source, names)  # A wrong name is told before a long read.
                for batch in file.iter_batches(_BATCH, use_threads=False):
                    for cells in zip(*map(_values, batch.columns), strict=True):
                        yield Row(list(cells))
            except pa.ArrowException as error:
                cause = first_line(error)
                raise StartupError(f"Cannot read {source.path} as Parquet: {cause}") from None

    return Table(names, rows(), fields)


def _values(array: Any) -> Any:
    # With pandas installed, Arrow drops the nanoseconds of these, where it would otherwise raise.
    is_nested = pa.types.is_nested(array.type)
    if array.type != pa.time64("ns") and not (is_nested and "[ns" in str(array.type)):
        with suppress(ValueError, OverflowError):
            return array.to_pylist()
    return list(map(_exact, array))


def _exact(scalar: Any) -> Any:
    """Its value, with each time in it as a `_Time`."""
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_temporal(kind):
        return _time(scalar)
    if pa.types.is_struct(kind):
        return {name: _exact(item) for name, item in scalar.items()}
    if pa.types.is_map(kind):
        return [tuple(_exact(pair).values()) for pair in scalar.values]
    return list(map(_exact, scalar.values)) if pa.types.is_nested(kind) else scalar.as_py()


def _time(scalar: Any) -> _Time:
    time = _Time(scalar.cast(pa.string()).as_py())
    time.ticks = scalar.value
    return time


def write(file: BinaryIO, columns: Sequence[Column], rows: Iterable[list[Any]], _: str) -> None:
    schema = pa.schema(map(_field, columns, distinct_names(columns)))
    rest = iter(rows)
    with pq.ParquetWriter(file, schema) as writer:
        while batch := list(islice(rest, _BATCH)):
            arrays = list(map(_array, zip(*batch, strict=True), schema.types))
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _field(column: Column, name: str) -> Any:
    if column.field is not None:
        return column.field.with_name(name)
    kinds = column.kinds - {type(None)}
    return pa.field(name, next((kind for held, kind in _TYPES if kinds <= held), pa.string()))


def _array(cells: Sequence[Any], kind: Any) -> Any:
    if kind == pa.string():
        cells = [None if cell is None else as_text(cell) for cell in cells]
    elif kind == pa.float64():
        cells = [None if cell is None else float(cell) for cell in cells]
    elif _HAS_TIME.search(str(kind)):
        cells = list(map(_ticks, cells))
    return pa.array(cells, kind)


def _ticks(cell: Any) -> Any:
    match cell:
        case _Time():
            return cell.ticks
        case dict():
            return {name: _ticks(item) for name, item in cell.items()}
        case list() | tuple():
            return type(cell)(map(_ticks, cell))
    return cell
