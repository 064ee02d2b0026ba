"""`completiond score`: make a request of each row, run them, and write the rows with scores."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from completiond.batch.input import Input
from completiond.batch.output import Output, refuse_same_file
from completiond.batch.question import Question, invisible_part, unfit
from completiond.batch.replies import Replies
from completiond.batch.run import answer_all
from completiond.batch.tables import files
from completiond.batch.tables.copy import Copy
from completiond.batch.tables.header import find_columns, folded
from completiond.batch.tables.table import Column, Source, tell
from completiond.batch.targets import Target
from completiond.core.errors import StartupError, shown
from completiond.core.loglikelihood.rows import Scores


def score_table(
    source: Source,
    destination: Path,
    question: Question,
    target: Callable[[], Target],
    concurrency: int,
    model: str | None,
    *,
    any_fingerprint: bool,
) -> bool:
    """Whatever can be refused without the model is refused before `target` loads one.

    Returns whether any row has scores.
    """
    files.check_destination(destination)
    refuse_same_file(source.path, destination)
    progress = Path(f"{destination}.progress")
    with closing(files.read(source)) as table:
        files.check_room(destination, table)
        scoring = _Scoring(source, table, question)
        lines = Input(source.path, scoring.requests(), model)
        with closing(lines), Output(progress, "score") as output:
            try:
                flags = {"retry_errors": True, "any_fingerprint": any_fingerprint}
                answer_all(lines, output, target, concurrency, model, **flags)
                scoring.write(output, destination)
            finally:
                if progress.exists() and not progress.stat().st_size:
                    progress.unlink()
            if scoring.may_mend:
                tell(f"The server failed on some rows. {progress} stays: run again to retry them.")
            else:
                progress.unlink(missing_ok=True)
    rows = "1 row" if table.count == 1 else f"{table.count} rows"
    tell(f"{rows} of {source.path} in {destination}, {scoring.failed} with an error.")
    return scoring.failed < table.count


class _Asked(NamedTuple):
    number: int
    """Counted from 1, without the header and empty rows."""
    cells: list[Any]
    problem: str | None


class _Scoring:
    def __init__(self, source: Source, table: Copy, question: Question) -> None:
        self._path, self._table, self._question = source.path, table, question
        self._places = find_columns(source, names := [column.name for column in table.columns])
        question.check(source, names)
        self.failed = 0
        self.may_mend = False
        """Whether the server, and not the row, was at fault for any error."""

    def requests(self) -> Iterator[tuple[int, str]]:
        if all(row.problem for row in self._rows()):
            first = next(self._rows(), None)
            cause = f" The first fails so: {first.problem}" if first else ""
            raise StartupError(f"{self._path} has no row to score.{cause}")
        told = False
        for row in self._rows():
            if not row.problem:
                cells = {name: row.cells[place] for name, place in self._places.items()}
                if not told and (parts := list(filter(None, map(invisible_part, cells.values())))):
                    tell(f"Data row {row.number} has {parts[0]}. Cells are scored as they are.")
                    told = True
                yield row.number, orjson.dumps(self._question.request(cells)).decode()

    def write(self, output: Output, destination: Path) -> None:
        try:
            with closing(Replies(output)) as replies:
                example = replies.example()
                added = self._question.layout.columns(example and example["data"])
                rows = (
                    [*row.cells, *map(scores.get, added)]
                    for row in self._rows()
                    for scores in self._scores(row, replies)
                )
                files.write(destination, _with_added(self._table.columns, added), rows)
        except (OSError, sqlite3.Error, StartupError) as error:
            cause = str(getattr(error, "strerror", None) or error).rstrip(".")
            raise StartupError(
                f"Cannot write {destination}: {cause}. The scores are kept in {output.path}. To "
                "use them for another OUT, rename that file to match."
            ) from None

    def _rows(self) -> Iterator[_Asked]:
        for number, (cells, problem) in enumerate(self._table, 1):
            for name, place in self._places.items():
                if not problem and (why := unfit(cells[place])):
                    problem = f"The cell in {shown(name)} {why}."
            yield _Asked(number, cells, problem)

    def _scores(self, row: _Asked, replies: Replies) -> list[Scores]:
        problem = row.problem
        if not problem:
            line = replies[row.number]
            reply = line["response"]["body"]
            if not line["error"]:
                return self._question.layout.rows(reply["data"])
            problem = line["error"]["message"] or f"HTTP {line['response']['status_code']}"
            self.may_mend |= line["response"]["status_code"] >= 500
        self.failed += 1
        return [{"error": problem}]


def _with_added(own: list[Column], added: dict[str, type]) -> list[Column]:
    """The input's columns keep their names, so ours give way."""
    columns, taken = list(own), {folded(column.name) for column in own}
    for wanted, kind in added.items():
        name = wanted
        while name in taken:
            name = f"score_{name}"
        if name != wanted:
            tell(f"The table has a column {shown(wanted)}, so the new one is {shown(name)}.")
        columns.append(Column(name, {kind}, is_added=True))
    return columns
