"""A model in this process, behind the server's own routes but no socket."""

import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    contextmanager,
    redirect_stdout,
)
from importlib.util import find_spec

import httpx

from completiond.core.errors import StartupError
from completiond.server.app import create_app
from completiond.service.admission.tickets import shutting_down
from completiond.service.loading.gguf_source import names_gguf
from completiond.service.loading.start import load_service
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings

_Connects = list[Callable[[], httpx.AsyncClient]]
_GPU_MEMORY = 0.85


def own_model(settings: Settings) -> AbstractAsyncContextManager[_Connects]:
    """Loads now, outside the event loop, so that Ctrl-C ends the load."""
    with _output_to_stderr():
        return _serving(load_service(settings, Metrics()))


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """vLLM and its processes log to the standard output that they start with, where a command's
    result goes."""
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


def sharing_the_gpu(settings: Settings, models: int) -> Settings:
    """vLLM would give nearly all of a GPU's memory to the first of several models."""
    is_embedded = settings.engine == "embedded" or names_gguf(settings.model)
    if models == 1 or is_embedded or not find_spec("vllm"):
        return settings
    share = {"gpu_memory_utilization": _GPU_MEMORY / models}
    return settings.model_copy(update={"engine_args": share | settings.engine_args})


@asynccontextmanager
async def _serving(service: Service) -> AsyncIterator[_Connects]:
    app = create_app(service.settings, service.model.metrics, [])
    app.state.service = service

    async def stop_if_dead(_: httpx.Request) -> None:
        if service.model.engine.dead:
            raise StartupError("The engine has died. Run again to resume.")

    def connect() -> httpx.AsyncClient:
        return httpx.AsyncClient(
            transport=httpx.ASGITransport(app),
            base_url="http://completiond",
            event_hooks={"request": [stop_if_dead]},
        )

    try:
        await service.start()
        yield [connect]
    finally:
        service.admission.end_all(shutting_down())
        service.close()
