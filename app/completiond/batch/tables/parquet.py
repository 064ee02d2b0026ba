"""Parquet, a batch of rows at a time."""

import datetime
from collections.abc import Iterable, Iterator, Sequence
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
    def rows() -> Iterator[Row]:
        with file:
            try:
                for batch in file.iter_batches(_BATCH, use_threads=False):
                    for cells in zip(*map(_values, batch.columns), strict=True):
                        yield Row(list(cells))
            except pa.ArrowException as error:
                raise _unreadable(source, error) from None

    try:
        file = pq.ParquetFile(source.path, buffer_size=2**20, pre_buffer=False)
    except pa.ArrowException as error:
        raise _unreadable(source, error) from None
    find_columns(source, file.schema_arrow.names)  # A wrong name is told before a long read.
    return Table(file.schema_arrow.names, rows(), list(file.schema_arrow))


def _unreadable(source: Source, error: Exception) -> StartupError:
    return StartupError(f"Cannot read {source.path} as Parquet: {first_line(error)}")


def _values(array: Any) -> Any:
    if array.type == pa.time64("ns"):  # With pandas installed, Arrow would drop the nanoseconds.
        return _times(array)
    try:
        return array.to_pylist()
    except (ValueError, OverflowError):
        return _times(array)


def _times(array: Any) -> list[_Time | None]:
    return [_time(each) if each.is_valid else None for each in array]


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
    elif pa.types.is_temporal(kind):
        cells = [cell.ticks if isinstance(cell, _Time) else cell for cell in cells]
    return pa.array(cells, kind)
