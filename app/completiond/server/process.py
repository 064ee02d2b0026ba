"""The life of the process: listen, load, serve, and leave cleanly on a signal or a dead engine."""

import asyncio
import gc
import logging
import os
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import uvicorn

from completiond.dialects.runpod.store import Store
from completiond.engines import children
from completiond.engines.base import EngineInfo, engine_died
from completiond.server.access import read_keys
from completiond.server.app import create_app
from completiond.server.connection import Connection
from completiond.server.listener import listen, local_url
from completiond.server.logs import configure_logging
from completiond.service.admission import shutting_down
from completiond.service.loading import load_service
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings

if sys.platform == "win32":
    _LOOP = asyncio.SelectorEventLoop
else:
    from uvloop import new_event_loop as _LOOP

log = logging.getLogger(__name__)
Loader = Callable[[Settings, Metrics], Service]


class _Server(uvicorn.Server):
    """Only counts signals. uvicorn would close the port at once, and /health with it."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.signals = 0
        self.signalled = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self.signals += 1
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.signalled.set)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        await super().serve(sockets)


def serve(settings: Settings, load: Loader = load_service) -> int:
    """Run until told to stop, and return the exit status."""
    gc.disable()  # Loading makes a million objects and little garbage.
    configure_logging(as_json=settings.log_format == "json")
    keys = read_keys(settings)
    listener = listen(settings, has_key=bool(keys))
    _raise_file_limit()
    metrics = Metrics()
    app = create_app(settings, metrics, keys)
    config = uvicorn.Config(
        app,
        http=Connection,
        log_config=None,
        access_log=False,
        proxy_headers=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=75,
        timeout_graceful_shutdown=3,
    )
    server = _Server(config)
    url = local_url(listener)
    log.info("Listening on %s", url)

    async def run() -> int:
        serving = asyncio.create_task(server.serve([listener]))
        loading = asyncio.create_task(asyncio.to_thread(load, settings, metrics))
        service = None
        try:
            signalled = asyncio.create_task(server.signalled.wait())
            await asyncio.wait((loading, signalled), return_when=asyncio.FIRST_COMPLETED)
            signalled.cancel()
            if not loading.done():
                # A load cannot be interrupted, and the interpreter would trip over it on exit.
                children.kill(children.descendants())
                os._exit(0)
            service = loading.result()
            await service.start()
            app.state.service = service
            _restart_collector()
            _announce(service.model.engine.info, url, has_key=bool(keys))
            return await _supervise(service, app.state.runpod, server)
        finally:
            server.should_exit = True
            await serving
            if service:
                service.close()

    with asyncio.Runner(loop_factory=_LOOP) as runner:
        return runner.run(run())


async def _supervise(service: Service, jobs: Store, server: _Server) -> int:
    while not (server.signals or service.model.engine.dead):
        with suppress(TimeoutError):  # Each look costs as much as streaming a token.
            await asyncio.wait_for(server.signalled.wait(), 1)
    if not server.signals:
        log.error("The engine has died")
        service.admission.end_all(engine_died())
        return 1
    log.info("Finishing %d requests", service.admission.pending)
    service.admission.draining = jobs.draining = True
    service.training.drain()
    deadline = time.monotonic() + service.settings.shutdown_grace
    while (service.admission.pending or jobs.expects_pollers) and server.signals == 1:
        if time.monotonic() > deadline:
            break
        await asyncio.sleep(0.1)
    service.admission.end_all(shutting_down())
    return 0


def _restart_collector() -> None:
    """Leave what loading built out of later collections, and let replies finish between them."""
    gc.freeze()
    gc.collect()
    gc.set_threshold(20_000, 5, 5)
    gc.enable()


def _announce(info: EngineInfo, url: str, *, has_key: bool) -> None:
    key = ' -H "Authorization: Bearer $COMPLETIOND_API_KEY"' if has_key else ""
    body = '{"prompt": "Once upon a time", "max_tokens": 32}'
    log.info(
        f"Ready: {info.limits.name} engine on {info.device}, {info.dtype}, window of "
        f"{info.limits.window} tokens. Open {url}/ or try:\n"
        f"  curl {url}/v1/completions{key} -d '{body}'"
    )


def _raise_file_limit() -> None:
    """The usual soft limit of 1,024 open files is below the connections that we take."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
