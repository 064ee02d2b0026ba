"""A RunPod job stays with the process that took it, and the others pass its polls on."""

import asyncio
import re
from collections import Counter
from contextlib import aclosing, suppress

import httpx
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from completiond.dialects.runpod.store import owner_of
from completiond.engines.peers import PEERS
from completiond.settings import Settings

_ROUTE = re.compile(r"/v2/[^/]+/(?:(?:status|stream|cancel)/([^/]+)|health)/*$")
_OF_ONE_HOP = (
    b"connection",
    b"content-length",
    b"date",
    b"expect",
    b"server",
    b"transfer-encoding",
)


class Polls:
    """The outermost middleware, so the process that answers checks the key and logs the request."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._timeout = app, settings.client_timeout
        self._peers = [
            httpx.AsyncHTTPTransport(
                uds=PEERS.socket(index), verify=False, limits=httpx.Limits(max_connections=None)
            )
            for index in range(PEERS.count)
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # What comes from a peer has no client's address.
        route = scope.get("client") and scope["method"] != "HEAD" and _ROUTE.search(scope["path"])
        if route and not route[1] and (counts := await self._counts(scope)):
            return await counts(scope, receive, send)
        if route and route[1] and (owner := owner_of(route[1])) != PEERS.index:
            with suppress(httpx.TransportError):  # If its owner has gone, the job is unknown.
                return await self._relay(await self._ask(owner, scope), send)
        return await self._app(scope, receive, send)

    async def _ask(self, index: int, scope: Scope) -> httpx.Response:
        url = httpx.URL("http://peer", path=scope["path"])
        request = httpx.Request(scope["method"], url, headers=_passed_on(scope["headers"]))
        return await self._peers[index].handle_async_request(request)

    async def _relay(self, reply: httpx.Response, send: Send) -> None:
        """A reply that is left unfinished drops the client's connection."""
        start = {"status": reply.status_code, "headers": _passed_on(reply.headers.raw)}
        with suppress(httpx.TransportError, TimeoutError):
            async with aclosing(reply), asyncio.timeout(self._timeout) as timeout:
                await send({"type": "http.response.start", **start})
                async for part in reply.aiter_raw():
                    timeout.reschedule(asyncio.get_running_loop().time() + self._timeout)
                    await send({"type": "http.response.body", "body": part, "more_body": True})
                await send({"type": "http.response.body"})

    async def _counts(self, scope: Scope) -> JSONResponse | None:
        """The jobs of all processes, or None if the request is refused."""
        jobs, answer = Counter[str](), None
        for index in range(PEERS.count):
            with suppress(httpx.TransportError):
                await (reply := await self._ask(index, scope)).aread()
                if reply.status_code != 200:
                    return None
                jobs.update(reply.json()["jobs"])
                headers = {name.decode(): v.decode() for name, v in _passed_on(reply.headers.raw)}
                answer = JSONResponse(reply.json() | {"jobs": jobs}, headers=headers)
        return answer


def _passed_on(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _OF_ONE_HOP]
