"""Answer every line that a job's output does not have yet, for any number of jobs.

While one job's lines are in flight, a thread reads the next and another writes the one before, so
the engine does not wait at the border between two files.
"""

import asyncio
import re
import sqlite3
import time
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, aclosing
from hashlib import sha256
from typing import Any, NamedTuple

from completiond.batch.files.input import Line
from completiond.batch.job import Job
from completiond.batch.sending.fleet import Fleet, Refused
from completiond.batch.sending.identity import ANOTHER_MODEL, Mismatch
from completiond.batch.sending.server import Response
from completiond.batch.sending.targets import Servers, Target
from completiond.batch.tables.table import tell
from completiond.core.errors import StartupError
from completiond.pipeline import CONCURRENCY, answer_all, first_error, progress_bar

_MOST_OPEN_JOBS = 32
_MOST_WARNINGS = 100


class Options(NamedTuple):
    targets: Sequence[Target]
    concurrency: int = CONCURRENCY
    """For each server."""
    any_fingerprint: bool = False


class Asker:
    """How lines are answered. This one sends each as it is, to the only model."""

    async def prepare(self, fleets: Sequence[Fleet]) -> None:
        self._fleets = fleets

    async def ask(self, url: str, body: bytes) -> Response:
        """May raise `Refused`."""
        return await self._fleets[0].post(url, body)

    def size(self, line: Line) -> int:
        """What it counts for among the bytes in flight."""
        return len(line.body)


class Runner:
    def __init__(self, options: Options, asker: Asker, output: object, files: int = 1) -> None:
        """`output` is what messages call it, and `files` is how many jobs there may be."""
        self._options, self._asker, self._output, self._files = options, asker, output, files
        self._open: set[Job] = set()
        self._warned: set[str] = set()
        self._fleets: list[Fleet] = []
        self._digest = ""
        self._tokens = 0
        self._seconds = 0.0

    def run(self, jobs: Iterator[Job], begun_with: Collection[str] = ()) -> None:
        """The first job is opened before any model is loaded, so a wrong command fails at once.

        `begun_with` has the digests of the models that made finished parts of the output. Even if
        nothing is left to do they are checked, or another model's scores could pass for these.
        """
        try:
            with ThreadPoolExecutor(1) as self._reader, ThreadPoolExecutor(1) as self._writer:
                if (first := self._next(jobs)) or begun_with:
                    servers = [target.open() for target in self._options.targets]
                    asyncio.run(self._run(servers, first, jobs, begun_with))
        except (ExceptionGroup, Mismatch) as group:
            error = first_error(group)
            if isinstance(error, sqlite3.Error):
                error = StartupError(f"Cannot sort the input in the temporary folder: {error}.")
            elif isinstance(error, Mismatch):
                error = StartupError(
                    f"{self._output} was begun with {error}. Restore that, finish it all the same "
                    "with --any-fingerprint, or choose another output."
                )
            raise error from None
        finally:
            for job in self._open:
                job.close()

    def report(self) -> None:
        for identity in (fleet.identity for fleet in self._fleets):
            tell(f"Model: {identity.name}, with the fingerprint {identity.fingerprint}.")
        if self._fleets:
            speed = self._tokens / self._seconds if self._seconds else 0
            tell(f"This run: {self._tokens} tokens in {self._seconds:.1f} s, {speed:.0f} tokens/s.")

    def _next(self, jobs: Iterator[Job]) -> Job | None:
        if job := next(jobs, None):
            self._open.add(job)
        return job

    async def _run(
        self,
        servers: Sequence[Servers],
        first: Job | None,
        rest: Iterator[Job],
        begun_with: Collection[str],
    ) -> None:
        async with AsyncExitStack() as stack:
            for opened, target in zip(servers, self._options.targets, strict=True):
                fleet = Fleet(await stack.enter_async_context(opened), target.model)
                self._fleets.append(await stack.enter_async_context(aclosing(fleet)))
            async with asyncio.TaskGroup() as self._tasks:
                watchers = [self._tasks.create_task(fleet.watch()) for fleet in self._fleets]
                await self._meet(begun_with)
                if first:
                    await self._answer_all(first, rest)
                for watcher in watchers:
                    watcher.cancel()

    async def _meet(self, begun_with: Collection[str]) -> None:
        for fleet in self._fleets:
            await fleet.meet()
        self._digest, *others = digests = [fleet.identity.digest for fleet in self._fleets]
        if others:
            self._digest = sha256(" ".join(digests).encode()).hexdigest()[:12]
        if set(begun_with) - {self._digest} and not self._options.any_fingerprint:
            raise Mismatch(ANOTHER_MODEL)
        try:
            await self._asker.prepare(self._fleets)
        except Refused as refusal:
            message = refusal.response["body"]["error"]["message"]
            raise StartupError(f"The server would refuse every row: {message}") from None

    async def _answer_all(self, first: Job, rest: Iterator[Job]) -> None:
        self._places = asyncio.Semaphore(_MOST_OPEN_JOBS)
        await self._resume(first)  # A refusal should not follow an empty progress bar.
        count, started = len(self._fleets[0].servers), time.monotonic()
        with progress_bar(first.lines.total, "row", done=first.lines.total - first.left) as bar:
            self._bar = bar
            await answer_all(
                self._lines(first, rest),
                lambda item: self._answer(*item),
                self._options.concurrency * count,
                lambda item: self._asker.size(item[1]) // count,
            )
        self._seconds = time.monotonic() - started

    async def _lines(self, job: Job | None, rest: Iterator[Job]) -> AsyncIterator[tuple[Job, Line]]:
        number = 0
        while job:
            await self._places.acquire()
            coming = asyncio.wrap_future(self._reader.submit(self._next, rest))
            if self._files > 1:
                self._bar.set_description(f"File {(number := number + 1)}/{self._files}", False)
            if job.left:
                for line in job.lines:
                    yield job, line
            else:
                self._tasks.create_task(self._finish(job))
            if job := await coming:
                await self._resume(job)
                self._bar.total += job.left

    async def _resume(self, job: Job) -> None:
        if job.begun_with and not self._options.any_fingerprint:
            if job.begun_with != self._digest:
                raise Mismatch(ANOTHER_MODEL)
            await self._fleets[0].expect(job.answered_by)
        job.start(self._digest)

    async def _answer(self, job: Job, line: Line) -> None:
        response: Response | None = None
        error: dict[str, Any] | None = None
        if line.url is None:
            error = {"code": "invalid_line", "message": f"Line {line.number} {line.body.decode()}"}
        else:
            try:
                response = await self._asker.ask(line.url, line.body)
            except Refused as refusal:
                response = refusal.response
            if "error" in (body := response["body"]):
                error = {key: body["error"][key] for key in ("code", "message")}
            else:
                self._tokens += body["usage"]["total_tokens"]
                self._warn(job, line, body.get("warnings") or ())
        job.record(line, response, error)
        self._bar.update()
        if not job.left:
            self._tasks.create_task(self._finish(job))

    async def _finish(self, job: Job) -> None:
        await asyncio.wrap_future(self._writer.submit(job.finish))
        self._open.remove(job)
        job.close()
        self._places.release()

    def _warn(self, job: Job, line: Line, warnings: Iterable[str]) -> None:
        """Those that differ only in their numbers count as one."""
        for warning in warnings:
            kind = re.sub(r"\b\d+\b", "", warning)
            if kind not in self._warned and len(self._warned) < _MOST_WARNINGS:
                self._warned.add(kind)
                tell(f"Warning, first on row {line.number} of {job.lines.path}: {warning}")
