"""What `completiond score` asks of each row: its templates, and the request that they make."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from completiond.batch.tables.table import NoValue, Source, as_text, is_empty, tell
from completiond.core.errors import StartupError, shown
from completiond.core.loglikelihood.rows import By, Layout

_MARKUP = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


class Question:
    def __init__(
        self,
        text: str | None,
        context: str | None,
        continuations: Sequence[str],
        by: By,
        *,
        bits: bool,
        entropy: bool,
        correct_words: bool,
    ) -> None:
        if entropy and by == "row":
            raise StartupError("--entropy is that of a word or token. Add --by word or --by token.")
        if correct_words and by == "token":
            raise StartupError("--correct-words needs --by word or --by row.")
        if text is not None and (context is not None or continuations):
            raise StartupError("Give either --text, or --continuation with or without --context.")
        if context is not None and not continuations:
            raise StartupError("--context needs a --continuation, which is what gets scored.")
        if "" in continuations:
            raise StartupError("A --continuation is empty, so it has nothing to score.")
        self._context = context or ""
        self._continuations = continuations
        self.layout = Layout(by, bits=bits, continuations=max(len(continuations), 1))
        self._fields = self.layout.request_fields
        if entropy:
            self._fields["entropy"] = True
        if correct_words:
            self._fields |= {"correct_words": True, "detail": "words"}
        self.columns = [text or "text"]
        """Those that it reads, as the user spelt them."""
        if continuations:
            named = (name for each in (self._context, *continuations) for name in _names(each))
            self.columns = list(dict.fromkeys(named))
        if not self.columns:
            raise StartupError("No template names a column. Put its name in braces, as {sentence}.")

    def check(self, source: Source, names: Collection[str]) -> None:
        """An output by word or token has each text once for each of its parts."""
        for part in ("word", "token") if self.layout.by != "row" else ():
            if {"position", part, "logprob", "offset"} <= {n.removeprefix("score_") for n in names}:
                raise StartupError(
                    f"{source.path} already has a row for each {part}, and each of them would be "
                    "split again. Score the table that it was made from, and join the two outputs "
                    "on `position`."
                )

    def request(self, cells: Mapping[str, object]) -> dict[str, Any]:
        """`cells` has the row's value for each of `columns`."""
        texts = {name: as_text(cell) for name, cell in cells.items()}

        def fill(template: str) -> str:
            return _MARKUP.sub(lambda match: texts[match[1]] if match[1] else match[0][0], template)

        continuations = list(map(fill, self._continuations)) or [texts[self.columns[0]]]
        request = {"context": fill(self._context), "continuations": continuations}
        return request | self._fields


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
        tell("A template has \\n, which is scored as typed. For a line break, bash has $'a\\nb'.")
    return [match[1] for match in matches if match[1]]
