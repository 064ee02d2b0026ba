"""Find the columns that the user named, and so the row that is the header."""

import unicodedata
from collections.abc import Sequence

from completiond.batch.tables.table import Source, tell
from completiond.core.errors import StartupError, shown

HEAD = 20
"""The header is among so many first rows."""
Head = Sequence[Sequence[str]]
_HOW_TO_NAME = "Name a column with --text, or in braces in a template."


def folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def find_columns(source: Source, names: Sequence[str]) -> dict[str, int]:
    """The place of each wanted column. An exact name beats one in another letter case."""
    places = {}
    for wanted in source.wanted:
        found = [place for place, name in enumerate(names) if name == wanted] or [
            place for place, name in enumerate(names) if folded(name) == folded(wanted)
        ]
        if not found:
            raise StartupError(
                f"{source.path} has no column {shown(wanted)}. It has {_listed(names) or 'none'}. "
                f"{_HOW_TO_NAME}"
            )
        if len(found) > 1:
            raise StartupError(
                f"Columns {found[0] + 1} and {found[1] + 1} of {source.path} are both called "
                f"{shown(wanted)}. Rename one."
            )
        places[wanted] = found[0]
    return places


def header_rows(source: Source, head: Head) -> list[int]:
    """The rows that have every wanted name, unless the row above is of the same table."""
    return [
        at
        for at, row in enumerate(head)
        if _has_names(source, row) and (at == 0 or _is_title(head[at - 1], row))
    ]


def _has_names(source: Source, row: Sequence[str]) -> bool:
    return set(map(folded, source.wanted)) <= set(map(folded, row))


def _is_title(above: Sequence[str], row: Sequence[str]) -> bool:
    """A title fills fewer cells than the header, or its own commas split it into more."""
    return _filled(above) < _filled(row) or len(above) > len(row) > 1


def choose_header(source: Source, heads: Sequence[Head]) -> tuple[int, int]:
    """Of several ways to read the first rows, which has the header, and in which row."""
    found = sorted((at, way) for way, head in enumerate(heads) for at in header_rows(source, head))
    if not found:
        raise _no_header(source, heads)
    at, way = found[0]
    wider = [later for later, other in found if later > at and _filled(heads[other][later]) > 1]
    if wider and _filled(heads[way][at]) == 1:
        raise StartupError(
            f"Rows {at + 1} and {wider[0] + 1} of {source.path} could each be the header, since "
            f"both have {shown(source.wanted[0])}. Delete the title, or rename the column."
        )
    if any(map(_filled, heads[way][:at])):
        tell(f"The header of {source.path} is in row {at + 1}. What is above it is left out.")
    return way, at


def _no_header(source: Source, heads: Sequence[Head]) -> StartupError:
    """The first row may be a title, so the first with several cells is shown as well."""
    rows = [(at, row) for head in heads for at, row in enumerate(head) if _filled(row)]
    if not rows:
        return StartupError(f"{source.path} is empty, or has no header in its first {HEAD} rows.")
    rows.sort(key=lambda each: (each[0], -_filled(each[1])))
    likely = dict([rows[0], next((each for each in rows if _filled(each[1]) > 1), rows[0])])
    seen = {folded(name) for row in likely.values() for name in row}
    missing = [name for name in source.wanted if folded(name) not in seen] or source.wanted
    have = " ".join(f"Row {at + 1} has {_listed(row)}." for at, row in likely.items())
    if later := [at for at, row in rows if _has_names(source, row)]:
        have += f" If row {later[0] + 1} is the header, delete the title above it."
    return StartupError(f"{source.path} has no column {_listed(missing)}. {have} {_HOW_TO_NAME}")


def _filled(row: Sequence[str]) -> int:
    return len([cell for cell in row if cell.strip()])


def _listed(names: Sequence[str]) -> str:
    """Accents stay as they are, so that a name can be copied from the message."""
    filled = (name for name in names if name.strip())
    return ", ".join(f'"{name[:80]}"' if name.isprintable() else shown(name) for name in filled)
