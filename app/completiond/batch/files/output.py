"""The output file. It is also the record of what is done, so there is no other state to lose.

Lines are only appended. A kill can tear the last one, which the next run cuts off and does again.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import orjson
from filelock import FileLock, Timeout

from completiond.batch.files.input import Line
from completiond.batch.files.paths import File
from completiond.core.errors import StartupError

_VERSIONS = {"run": 1, "score": 1, "generate": 1, "compare": 1}
"""Of the format that each command stores."""


class Done(NamedTuple):
    """What a stored line says of itself."""

    input: str
    model: str
    number: int
    answered_by: tuple[str, str] | None
    """The reply's `model` and `system_fingerprint`. None for an error."""


def refuse_same_file(source: File, destination: File) -> None:
    if destination.is_same(source):
        raise StartupError("The output should be another file than the input.")


class Output:
    def __init__(self, path: Path, command: str = "run") -> None:
        self.path = path
        self._command = command
        self._format = f"{command}{_VERSIONS[command]}"
        self._id = re.compile(self._format + r"-([0-9a-f]{12})-([0-9a-f]{12})-(\d+)")
        self._lock = Path(f"{path.resolve()}.lock")

    def __enter__(self) -> Self:
        if self.path.exists() and not self.path.is_file():
            raise StartupError(
                f"{self.path} should be a regular file, which a run can resume from."
            )
        try:
            with ExitStack() as opened:
                self._file = self.path.open("a+b")
                opened.callback(self._close)
                opened.enter_context(FileLock(self._lock, timeout=0))
                self._opened = opened.pop_all()
        except Timeout:
            raise StartupError(f"Another run is writing {self.path}.") from None
        except OSError as error:
            raise StartupError(f"Cannot write {self.path}: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        with self._opened, suppress(OSError):  # Windows deletes it on release instead.
            self._lock.unlink()

    def _close(self) -> None:
        with suppress(OSError):  # Closing tries again to write what `append` has reported.
            self._file.close()

    def drop_errors(self) -> None:
        """Call after `stored`."""
        self._file.seek(0)
        lines = (text for text in self._file if not text.isspace())
        self.replace(text for text in lines if orjson.loads(text)["error"] is None)

    def replace(self, lines: Iterable[bytes]) -> None:
        """In one step, so that a kill loses nothing."""
        path = self.path.resolve()
        new = Path(f"{path}.retry")
        try:
            with new.open("wb") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())
            shutil.copymode(path, new)
            self._close()
            self._file = new.replace(path).open("a+b")
        except OSError as error:
            if not error.errno:  # It comes from a decompressor that `lines` reads.
                raise
            raise StartupError(f"Cannot write {new}: {error.strerror}.") from None
        finally:
            new.unlink(missing_ok=True)

    def stored(self) -> Iterator[Done]:
        """The lines of earlier runs. Once all are read, a torn last one is cut off."""
        self._file.seek(0)
        size, start = 0, f'{{"id":"{self._format}-'.encode()
        for place, text in enumerate(self._file, 1):
            if not text.endswith(b"\n") and start.startswith(text[: len(start)]):
                self._file.truncate(size)
                return
            size += len(text)
            if text.isspace():
                continue
            try:
                line = orjson.loads(text)
                source, model, number = self._id.findall(line["id"])[0]
                reply = line["response"]["body"] if line["error"] is None else None
                answered_by = reply and (reply["model"], reply["system_fingerprint"])
                done = Done(source, model, int(number), answered_by)
            except (ValueError, LookupError, TypeError):
                raise StartupError(
                    f"Line {place} of {self.path} was not written by `completiond {self._command}`."
                    " Choose another output file."
                ) from None
            yield done

    def numbered(self) -> Iterator[tuple[int, bytes]]:
        """Each line after the number of its request. Call it once the run has finished."""
        self._file.seek(0)
        for text in self._file:
            if not text.isspace():
                yield int(orjson.loads(text)["id"].rpartition("-")[2]), text

    def append(
        self, run: str, line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None
    ) -> None:
        """`run` is the digest of the input and that of the model, joined by a hyphen."""
        name = f"{self._format}-{run}-{line.number}"
        head = {"id": name, "custom_id": orjson.Fragment(line.custom_id)}
        try:
            self._file.write(orjson.dumps(head | {"response": response, "error": error}) + b"\n")
            self._file.flush()
        except OSError as failure:
            raise StartupError(f"Cannot write {self.path}: {failure.strerror}.") from None
