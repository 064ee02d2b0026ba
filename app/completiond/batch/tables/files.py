"""Read or write a table in the format that its ending names."""

import os
import shutil
from collections.abc import Iterable, Sequence
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from completiond.batch.tables.copy import Copy
from completiond.batch.tables.table import Column, Source
from completiond.core.errors import StartupError, first_line

_WRITTEN = {
    ".csv": "delimited",
    ".tsv": "delimited",
    ".jsonl": "jsonl",
    ".parquet": "parquet",
    ".xlsx": "xlsx",
}
_READ = _WRITTEN | {".txt": "lines", "": "lines"}
_DELIMITED = (".csv", ".tsv", ".txt", "")
_FLAGS = {"sheet": (".xlsx",), "quoting": _DELIMITED, "encoding": (*_DELIMITED, ".jsonl")}
"""The endings that each flag applies to."""


def read(source: Source) -> Copy:
    module = _format(source.path, _READ)
    ending = source.path.suffix.lower()
    for flag, endings in _FLAGS.items():
        if getattr(source, flag) is not None and ending not in endings:
            raise StartupError(f"--{flag} does not apply to a file such as {source.path}.")
    try:
        return Copy(module.read(source))
    except StartupError:
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        cause = getattr(error, "strerror", None) or first_line(error)
        raise StartupError(f"Cannot read {source.path}: {cause}.") from None


def check_destination(path: Path) -> None:
    _format(path, _WRITTEN)
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} should be a regular file.")


def check_room(path: Path, table: Copy) -> None:
    if path.suffix.lower() == ".xlsx":
        _format(path, _WRITTEN).check_room(table.count, len(table.columns), table.longest_text)


def write(path: Path, columns: Sequence[Column], rows: Iterable[list[Any]]) -> None:
    """The file gets its name only once it is whole."""
    real = path.resolve()
    partial = Path(f"{real}.partial")
    try:
        with partial.open("wb") as file:
            if real.exists():
                shutil.copymode(real, partial)
            _format(path, _WRITTEN).write(file, columns, rows, path.suffix.lower())
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    finally:
        partial.unlink(missing_ok=True)


def _format(path: Path, formats: dict[str, str]) -> ModuleType:
    """It is imported only now, so that a CSV file does not wait for Arrow to load."""
    if (name := formats.get(path.suffix.lower())) is None:
        raise StartupError(f"{path} should end in one of {', '.join(filter(None, formats))}.")
    return import_module(f"{__package__}.{name}")
