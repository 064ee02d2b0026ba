"""Takes /v1/completions past FastAPI's routing, which is a tenth of a short request's work."""

from collections.abc import Callable

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from completiond.core.errors import CompletionError
from completiond.dialects.call import Call
from completiond.dialects.openai import completions


class Shortcut:
    def __init__(self, app: ASGIApp, refuse: Callable[[str, CompletionError], Response]) -> None:
        self._app, self._refuse = app, refuse

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] != "/v1/completions" or scope["method"] != "POST":
            return await self._app(scope, receive, send)
        (scope["route"],) = completions.router.routes
        try:
            response = await completions.create_completion(Call(Request(scope, receive)))
        except CompletionError as error:
            response = self._refuse(scope["path"], error)
        return await response(scope, receive, send)
