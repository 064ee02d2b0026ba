"""Jobs and their results, in memory, bounded in count, bytes and age."""

import asyncio
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from completiond.core.errors import CompletionError, shown
from completiond.service.job import Job
from completiond.settings import Settings

Final = Literal["COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"]
Status = Literal["IN_QUEUE", "IN_PROGRESS"] | Final


@dataclass(eq=False)
class Record:
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    job: Job | None = None
    """Until it ends."""
    task: asyncio.Task[None] | None = None
    outputs: list[bytes] = field(default_factory=list)
    polled: int = 0
    """How many outputs /stream has handed out."""
    final: Final | None = None
    error: str | None = None
    created: float = field(default_factory=time.monotonic)
    started: float | None = None
    ended: float | None = None
    done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def status(self) -> Status:
        return self.final or ("IN_PROGRESS" if self.job and self.job.first_output else "IN_QUEUE")


class Store:
    """When it is full, the results that ended first go first. Running jobs are never dropped."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.records: dict[str, Record] = {}
        self.bytes = 0
        self.totals: Counter[Final] = Counter()
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    def open(self) -> Record:
        while len(self.records) >= self._settings.runpod_max_jobs:
            if not self._drop_oldest():
                raise CompletionError("The job store is full of running jobs.", status=429)
        record = Record()
        self.records[record.id] = record
        return record

    def get(self, name: str) -> Record:
        if name not in self.records:
            raise CompletionError(f"The job {shown(name)} is unknown or has expired.", status=404)
        return self.records[name]

    def append(self, record: Record, outputs: list[bytes]) -> None:
        size, limit = sum(map(len, outputs)), self._settings.runpod_max_mib
        while self.bytes + size > limit * 2**20:
            if size > limit * 2**20 or not self._drop_oldest():
                raise CompletionError(f"The output does not fit the job store's {limit:g} MiB.")
        # Copies, because the serialiser's own buffers are far larger than their contents.
        record.outputs += [bytes(memoryview(output)) for output in outputs]
        self.bytes += size

    def end(self, record: Record, status: Final, error: str | None = None) -> None:
        """Settle a job and stop its generation. The first call decides."""
        if record.final:
            return
        record.final, record.error, record.ended = status, error and error[:1000], time.monotonic()
        if job := record.job:
            record.started, record.job = job.first_output, None
            job.close()
        record.done.set()
        self.totals[status] += 1
        self._expiries[record.id] = asyncio.get_running_loop().call_later(
            self._settings.runpod_keep_seconds, self.drop, record.id
        )

    def drop(self, name: str) -> None:
        if expiry := self._expiries.pop(name, None):
            expiry.cancel()
        self.bytes -= sum(map(len, self.records.pop(name).outputs))

    def _drop_oldest(self) -> bool:
        if oldest := next(iter(self._expiries), None):
            self.drop(oldest)
        return oldest is not None
