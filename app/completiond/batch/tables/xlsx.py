"""Excel's workbooks, a row at a time. Values are kept, but not formulas or styles."""

import datetime
import math
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils.escape import unescape

from completiond.batch.tables.header import HEAD, choose_header, folded, header_rows
from completiond.batch.tables.table import Column, NoValue, Row, Source, Table, as_text, is_empty
from completiond.core.errors import StartupError, first_line, shown

_ROWS, _COLUMNS, _CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1
_TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
"""XML cannot hold these characters, and the last would be read as the start of an escape."""


def read(source: Source) -> Table:
    names: list[str] = []

    def rows() -> Iterator[Row]:
        # openpyxl gives either a formula's last result or its text, so the file is opened twice.
        with _workbook(source, results=True) as book, _workbook(source, results=False) as formulas:
            sheets = _sheets(source, book)
            way, at = choose_header(source, [_head(sheet) for sheet in sheets])
            records = islice(_records(sheets[way], formulas[sheets[way].title]), at, None)
            names.extend(map(as_text, next(records)))
            for cells in records:
                if not all(map(is_empty, cells)):
                    names.extend([""] * (len(cells) - len(names)))
                    yield Row(cells)

    return Table(names, rows())


@contextmanager
def _workbook(source: Source, *, results: bool) -> Iterator[Any]:
    # openpyxl warns of each style and extension that it passes over, and none of them is a cell.
    with source.path.reading() as file, warnings.catch_warnings(action="ignore"):
        try:
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=results)) as book:
                yield book
        except StartupError:
            raise
        except Exception as error:  # A damaged file fails in zlib, in XML or anywhere above them.
            raise StartupError(
                f"Cannot read {source.path} as a workbook: {first_line(error)}. Save it as .xlsx, "
                "with no password."
            ) from None


def _sheets(source: Source, book: Any) -> Any:
    """The one to read, or all of them if none has the columns."""
    if source.sheet is not None:
        found = [each for each in book.worksheets if folded(each.title) == folded(source.sheet)]
        if not found:
            titles = ", ".join(map(shown, book.sheetnames))
            raise StartupError(f"{source.path} has no sheet {shown(source.sheet)}, only {titles}.")
        return found
    found = [each for each in book.worksheets if header_rows(source, _head(each))]
    found = [each for each in found if each.sheet_state == "visible"] or found
    if len(found) > 1:
        titles = ", ".join(shown(each.title) for each in found)
        raise StartupError(
            f"Several sheets of {source.path} have the columns: {titles}. Choose one with --sheet."
        )
    return found or book.worksheets


def _head(sheet: Any) -> list[list[str]]:
    return [list(map(as_text, cells)) for cells in islice(_records(sheet), HEAD)]


def _records(sheet: Any, formulas: Any = None) -> Iterator[list[Any]]:
    for row, sources in zip(_rows(sheet), _rows(formulas or sheet), strict=True):
        cells = list(map(_value, row, sources))
        while cells and cells[-1] is None:
            cells.pop()
        yield cells


def _rows(sheet: Any) -> Any:
    sheet.reset_dimensions()  # Some programs state too small a size, which would cut rows off.
    return sheet.rows


def _value(cell: Any, source: Any) -> object:
    value = cell.value
    if cell.data_type == "e" and value:
        return NoValue(value)
    # A result that is the empty text has the type "str".
    if value is None and source.data_type == "f" and cell.data_type != "str":
        return NoValue(source.value if isinstance(source.value, str) else "=")
    if isinstance(value, str):
        # An emoji may be escaped as two UTF-16 units. A lone one is no character.
        return unescape(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # The sheet shows 7 as 007.
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value if "h" in cell.number_format.lower() else value.date()
    return value


def check_room(rows: int = 0, columns: int = 0, characters: int = 0) -> None:
    limits = (
        (rows, _ROWS, "rows"),
        (columns, _COLUMNS, "columns"),
        (characters, _CHARACTERS, "characters in a cell"),
    )
    for size, limit, what in limits:
        if size > limit:
            raise StartupError(f"A sheet holds {limit} {what} at most. Write .csv or .parquet.")


def write(file: BinaryIO, columns: Sequence[Column], rows: Iterable[list[Any]], _: str) -> None:
    book = openpyxl.Workbook(write_only=True)
    with closing(book.create_sheet("scores")) as sheet:
        for number, row in enumerate(chain([[column.name for column in columns]], rows)):
            check_room(number, len(row))
            sheet.append([_cell(sheet, value) for value in row])
    book.save(file)


def _cell(sheet: Any, value: object) -> object:
    match value:
        case None | "":
            return None
        case int() if abs(value) < 10**15:  # A spreadsheet rounds longer numbers.
            return value
        case float() if math.isfinite(value):
            return value
        case datetime.date() | datetime.time() | datetime.timedelta():
            if getattr(value, "tzinfo", None) is None:
                return value
    text = _TO_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", as_text(value))
    check_room(characters=len(text))
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # Otherwise text that begins with "=" would become a formula.
    return cell
