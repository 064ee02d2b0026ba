"""Where a run's requests go. Both ways are HTTP, so a line gives the same reply in either."""

import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial

import httpx

from completiond.client import client_options
from completiond.core.errors import StartupError
from completiond.server.access import read_keys
from completiond.server.app import create_app
from completiond.service.admission import shutting_down
from completiond.service.loading import load_service
from completiond.service.metrics import Metrics
from completiond.service.service import Service
from completiond.settings import Settings

Connect = Callable[[], httpx.AsyncClient]
Target = AbstractAsyncContextManager[Connect]


def choose_target(url: str | None, settings: Settings) -> tuple[Callable[[], Target], str | None]:
    """How to open the target, and the model for requests that name none."""
    if not url:
        return partial(own_model, settings), None
    model = settings.model if "model" in settings.model_fields_set else None
    return partial(server, url, settings), model


@asynccontextmanager
async def server(url: str, settings: Settings) -> AsyncIterator[Connect]:
    # A reply has no deadline: behind a full queue, a long document can take any time.
    options = client_options(url, next(iter(read_keys(settings)), None))
    options["timeout"] = httpx.Timeout(None, connect=10)
    unused = settings.model_dump(exclude_defaults=True).keys() - {
        "model",
        "api_key",
        "api_key_file",
    }
    if unused:
        print(
            f"With --url, these settings do not apply: {', '.join(sorted(unused))}.",
            file=sys.stderr,
        )
    if "model" in settings.model_fields_set:
        async with httpx.AsyncClient(**options) as http:
            with suppress(httpx.HTTPError):  # The run itself tells of a server that is away.
                if (await http.get(f"/v1/models/{settings.model}", timeout=30)).status_code == 404:
                    raise StartupError(f"{url} does not serve {settings.model}.")
    yield lambda: httpx.AsyncClient(**options)


def own_model(settings: Settings) -> Target:
    """Loads now, so that Ctrl-C ends the load, and serves without a socket."""
    return _serving(load_service(settings, Metrics()))


@asynccontextmanager
async def _serving(service: Service) -> AsyncIterator[Connect]:
    app = create_app(service.settings, service.model.metrics, [])
    app.state.service = service

    async def stop_if_dead(_: httpx.Request) -> None:
        if service.model.engine.dead:
            raise StartupError("The engine has died. Run again to resume.")

    try:
        await service.start()
        yield lambda: httpx.AsyncClient(
            transport=httpx.ASGITransport(app),
            base_url="http://completiond",
            event_hooks={"request": [stop_if_dead]},
        )
    finally:
        service.admission.end_all(shutting_down())
        service.close()
