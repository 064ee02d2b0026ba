"""One process's HTTP server: it answers probes while the model loads, serves, and then drains."""

import asyncio
import gc
import logging
import socket
import sys
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

import uvicorn

from completiond.engines.base import engine_died
from completiond.server.app import create_app
from completiond.server.connection import Connection
from completiond.server.tls import Tls
from completiond.service.admission.tickets import shutting_down
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings

if sys.platform == "win32":
    new_event_loop = asyncio.SelectorEventLoop
else:
    from uvloop import new_event_loop

log = logging.getLogger(__name__)
T = TypeVar("T")


class Interrupted(Exception):
    """The server was told to stop before it was ready."""


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(main)


def describe(service: Service) -> str:
    info = service.model.engine.info
    engine = f"{info.limits.name} engine on {info.device}"
    return f"{engine}, {info.dtype}, window of {info.limits.window} tokens"


class HttpServer(uvicorn.Server):
    """It only counts signals. uvicorn would close the port at once, and /health with it."""

    def __init__(self, settings: Settings, keys: list[str]) -> None:
        self.metrics, self.tls = Metrics(), Tls(settings)
        self.app = create_app(settings, self.metrics, keys)
        config = uvicorn.Config(
            self.app,
            http=Connection,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,
            timeout_graceful_shutdown=3,
        )
        config.load()
        config.ssl = self.tls.context
        super().__init__(config)
        self.signals = 0
        self.signalled = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.ask_to_stop()

    def ask_to_stop(self) -> None:
        """The first call starts the draining, and the second cuts it short."""
        self.signals += 1
        with suppress(RuntimeError):  # The loop has closed.
            self.loop.call_soon_threadsafe(self.signalled.set)

    @asynccontextmanager
    async def running(self, sockets: list[socket.socket]) -> AsyncIterator[None]:
        self.loop = asyncio.get_running_loop()
        serving = asyncio.create_task(self.serve(sockets))
        try:
            yield
        finally:
            self.should_exit = True
            await serving

    async def unless_signalled(self, step: Coroutine[Any, Any, T]) -> T:
        work, signalled = asyncio.create_task(step), asyncio.create_task(self.signalled.wait())
        await asyncio.wait((work, signalled), return_when=asyncio.FIRST_COMPLETED)
        signalled.cancel()
        if not work.done():
            work.cancel()
            raise Interrupted
        return work.result()

    async def open(self, service: Service) -> None:
        await self.unless_signalled(service.start())
        self.app.state.service = service
        # Collections pause every request. So they skip what loading built, and are rare enough that
        # most of a reply's objects are freed before one starts.
        gc.freeze()
        gc.collect()
        gc.set_threshold(20_000, 5, 5)
        gc.enable()

    async def until_stopped(self, service: Service) -> int:
        """Returns the exit status."""
        while not (self.signals or service.model.engine.dead):
            with suppress(TimeoutError):  # An idle server should not wake often.
                await asyncio.wait_for(self.signalled.wait(), 1)
            self.tls.refresh()
            self.app.state.runpod.trim()
        if self.signals:
            await self._drain(service)
        if died := service.model.engine.dead:
            log.error("The engine has died")
        service.admission.end_all(engine_died() if died else shutting_down())
        return int(not self.signals)  # Ctrl-C reaches vLLM's core too, which then exits.

    async def _drain(self, service: Service) -> None:
        jobs = self.app.state.runpod
        log.info("Finishing %d requests", service.admission.pending)
        service.admission.draining = jobs.draining = True
        service.training.drain()
        deadline = time.monotonic() + service.settings.shutdown_grace
        while (service.admission.pending or jobs.expects_pollers) and self.signals == 1:
            if time.monotonic() > deadline or service.model.engine.dead:
                break
            await asyncio.sleep(0.1)
