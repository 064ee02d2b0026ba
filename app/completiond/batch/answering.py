"""Ask a question of every row of a table or a corpus, and sum up."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from completiond.batch.files.corpus import is_one_file, list_corpus
from completiond.batch.files.folder import Folder
from completiond.batch.files.paths import File
from completiond.batch.job import Job
from completiond.batch.questions.question import Question
from completiond.batch.runner import Options, Runner
from completiond.batch.table_job import Result, Shard, TableJob
from completiond.batch.tables.table import Source, tell
from completiond.batch.tally import Tally
from completiond.core.errors import StartupError


def answer_tables(
    inputs: Sequence[str],
    output: str | None,
    question: Question,
    read: Callable[[File], Source],
    options: Options,
) -> bool:
    """Returns whether every file could be read, and any row has an answer."""
    destination = None if output is None else File.at(output)
    into_folder = destination and (destination.label.endswith("/") or destination.is_folder())
    with TemporaryDirectory() as scratch:  # For the replies, where there is no output.
        answering = _Answering(question, read, options, Path(scratch))
        if len(inputs) == 1 and is_one_file(inputs[0]) and not into_folder:
            runner, what = answering.table(File.at(inputs[0]), destination), inputs[0]
        else:
            runner = answering.corpus(inputs, destination)
            what = _counted(answering.files, "file")
    sums = answering.tally.sums
    runner.report()
    rows = _counted(sums["rows"], "row")
    tell(f"{rows} of {what}{f' in {output}' if output else ''}, {sums['errors']} with an error.")
    if has_answers := sums["errors"] < sums["rows"]:
        question.report(answering.tally)
    if answering.broken:
        tell(f"Files with an error, which are not in these figures: {answering.broken}.")
    return has_answers and not answering.broken


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class _Answering:
    def __init__(
        self, question: Question, read: Callable[[File], Source], options: Options, scratch: Path
    ) -> None:
        self._question, self._read, self._options, self._scratch = question, read, options, scratch
        self._model = options.targets[0].model
        self.tally = Tally()
        self.files = self.broken = 0

    def table(self, source: File, destination: File | None) -> Runner:
        if destination and not destination.local:
            destination.make_parents()
        progress = destination.progress() if destination else self._scratch / "progress"
        shard = Shard(self._read(source), destination, progress)
        runner = Runner(self._options, self._question, progress)
        runner.run(iter([TableJob(shard, self._question, self._model, self._count)]))
        return runner

    def corpus(self, inputs: Sequence[str], destination: File | None) -> Runner:
        members = list_corpus(inputs, destination)
        folder = destination and Folder(destination, members, self._question.key)
        left, models = dict(members), set()
        for name, result in folder.records() if folder else ():
            if isinstance(result, str):
                self._fail(result)
            elif result.may_mend:
                continue
            else:
                self._count(result)
                models.add(result.model)
            del left[name]

        def keep(name: str, result: Result) -> None:
            if folder:
                folder.keep(name, result)
            self._count(result)

        def jobs() -> Iterator[Job]:
            for number, (name, member) in enumerate(left.items()):
                progress = folder.progress(name) if folder else self._scratch / str(number)
                shard = Shard(
                    self._read(member.file), folder.place / name if folder else None, progress, name
                )
                try:
                    yield TableJob(shard, self._question, self._model, partial(keep, name))
                except StartupError as error:
                    self._fail(str(error))

        runner = Runner(self._options, self._question, destination or "The work", len(left))
        runner.run(jobs(), models)
        return runner

    def _count(self, result: Result) -> None:
        self.tally.merge(result.tally)
        self.files += 1

    def _fail(self, problem: str) -> None:
        tell(f"Error: {problem}")
        self.broken += 1
