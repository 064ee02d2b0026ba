"""Read or write a table in the format that its ending names."""

from collections.abc import Iterable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any, BinaryIO

from completiond.batch.files.paths import File, in_one_line
from completiond.batch.tables.copy import Copy
from completiond.batch.tables.table import Column, Source
from completiond.core.errors import StartupError

_WRITTEN = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".txt": "delimited",
    ".jsonl": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
ENDINGS = tuple(_WRITTEN)
_READ = _WRITTEN | {".txt": "lines", "": "lines"}
_DELIMITED = (".csv", ".tsv", ".txt", "")
_FLAGS = {"sheet": (".xlsx",), "quoting": _DELIMITED, "encoding": (*_DELIMITED, ".jsonl")}
"""The endings that each flag applies to."""


def read(source: Source) -> Copy:
    module = _format(source.path, _READ)
    for flag, endings in _FLAGS.items():
        if getattr(source, flag) is not None and source.path.ending not in endings:
            raise StartupError(f"--{flag} does not apply to a file such as {source.path}.")
    with in_one_line(f"Cannot read {source.path}"):
        return Copy(module.read(source))


def check_destination(path: File) -> None:
    _format(path, _WRITTEN)
    if path.local and path.local.exists() and not path.local.is_file():
        raise StartupError(f"{path} should be a regular file.")
    if path.ending == ".xlsx" and path.compression:
        raise StartupError(f"{path} should end in .xlsx, since a workbook is compressed as it is.")


def check_room(path: File, table: Copy) -> None:
    if path.ending == ".xlsx":
        _format(path, _WRITTEN).check_room(table.count, len(table.columns), table.longest_text)


def write(file: BinaryIO, path: File, columns: Sequence[Column], rows: Iterable[list[Any]]) -> None:
    """`file` comes from `path.writing`."""
    _format(path, _WRITTEN).write(file, columns, rows, path.ending)


def _format(path: File, formats: dict[str, str]) -> ModuleType:
    """It is imported only now, so that a CSV file does not wait for Arrow to load."""
    if (name := formats.get(path.ending)) is None:
        raise StartupError(f"{path} should end in one of {', '.join(ENDINGS)}.")
    return import_module(f"{__package__}.{name}")
