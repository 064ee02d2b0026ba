"""The ASGI application. It answers health probes at once; `state.service` is set once loaded."""

import re
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match

from completiond.core.errors import CompletionError, invalid, shown
from completiond.dialects import llm_engine, metaseq, mii
from completiond.dialects.openai import routes as openai
from completiond.dialects.runpod import routes as runpod
from completiond.dialects.runpod.store import Store
from completiond.dialects.trainers import routes as trainers
from completiond.server import health, pages
from completiond.server.access import Access, Cors, allowed_origins
from completiond.server.exchange import Exchange
from completiond.server.shortcut import Shortcut
from completiond.service.metrics import Metrics
from completiond.settings import Settings

# The first whose `paths` match gives an error its shape.
_DIALECTS = (
    metaseq.DIALECT,
    llm_engine.DIALECT,
    mii.DIALECT,
    runpod.DIALECT,
    trainers.DIALECT,
    openai.DIALECT,
)
_INSTEAD = {
    "/v1/(responses|messages)": "Use /v1/chat/completions, or /v1/completions for raw text.",
    "/v1/(batches|files)": "`completiond run` answers a file of requests in the same format.",
    "/infill": "Send `prompt` and `suffix` to /v1/completions.",
    "/(api/)?(completions?|generate)": "Use /v1/completions.",
    "(/v[12])?/(score|rerank|classify)": "Use /v1/loglikelihood or /generative_scoring.",
    "(/v1)?/(embeddings|pooling)": "This server only completes and scores text. Use `vllm serve`.",
}
"""For routes that people expect of us, from other servers."""
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "5"},
}


def create_app(settings: Settings, metrics: Metrics, keys: list[str]) -> FastAPI:
    app = FastAPI(
        title="completiond",
        version=version("completiond"),
        summary="Exact, replayable and fast raw text completion.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        servers=[{"url": root}] if (root := settings.root_path) else None,
    )
    app.state.settings, app.state.metrics, app.state.service = settings, metrics, None
    app.state.runpod = Store(settings)
    dialects = [each for each in _DIALECTS if each.name not in settings.disabled_dialects]
    for dialect in reversed(dialects):
        app.include_router(dialect.router)
    app.include_router(health.router)
    app.include_router(pages.router)
    app.openapi = partial(_with_key, app.openapi)  # type: ignore[method-assign]

    def refuse(path: str, error: CompletionError) -> Response:
        dialect = next(each for each in dialects if re.match(each.paths, path))
        body = orjson.dumps(dialect.error(error))
        return Response(body, error.status, _HEADERS.get(error.status), "application/json")

    async def handle(request: Request, error: Exception) -> Response:
        response = refuse(request.scope["path"], _as_ours(request, error))
        if response.status_code == 405:
            response.headers["Allow"] = ", ".join(_methods(request))
        return response

    for kind in (CompletionError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, handle)
    origins = allowed_origins(settings)
    # Each wraps those before it.
    app.add_middleware(Shortcut, refuse)
    app.add_middleware(Access, keys, origins, refuse, public_metrics=settings.public_metrics)
    if origins:
        app.add_middleware(
            Cors,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["X-Request-Id", "X-Ignored-Parameters", "Retry-After"],
        )
    app.add_middleware(Exchange, metrics, refuse, settings.root_path)
    return app


def _with_key(openapi: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Tell the API docs where a key goes. FastAPI's own way costs a dependency on each request."""
    document = openapi()
    document["components"]["securitySchemes"] = {"HTTPBearer": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in () if path in health.PROBES else operations.values():
            operation["security"] = [{"HTTPBearer": []}]
    return document


def _as_ours(request: Request, error: Any) -> CompletionError:
    if isinstance(error, CompletionError):
        return error
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        complaint = first["msg"].removeprefix("Input ")
        return invalid(first["loc"][-1], f"{complaint}; got {shown(first.get('input'))}.")
    path = shown(request.scope["path"])
    message = f"There is no route {request.method} {path}."
    for route, advice in _INSTEAD.items():
        if re.match(f"{route}(/|$)", request.scope["path"]):
            message += f" {advice}"
    if error.status_code == 405:
        message = f"{path} does not take {request.method}. Use {' or '.join(_methods(request))}."
    return CompletionError(f"{message} See /docs.", status=error.status_code)


def _methods(request: Request) -> list[str]:
    """Those of every route on this path. Starlette's own `Allow` has only the first route's."""
    return [
        method
        for method in ("GET", "HEAD", "POST")
        if any(
            route.matches({**request.scope, "method": method})[0] is Match.FULL
            for route in request.app.routes
        )
    ]
