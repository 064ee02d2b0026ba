"""`completiond run`: a file of requests, and one of replies."""

import shutil
from contextlib import ExitStack, closing

from completiond.batch.files.input import Input, read_lines
from completiond.batch.files.output import Output, refuse_same_file
from completiond.batch.files.paths import File, in_one_line
from completiond.batch.job import Job
from completiond.batch.runner import Asker, Options, Runner
from completiond.batch.tables.table import tell


def run_file(
    source: File, destination: File, options: Options, *, retry_errors: bool = False
) -> bool:
    """Returns whether any line has a reply."""
    refuse_same_file(source, destination)
    with ExitStack() as opened:
        lines = Input(source, read_lines(source), options.targets[0].model)
        opened.enter_context(closing(lines)).check()
        if destination.local and not destination.compression:
            output = opened.enter_context(Output(destination.local))
            job = Job(lines, output, opened, retry_errors=retry_errors)
        else:
            job = _Staged(lines, destination, opened, retry_errors=retry_errors)
    runner = Runner(options, Asker(), destination)
    runner.run(iter([job]))
    runner.report()
    tell(f"{lines.total} lines in {destination}, {job.failed} with an error.")
    return job.failed < lines.total


class _Staged(Job):
    """A compressed or remote output cannot be resumed in place, so a plain copy grows instead."""

    def __init__(
        self, lines: Input, destination: File, opened: ExitStack, *, retry_errors: bool
    ) -> None:
        self._destination, self._has_news = destination, False
        if not destination.local:
            destination.make_parents()
        output = opened.enter_context(Output(path := destination.progress()))
        if not path.stat().st_size:
            opened.callback(lambda: None if self._has_news else path.unlink(missing_ok=True))
            if destination.exists():
                with in_one_line(f"Cannot read {destination}"), destination.reading() as file:
                    output.replace(file)
        super().__init__(lines, output, opened, retry_errors=retry_errors)

    def start(self, model: str) -> None:
        super().start(model)
        self._has_news = True

    def finish(self) -> None:
        path, destination = self._output.path, self._destination
        with (
            in_one_line(f"Cannot write {destination} from {path}"),
            path.open("rb") as replies,
            destination.writing() as file,
        ):
            shutil.copyfileobj(replies, file)
        path.unlink()
