"""The life of the process: listen, load, serve, and leave cleanly on a signal or a dead engine."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from completiond.engines import children
from completiond.server.http import HttpServer, Interrupted, describe, run_loop
from completiond.server.listener import listen, local_url
from completiond.server.logs import configure_logging
from completiond.service.loading.start import SharedEngine, load_for_server
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings, read_keys

log = logging.getLogger(__name__)
Loader = Callable[[Settings, Metrics], Service | SharedEngine]


def serve(settings: Settings, load: Loader = load_for_server) -> int:
    """Run until told to stop, and return the exit status."""
    gc.disable()  # Loading makes a million objects and little garbage.
    configure_logging(as_json=settings.log_format == "json")
    keys = read_keys(settings)
    server = HttpServer(settings, keys)
    listener = listen(settings, has_key=bool(keys))
    _raise_file_limit()
    url = local_url(listener, "https" if server.tls.context else "http")
    log.info("Listening on %s", url)

    def announce(description: str) -> None:
        key = ' -H "Authorization: Bearer $COMPLETIOND_API_KEY"' if keys else ""
        body = '{"prompt": "Once upon a time", "max_tokens": 32}'
        log.info(
            f"Ready: {description}. Open {url}/ or try:\n"
            f"  curl {url}/v1/completions{key} -d '{body}'"
        )

    async def load_and_serve(closers: ExitStack) -> int:
        loaded = await server.unless_signalled(asyncio.to_thread(load, settings, server.metrics))
        closers.callback(loaded.close)
        if not isinstance(loaded, Service):
            from completiond.server.several.supervisor import supervise

            return await supervise(loaded, server, listener, keys, announce)
        await server.open(loaded)
        announce(describe(loaded))
        return await server.until_stopped(loaded)

    async def run() -> int:
        with ExitStack() as closers:
            # uvicorn closes its socket when a supervisor takes the connections over.
            async with server.running([listener.dup()]):
                try:
                    return await load_and_serve(closers)
                except Interrupted:
                    # A load cannot be interrupted, and the interpreter would trip over it on exit.
                    children.kill(children.descendants())
                    os._exit(0)
                finally:
                    listener.close()

    return run_loop(run())


def _raise_file_limit() -> None:
    """The usual soft limit of 1,024 open files is below the connections that we take."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 2**16)), hard))
