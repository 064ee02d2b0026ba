"""Send one request until the server has answered it for good."""

import asyncio
import random
import time
from contextlib import suppress
from typing import Any

import httpx
import orjson

from completiond.core.errors import StartupError, first_line

_TRY_AGAIN = (408, 429, 502, 503, 504)
_TRIES_AFTER_500 = 2
"""A step that runs out of memory fails all its requests, whichever of them was to blame."""
_LONGEST_WAIT = 10.0
PATIENCE = 600.0
"""Seconds without any answer before a run ends. That is enough for a server to restart."""


class Sender:
    def __init__(self) -> None:
        self._answered = time.monotonic()

    async def post(self, http: httpx.AsyncClient, url: str, body: bytes) -> dict[str, Any]:
        """The `response` of an output line. Overload and outages are waited out, backing off."""
        wait, failures = 0.1, 0
        while True:
            try:
                response = await http.post(url, content=body)
            except httpx.TransportError as error:
                problem = first_line(error)
            else:
                status = response.status_code
                if status == 500:
                    failures += 1
                if status not in _TRY_AGAIN and (status != 500 or failures > _TRIES_AFTER_500):
                    self._answered = time.monotonic()
                    reply, request_id = _body(response), response.headers.get("x-request-id")
                    if not _was_aborted(reply):
                        return {"status_code": status, "request_id": request_id, "body": reply}
                problem = f"HTTP {status}"
            if time.monotonic() - self._answered > PATIENCE:
                raise _no_answer(problem)
            await asyncio.sleep(random.uniform(wait / 2, wait))
            wait = min(2 * wait, _LONGEST_WAIT)

    async def watch(self, http: httpx.AsyncClient) -> None:
        """Raise once the server has frozen. While it is healthy, a reply may take any time."""
        healthy = time.monotonic()
        while time.monotonic() - max(healthy, self._answered) <= PATIENCE:
            await asyncio.sleep(PATIENCE / 20)
            with suppress(httpx.TransportError):
                if (await http.get("/health", timeout=PATIENCE / 20)).status_code == 200:
                    healthy = time.monotonic()
        raise _no_answer("it is not healthy")


def _was_aborted(reply: dict[str, Any]) -> bool:
    """A trainer's pause has cut a choice short."""
    return any(choice["finish_reason"] == "abort" for choice in reply.get("choices", ()))


def _no_answer(problem: str) -> StartupError:
    return StartupError(f"The server does not answer: {problem}. Run again to resume.")


def _body(response: httpx.Response) -> Any:
    """Our reply or our error. Anything else comes from a proxy, and is made an error."""
    if response.status_code in (401, 403):
        raise StartupError("The server refuses the key. Give it with --api-key.")
    with suppress(ValueError):
        match body := orjson.loads(response.content):
            case {"system_fingerprint": str()} | {"error": {"message": _, "code": _}}:
                return body
    return {"error": {"message": response.text[:200], "code": None}}
