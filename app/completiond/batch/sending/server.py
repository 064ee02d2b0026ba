"""One server of a fleet: its connections, and a single try of a request."""

import asyncio
import math
import time
from contextlib import suppress
from typing import Any

import httpx
import orjson

from completiond.batch.files.input import ROUTES
from completiond.batch.sending.targets import Connect
from completiond.core.errors import StartupError, first_line

Response = dict[str, Any]
"""As in a line of output: `status_code`, `request_id` and `body`."""
_TRY_AGAIN = (408, 429, 502, 503, 504)


class Away(Exception):
    """The server gave no answer this time."""


class Server:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        # A client for each connection, since httpx searches its whole pool for every request.
        self._idle = [connect()]
        self.url = self._idle[0].base_url
        self._calls: set[asyncio.Timeout] = set()
        self.window = 0
        self.load = 0
        self.failed_at = -math.inf
        self.alive_at = time.monotonic()
        """When it last answered a request for good, or was healthy."""

    async def request(
        self, url: str, body: bytes | None = None, seconds: float | None = None
    ) -> httpx.Response:
        http = self._idle.pop() if self._idle else self._connect()
        call = asyncio.timeout(seconds)
        try:
            async with call:
                self._calls.add(call)
                return await http.request("GET" if body is None else "POST", url, content=body)
        except TimeoutError:
            raise Away("it is not healthy") from None
        except httpx.TransportError as error:
            raise Away(first_line(error)) from None
        finally:
            self._calls.discard(call)
            self._idle.append(http)

    async def send(self, url: str, body: bytes | None = None) -> Response:
        """With no body it is a GET."""
        response = await self.request(url, body)
        if (status := response.status_code) in (401, 403):
            raise StartupError("The server refuses the key. Give it with --api-key.")
        if status in _TRY_AGAIN:
            raise Away(f"HTTP {status}")
        self.alive_at = time.monotonic()
        reply = _body(url, response)
        if any(choice["finish_reason"] == "abort" for choice in reply.get("choices", ())):
            raise Away("a trainer's pause aborts its requests")
        request_id = response.headers.get("x-request-id")
        return {"status_code": status, "request_id": request_id, "body": reply}

    async def check_health(self, seconds: float) -> None:
        with suppress(Away):
            if (await self.request("/health", seconds=seconds)).status_code == 200:
                self.alive_at = time.monotonic()

    def recall(self) -> None:
        """End the requests in flight, each with `Away`."""
        for call in self._calls:
            if not call.expired():
                call.reschedule(0)

    async def aclose(self) -> None:
        for http in self._idle:
            await http.aclose()


def _body(url: str, response: httpx.Response) -> Any:
    """Our reply or our error. Anything else comes from a proxy, and is made an error."""
    if fingerprint := response.headers.get("x-system-fingerprint"):
        return {"system_fingerprint": fingerprint, "content": response.content}
    with suppress(ValueError):
        match body := orjson.loads(response.content):
            case {"system_fingerprint": str()} | {"error": {"message": _, "code": _}}:
                return body
            case dict() if response.is_success and url not in ROUTES:
                return body
    return {"error": {"message": response.text[:200], "code": None}}
