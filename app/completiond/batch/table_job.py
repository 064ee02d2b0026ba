"""One table: a request for each row, and then the rows again with their answers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from itertools import repeat
from pathlib import Path
from typing import NamedTuple

import orjson

from completiond.batch.files.input import Input
from completiond.batch.files.output import Output, refuse_same_file
from completiond.batch.files.paths import File, in_one_line
from completiond.batch.files.replies import Replies
from completiond.batch.job import Job
from completiond.batch.questions.question import Asked, Cells, Question
from completiond.batch.questions.templates import unfit
from completiond.batch.tables import files
from completiond.batch.tables.copy import Copy
from completiond.batch.tables.header import find_columns, folded
from completiond.batch.tables.table import Column, EmptyFile, Source, Table, tell
from completiond.batch.tally import Tally
from completiond.core.errors import StartupError, shown


class Shard(NamedTuple):
    source: Source
    destination: File | None
    progress: Path
    name: str = ""
    """Its path within a corpus. A table on its own has none."""


class Result(NamedTuple):
    tally: Tally
    model: str
    """The digest of the model."""
    may_mend: bool
    """Whether the server, and not the row, was at fault for any error."""


class TableJob(Job):
    def __init__(
        self,
        shard: Shard,
        question: Question,
        model: str | None,
        on_result: Callable[[Result], None],
    ) -> None:
        """`on_result` is called just before the output gets its name."""
        self._shard, self._question, self._on_result = shard, question, on_result
        self._tally, self._may_mend = Tally(), False
        source, destination, progress, _ = shard
        if destination:
            files.check_destination(destination)
            refuse_same_file(source.path, destination)
        with ExitStack() as opened:
            self._table = table = opened.enter_context(closing(_read(shard)))
            if destination:
                files.check_room(destination, table)
            self._places = find_columns(source, names := [column.name for column in table.columns])
            question.check(source, names)
            lines = opened.enter_context(closing(Input(source.path, self._requests(), model)))
            if lines.total:
                lines.check()
            elif not shard.name:
                first = next(self._rows(), None)
                cause = f" The first fails so: {first.problem}" if first else ""
                raise StartupError(f"{source.path} has no row to {question.verb}.{cause}")
            output = opened.enter_context(Output(progress, question.command))
            opened.callback(_delete_if_empty, progress)
            super().__init__(lines, output, opened, retry_errors=True)

    def finish(self) -> None:
        destination, progress = self._shard.destination, self._shard.progress
        try:
            with in_one_line(f"Cannot write {destination}"):
                self._write(destination)
        except StartupError as error:
            raise StartupError(
                f"{error} The replies are kept in {progress}. To use them for another OUT, rename "
                "that file to match."
            ) from None
        if self._may_mend and destination:
            tell(f"The server failed on some rows. {progress} stays: run again to retry them.")
        else:
            progress.unlink(missing_ok=True)

    def _write(self, destination: File | None) -> None:
        with closing(Replies(self._output)) as replies, ExitStack() as writing:
            added = self._question.added(replies.example())
            rows = (
                [*row.cells, *map(answer.get, added)]
                for group in self._question.groups(self._rows())
                for row, answers in zip(group, self._answers(group, replies), strict=True)
                for answer in answers
            )
            if destination:
                file = writing.enter_context(destination.writing())
                files.write(file, destination, self._with_added(added), rows)
            for _ in rows:  # With no output, they are only counted.
                pass
            self._on_result(Result(self._tally, self._model, self._may_mend))

    def _with_added(self, added: dict[str, type]) -> list[Column]:
        """The input's columns keep their names, so ours give way."""
        columns = list(self._table.columns)
        taken = {folded(column.name) for column in columns}
        for wanted, kind in added.items():
            name = wanted
            while name in taken:
                name = f"{self._question.command}_{name}"
            if name != wanted:
                message = (
                    f"The table has a column {shown(wanted)}, so the new one is {shown(name)}."
                )
                self._question.tell_once(wanted, message)
            columns.append(Column(name, {kind}, is_added=True))
        return columns

    def _rows(self) -> Iterator[Asked]:
        for number, (cells, problem) in enumerate(self._table, 1):
            named = {name: cells[place] for name, place in self._places.items()}
            is_readable = not problem
            for name, cell in named.items():
                if not problem and (why := unfit(cell)):
                    problem = f"The cell in {shown(name)} {why}."
            yield Asked(number, cells, named, problem, is_readable)

    def _requests(self) -> Iterator[tuple[int, str]]:
        for group in self._question.groups(self._rows()):
            if good := [row for row in group if not row.problem]:
                self._question.look_at(self._shard.source, good)
                request = self._question.request(good, self._shard.name)
                yield good[0].number, orjson.dumps(request).decode()

    def _answers(self, group: list[Asked], replies: Replies) -> Iterator[list[Cells]]:
        """For each row of the group, its rows in the output."""
        answers: Iterator[list[Cells]] = iter(())
        if good := [row for row in group if not row.problem]:
            line = replies[good[0].number]
            status, reply = line["response"]["status_code"], line["response"]["body"]
            if line["error"]:
                self._may_mend |= status >= 500
                answers = repeat([{"error": line["error"]["message"] or f"HTTP {status}"}])
            else:
                where = f"row {good[0].number} of {self._shard.source.path}"
                self._question.count(self._tally, reply, where)
                answers = iter(self._question.answers(good, reply))
        for row in group:
            answer = [{"error": row.problem}] if row.problem else next(answers)
            self._tally.add(rows=1, errors=any(each.get("error") for each in answer))
            yield answer


def _read(shard: Shard) -> Copy:
    try:
        return files.read(shard.source)
    except EmptyFile:
        if not shard.name:
            raise
        return Copy(Table(list(shard.source.wanted), []))  # A filter may leave a shard no row.


def _delete_if_empty(path: Path) -> None:
    if path.exists() and not path.stat().st_size:
        path.unlink()
