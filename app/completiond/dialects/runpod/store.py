"""Jobs and their results, in memory, bounded in count, bytes and age."""

import asyncio
import math
import time
import uuid
import zlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from completiond.core.errors import CompletionError, shown
from completiond.engines.peers import PEERS, Tally
from completiond.service.admission.tickets import cancelled
from completiond.service.jobs.completion import CompletionJob
from completiond.settings import Settings

Final = Literal["COMPLETED", "FAILED", "CANCELLED", "TIMED_OUT"]
Status = Literal["IN_QUEUE", "IN_PROGRESS"] | Final
_NEXT_POLL = 5
"""Seconds within which a client that is polling asks again."""


def owner_of(job: str) -> int:
    """The request process that has the job with this id, if any has."""
    return zlib.crc32(job.encode(errors="replace")) % PEERS.count


def _new_id() -> str:
    while owner_of(job := str(uuid.uuid4())) != PEERS.index:
        pass
    return job


@dataclass(eq=False)
class Record:
    client: str
    """Whose it is. To any other API key it does not exist."""
    id: str = field(default_factory=_new_id)
    job: CompletionJob | None = None
    """Until it ends."""
    task: asyncio.Task[None] | None = None
    outputs: list[bytes] = field(default_factory=list)
    size: int = 0
    polled: int = 0
    """How many outputs /stream has handed out."""
    final: Final | None = None
    error: str | None = None
    created: float = field(default_factory=time.monotonic)
    started: float | None = None
    ended: float | None = None
    expected_until: float = 0
    """Until when a poller is expected for the result, so that a shutdown waits."""
    done: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def reported_size(self) -> int:
        return self.size if self.final == "COMPLETED" else 0

    @property
    def status(self) -> Status:
        return self.final or ("IN_PROGRESS" if self.job and self.job.first_output else "IN_QUEUE")


class Store:
    """When it is full, the results that ended first go first. Running jobs are never dropped.

    The output of running jobs has a limit of its own, as large as that of results. A job makes
    room among the results only when it ends, so one that turns out too large costs others nothing.
    A request process cannot drop another's results, so each is sure of an equal share.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.max_bytes = settings.runpod_max_mib * 2**20
        self.records: dict[str, Record] = {}
        self.result_bytes, self.running_bytes = Tally("results"), Tally("running jobs")
        self._count = Tally("jobs")
        self.totals = Counter[tuple[str, Final]]()
        """By client."""
        self.draining = False
        self._expiries: dict[str, asyncio.TimerHandle] = {}

    @property
    def expects_pollers(self) -> bool:
        now = time.monotonic()
        return any(record.expected_until > now for record in self.records.values())

    def open(self, client: str = "") -> Record:
        while self._count.exceeds(self._settings.runpod_max_jobs - 1):
            if not self._drop_oldest():
                raise CompletionError("The job store is full of running jobs.", status=429)
        record = Record(client)
        self.records[record.id] = record
        self._count.add(1)
        return record

    def get(self, name: str, client: str) -> Record:
        if name not in self.records or self.records[name].client != client:
            raise CompletionError(f"The job {shown(name)} is unknown or has expired.", status=404)
        return self.records[name]

    def append(self, record: Record, outputs: list[bytes]) -> None:
        """Add to a running job's output. Past the limit, the job with the most output fails."""
        if record.final:
            return
        # Copies, because the serialiser's own buffers are far larger than their contents.
        record.outputs += [bytes(memoryview(output)) for output in outputs]
        size = sum(map(len, outputs))
        record.size += size
        self.running_bytes.add(size)
        while self.running_bytes.exceeds(self.max_bytes):
            running = (each for each in self.records.values() if not each.final)
            largest = max(running, key=lambda each: each.size)
            self.running_bytes.add(-largest.size)
            largest.outputs, largest.size = [], 0
            limit = self._settings.runpod_max_mib
            self.end(largest, "FAILED", f"The output does not fit the job store's {limit:g} MiB.")

    def end(self, record: Record, status: Final, error: str | None = None) -> None:
        """Settle a job and stop its generation. The first call decides."""
        if record.final:
            return
        record.final, record.error, record.ended = status, error and error[:1000], time.monotonic()
        if job := record.job:
            record.started, record.job = job.first_output, None
            job.fail(cancelled())
        record.done.set()
        record.expected_until = math.inf if self.draining else record.ended + _NEXT_POLL
        self.totals[record.client, status] += 1
        self.running_bytes.add(-record.size)
        self.result_bytes.add(record.size)
        self.trim()
        self._expiries[record.id] = asyncio.get_running_loop().call_later(
            self._settings.runpod_keep_seconds, self.drop, record.id
        )

    def trim(self) -> None:
        """Call this now and then, since a peer that takes its share may pass a limit."""
        most = self._settings.runpod_max_jobs
        while self.result_bytes.exceeds(self.max_bytes) or self._count.exceeds(most):
            if not self._drop_oldest():
                break

    def delivered(self, record: Record, *, will_ask_again: bool = False) -> None:
        """Note that a client has been sent the job as it now stands."""
        if record.final:
            record.expected_until = time.monotonic() + _NEXT_POLL if will_ask_again else 0

    def drop(self, name: str) -> None:
        if expiry := self._expiries.pop(name, None):
            expiry.cancel()
        self.result_bytes.add(-self.records.pop(name).size)
        self._count.add(-1)

    def _drop_oldest(self) -> bool:
        if oldest := next(iter(self._expiries), None):
            self.drop(oldest)
        return oldest is not None
