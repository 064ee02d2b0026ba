"""Text with `{column}` in it, and the cells that can fill it."""

import re
import unicodedata
from collections.abc import Mapping

from completiond.batch.tables.table import NoValue, as_text, is_empty, tell
from completiond.core.errors import StartupError, shown

_MARKUP = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


def named_columns(*templates: str) -> list[str]:
    if not (names := [name for template in templates for name in _names(template)]):
        raise StartupError("No template names a column. Put its name in braces, as {sentence}.")
    return list(dict.fromkeys(names))


def fill(template: str, cells: Mapping[str, object]) -> str:
    return _MARKUP.sub(
        lambda match: as_text(cells[match[1]]) if match[1] else match[0][0], template
    )


def as_chat(text: str) -> dict[str, object]:
    return {"messages": [{"role": "user", "content": text}]}


def unfit(cell: object) -> str | None:
    """Why a cell cannot go into a template, if it cannot."""
    if isinstance(cell, bytes | list | dict):
        return "holds bytes, a list or an object, and not text"
    if isinstance(cell, NoValue):
        if cell.startswith("="):
            return "is a formula with no stored result. Open the file in a spreadsheet, and save it"
        return f"holds the error {cell}"
    return "is empty" if is_empty(cell) else None


def invisible_part(cell: object) -> str | None:
    """Something that changes a cell's tokens, though a spreadsheet does not show it."""
    text = as_text(cell)
    if text != text.strip():
        return "white space at its start or end"
    if "\xa0" in text:
        return "a no-break space"
    if not (shown_part := "".join(text.splitlines()).replace("\t", "")).isprintable():
        return f"the invisible U+{next(ord(c) for c in shown_part if not c.isprintable()):04X}"
    return None if unicodedata.is_normalized("NFC", text) else "an accent apart from its letter"


def _names(template: str) -> list[str]:
    matches = list(_MARKUP.finditer(template))
    if any(match[0] in ("{", "}") for match in matches):
        raise StartupError(
            f"The template {shown(template)} has a lone brace. Write a column as {{name}}, and a "
            "brace itself twice."
        )
    if "\\n" in template:
        tell("A template has \\n, which is sent as typed. For a line break, bash has $'a\\nb'.")
    return [match[1] for match in matches if match[1]]
