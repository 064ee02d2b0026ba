"""The life of an admitted request in the engine, whatever it asks for."""

import asyncio
import logging
import secrets
import time
from abc import ABC, abstractmethod
from collections import deque
from typing import Generic, Self, TypeVar

from completiond.core.errors import CompletionError, server_failed, unavailable
from completiond.engines.base import Load
from completiond.service.admission.fairness import Permit, Share
from completiond.service.admission.tickets import Ticket, cancelled
from completiond.service.model import ServedModel

log = logging.getLogger(__name__)
T = TypeVar("T")
_BACKLOG = 1024
"""While this many outputs lie unread, no further sequence starts."""


def aborted() -> CompletionError:
    return unavailable("A trainer's pause aborted this request. Send it again.", "aborted")


class Job(ABC, Generic[T]):
    """It runs while a `with` block holds it, and leaving the block aborts whatever is left.

    A subclass starts a task for each of its sequences, which emits outputs of type `T`.
    """

    def __init__(
        self, model: ServedModel, ticket: Ticket, prompt_tokens: int, sequences: int
    ) -> None:
        self.id = secrets.token_hex(16)
        self.created = int(time.time())
        self.model_name, self.fingerprint = ticket.identity or (model.base_name, model.fingerprint)
        self.vocabulary = model.files.tokenizer.vocabulary
        self.prompt_tokens = prompt_tokens
        self.completion_tokens = 0
        self.cached_tokens = 0
        self.error: CompletionError | None = None
        self.first_output: float | None = None
        self.spans_update = False
        """Whether the weights have changed since it began, so that `fingerprint` is not all."""
        self._admitted = time.monotonic()
        self._model = model
        self._ticket = ticket
        self._outbox: deque[T] = deque()
        self._loop = asyncio.get_running_loop()
        self._readable = self._loop.create_future()  # An Event costs more, for every token.
        self._read = asyncio.Event()
        self._waits_for_reader = True
        self._share = Share(model.shares)
        ticket.queued = sequences

    def __enter__(self) -> Self:
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._ended)
        self._model.jobs[self._task] = self
        # An aborted job's sequences leave the engine only after its ticket has ended.
        self._pins = self._ticket.pins.pop_all()
        self._ticket.on_interrupt = self.fail
        if use := self._ticket.adapter_use:
            use.waiting.add(1)
        self._model.metrics.prompt_tokens.inc(self.prompt_tokens)
        return self

    def __exit__(self, *_: object) -> None:
        self._ticket.on_interrupt = None
        if self._is_unfinished:
            self.fail(cancelled())

    @property
    def _is_unfinished(self) -> bool:
        return bool(self._outbox) or not self._task.done()

    def fail(self, error: CompletionError) -> None:
        """Stop the work, and give the reader this error, unless it has had everything."""
        if self._is_unfinished:
            self.error = self.error or error
            self._task.cancel()
            self._outbox.clear()
            self._wake_reader()

    @property
    def is_scoring(self) -> bool:
        """Whether some of the text that it was given has yet to be scored."""
        return True

    def abort(self) -> None:
        """A trainer's pause cuts it short."""
        self.fail(aborted())

    def finish_unread(self) -> None:
        """A trainer is waiting for it, so it no longer keeps pace with its reader."""
        self._waits_for_reader = False
        self._read.set()

    def _ended(self, task: asyncio.Task[None]) -> None:
        del self._model.jobs[task]
        self._wake_reader()
        self._pins.close()
        self._ticket.queued = 0
        if use := self._ticket.adapter_use:
            (use.running if self.first_output else use.waiting).add(-1)

    @abstractmethod
    async def _feed(self, tasks: asyncio.TaskGroup) -> None:
        """Start each sequence in `tasks`, after `_acquire` has found room for it."""

    async def _run(self) -> None:
        try:
            with self._share:
                async with asyncio.TaskGroup() as tasks:
                    await self._feed(tasks)
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if not isinstance(error, CompletionError):
                log.error("A request failed", exc_info=error)
                error = server_failed()
            self.error = self.error or error

    async def _acquire(self, load: Load) -> Permit:
        while len(self._outbox) >= _BACKLOG and self._waits_for_reader:
            self._read.clear()
            await self._read.wait()
        permit = await self._share.acquire(load)
        self._ticket.queued -= 1
        return permit

    def _record_prefill(self, cached: int) -> None:
        self.cached_tokens += cached
        self._model.metrics.cached_tokens.inc(cached)
        if self.first_output is None:
            self.first_output = time.monotonic()
            self._model.metrics.first_token.observe(self.first_output - self._admitted)
            if use := self._ticket.adapter_use:
                use.waiting.add(-1)
                use.running.add(1)

    async def _has_output(self) -> bool:
        """Wait for output in the outbox, which the caller then takes. False at the job's end."""
        while not (self.error or self._outbox or self._task.done()):
            self._readable = self._loop.create_future()
            await self._readable
        if self.error:
            raise self.error
        self._read.set()
        return bool(self._outbox)

    def _wake_reader(self) -> None:
        if not self._readable.done():
            self._readable.set_result(None)
