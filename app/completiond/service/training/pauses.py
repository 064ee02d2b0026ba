"""Pauses and new weights: when requests may start, and which weights then answer them."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Literal

from completiond.core.errors import invalid, unavailable
from completiond.engines.base import engine_died
from completiond.engines.control import Control, conflict, no_transfers
from completiond.service.model import ServedModel
from completiond.settings import Settings

if TYPE_CHECKING:
    from completiond.service.training.checkpoints import Checkpoints

log = logging.getLogger(__name__)
PauseMode = Literal["keep", "wait", "abort"]
_SCORING_GRACE = 5.0
"""Seconds for which a pause lets scoring finish, since a score cannot span two sets of weights."""


class Training:
    """While a trainer has paused the server or is transferring weights, new requests wait and the
    engine takes no step. A trainer may die, so both end after `pause_timeout` without a call."""

    def __init__(
        self, settings: Settings, model: ServedModel, checkpoints: "Checkpoints | None"
    ) -> None:
        self._model, self._checkpoints = model, checkpoints
        self._timeout = self._longest_hold = settings.pause_timeout
        self.paused = self._transferring = self._engine_paused = False
        self._open = asyncio.Event()
        self._open.set()
        self._turn = asyncio.Lock()
        self._updating = False
        self._updates = 0
        self._watchdog: asyncio.Task[None] | None = None

    @property
    def _control(self) -> Control:
        return self._model.engine.control

    async def let_in(self) -> None:
        """Wait out any pause. The caller must then start its job before it awaits anything else,
        or a new pause could begin without knowing of that job."""
        while not self._open.is_set():
            await self._open.wait()

    async def pause(self, mode: PauseMode, *, clear_cache: bool) -> None:
        if mode == "abort" and not self._transferring:
            # An earlier call may hold the turn while it waits for these very jobs.
            self._abort_jobs()
        async with self._changing(self._refuse_during_transfer):
            await self._stop(mode, clear_cache=clear_cache)
            self.paused = True
            if clear_cache:
                await self.empty_caches()

    async def resume(self) -> None:
        async with self._changing(self._refuse_during_transfer):
            self.paused = False

    async def empty_caches(self) -> None:
        await self._control.forget()
        self._model.scores.clear()

    async def load(self, place: str) -> None:
        """Requests go on while the files are checked."""
        if not self._checkpoints:
            raise invalid("weight_dir", "needs the setting `weights_dir`.")
        self._refuse_second_update()
        self._updating = True
        try:
            dtype = self._model.engine.info.dtype
            folder = await asyncio.to_thread(self._checkpoints.check, place, dtype)
            async with self._changing():
                await self._stop_for_update()
                await self._control.load(folder)
                await self._updated(None)
        finally:
            self._updating = False

    async def connect(self, info: dict[str, Any]) -> None:
        async with self._changing(self._refuse_during_transfer):
            await self._control.connect(info)

    async def start_transfer(self) -> None:
        if not self._control.config["weight_transfer_config"]:
            raise no_transfers()
        async with self._changing(self._refuse_second_update):
            await self._stop_for_update()
            self._transferring = True

    async def transfer(self, info: Any) -> None:
        async with self._changing(self._require_transfer):
            await self._control.receive(info)

    async def finish_transfer(self, version: str | None) -> None:
        async with self._changing(self._require_transfer):
            await self._control.commit()
            await self._updated(version)
            self._transferring = False

    def drain(self) -> None:
        """The server is stopping, so no pause may hold its requests any more."""
        self._longest_hold = 0
        self._restart_watchdog()

    def _restart_watchdog(self) -> None:
        async def expire() -> None:
            await asyncio.sleep(self._longest_hold)
            self._watchdog = None
            async with self._changing():
                log.warning("No trainer has ended its pause or update, so it ends now")
                self._control.abandon()
                self.paused = self._transferring = False

        if self._watchdog:
            self._watchdog.cancel()
        is_held = self.paused or self._transferring
        self._watchdog = asyncio.create_task(expire()) if is_held else None

    @asynccontextmanager
    async def _changing(self, check: Callable[[], None] = lambda: None) -> AsyncIterator[None]:
        """Make one change at a time, and however it ends, hold or release the requests to match.

        A call that `check` refuses is no sign of life, since it may come from another trainer.
        """
        async with self._turn:
            if self._model.engine.dead:
                raise engine_died()
            check()
            if self._watchdog:
                self._watchdog.cancel()
            try:
                yield
            finally:
                if not self._model.engine.dead:
                    self._restart_watchdog()
                    is_held = self.paused or self._transferring
                    await self._set_engine_paused(is_held)
                    if not is_held:
                        self._open.set()

    async def _stop(self, mode: PauseMode, *, clear_cache: bool) -> None:
        self._open.clear()
        jobs = self._model.jobs
        if mode == "keep" and not self._engine_paused:
            deadline = time.monotonic() + _SCORING_GRACE
            while any(job.is_scoring for job in jobs.values()) and time.monotonic() < deadline:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        elif mode != "keep" and jobs:
            if mode == "abort":
                self._abort_jobs()
            for job in jobs.values():
                job.finish_unread()
            await self._set_engine_paused(False)
            _, left = await asyncio.wait(list(jobs), timeout=self._timeout)
            if left:
                problem = f"{len(left)} requests did not finish within `pause_timeout`."
                raise unavailable(f"{problem} Nothing has changed.", "requests_in_hand")
        self._engine_paused = True  # Even a pause that fails half way must be undone.
        await self._control.pause(clear_cache=clear_cache)

    def _abort_jobs(self) -> None:
        for job in self._model.jobs.values():
            job.abort()

    async def _stop_for_update(self) -> None:
        if not self.paused:
            # vLLM borrows the memory of an empty KV cache for the weights on their way in.
            await self._stop("wait", clear_cache=True)

    async def _set_engine_paused(self, paused: bool) -> None:
        if paused != self._engine_paused:
            await (self._control.pause(clear_cache=False) if paused else self._control.resume())
            self._engine_paused = paused

    async def _updated(self, version: str | None) -> None:
        for job in self._model.jobs.values():
            if job.is_scoring:
                job.abort()
        await self.empty_caches()
        self._updates += 1
        self._model.note_new_weights(version or str(self._updates))
        log.info("New weights", extra={"fields": {"version": self._model.weight_version}})

    def _refuse_second_update(self) -> None:
        if self._updating or self._transferring:
            raise conflict("Another update of the weights is under way.")

    def _refuse_during_transfer(self) -> None:
        if self._transferring:
            raise conflict("Weights are being transferred. Try again when that has ended.")

    def _require_transfer(self) -> None:
        if not self._transferring:
            raise conflict("No transfer is under way. Call /start_weight_update first.")
