"""The requests of one file, and the output that has the replies so far."""

from contextlib import ExitStack
from typing import Any

from completiond.batch.files.input import Input, Line
from completiond.batch.files.output import Output
from completiond.core.errors import StartupError


class Job:
    def __init__(
        self, lines: Input, output: Output, opened: ExitStack, *, retry_errors: bool
    ) -> None:
        """It takes over what `opened` holds, unless it raises."""
        self.lines, self._output = lines, output
        self.begun_with: str | None = None
        """The digest of the model that gave the last stored reply."""
        self.answered_by: dict[str, str] = {}
        """The fingerprint of each model and adapter among the stored replies, by name."""
        self.failed = 0
        self._model = ""
        self._has_errors_to_drop = False
        for done in output.stored():
            if done.input != lines.digest:
                raise StartupError(
                    f"{output.path} was begun with another input. Delete it, or choose another "
                    "output."
                )
            self.begun_with = done.model
            if done.answered_by:
                self.answered_by.setdefault(*done.answered_by)
            if retry_errors and not done.answered_by:
                self._has_errors_to_drop = True
            elif lines.remove(done.number) and not done.answered_by:
                self.failed += 1
        self.left = len(lines)
        self.close = opened.pop_all().close

    def start(self, model: str) -> None:
        """`model` is the digest of the one that will answer."""
        self._model = model
        if self._has_errors_to_drop:
            self._output.drop_errors()

    def record(
        self, line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None
    ) -> None:
        self._output.append(f"{self.lines.digest}-{self._model}", line, response, error)
        self.left -= 1
        self.failed += bool(error)

    def finish(self) -> None:
        """Called on a thread, once every line has its reply."""
