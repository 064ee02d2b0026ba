"""A RunPod job stays with the process that took it, and the others pass its polls on."""

import asyncio
import re
from collections import Counter
from contextlib import aclosing, suppress
from urllib.parse import quote

import httpx
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from completiond.dialects.runpod.store import owner_of
from completiond.engines.peers import PEERS
from completiond.settings import Settings

_ROUTE = re.compile(r"/v2/[^/]+/(?:(?:status|stream|cancel)/([^/]+)|health)/*$")
_PATIENCE = 3
"""Seconds for a peer to answer in."""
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
        is_poll = scope.get("client") and scope["method"] in ("GET", "POST")
        route = is_poll and _ROUTE.search(scope["path"])
        if route and not route[1] and (counts := await self._counts(scope)):
            return await counts(scope, receive, send)
        if route and route[1] and (owner := owner_of(route[1])) != PEERS.index:
            try:
                # The owner may itself wait `client_timeout` for room for the reply.
                reply = await self._ask(owner, scope, self._timeout + _PATIENCE)
                return await self._relay(reply, send)
            except httpx.TimeoutException:
                problem = {"error": "The process that has this job does not answer. Try again."}
                return await JSONResponse(problem, 503)(scope, receive, send)
            except httpx.TransportError:
                pass  # Its owner has gone, so the job is unknown.
        return await self._app(scope, receive, send)

    async def _ask(self, index: int, scope: Scope, seconds: float) -> httpx.Response:
        request = httpx.Request(
            scope["method"],
            f"http://peer{quote(scope['path'])}",
            headers=_passed_on(scope["headers"]),
            extensions={"timeout": httpx.Timeout(seconds).as_dict()},
        )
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
        """The jobs of all processes that answer, or None if the request is refused."""
        jobs, answer = Counter[str](), None
        for index in range(PEERS.count):
            with suppress(httpx.TransportError):
                await (reply := await self._ask(index, scope, _PATIENCE)).aread()
                if reply.status_code != 200:
                    return None
                jobs.update(reply.json()["jobs"])
                headers = {name.decode(): v.decode() for name, v in _passed_on(reply.headers.raw)}
                answer = JSONResponse(reply.json() | {"jobs": jobs}, headers=headers)
        return answer


def _passed_on(headers: list[tuple[bytes, bytes]]) -> list[tuple[bytes, bytes]]:
    return [(name, value) for name, value in headers if name.lower() not in _OF_ONE_HOP]
