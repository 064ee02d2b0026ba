"""Send one request until the server has answered it for good."""

import asyncio
import random
import time
from typing import Any

import httpx
import orjson

from completiond.core.errors import StartupError, first_line

_TRY_AGAIN = (408, 429, 502, 503, 504)
_LONGEST_WAIT = 10.0
PATIENCE = 600.0
"""Seconds without any answer before a run ends. That is enough for a server to restart."""


class Sender:
    def __init__(self) -> None:
        self._answered = time.monotonic()

    async def post(self, http: httpx.AsyncClient, url: str, body: bytes) -> tuple[int, Any]:
        """The status and the body. Overload and outages are waited out, backing off each time."""
        wait = 0.1
        while True:
            try:
                response = await http.post(url, content=body)
            except httpx.TransportError as error:
                problem = first_line(error)
            else:
                if response.status_code not in _TRY_AGAIN:
                    self._answered = time.monotonic()
                    return response.status_code, _body(response)
                problem = f"HTTP {response.status_code}"
            if time.monotonic() - self._answered > PATIENCE:
                raise StartupError(f"The server does not answer: {problem}. Run again to resume.")
            await asyncio.sleep(random.uniform(wait / 2, wait))
            wait = min(2 * wait, _LONGEST_WAIT)


def _body(response: httpx.Response) -> Any:
    if response.status_code in (401, 403):
        raise StartupError("The server refuses the key. Give it with --api-key.")
    try:
        return orjson.loads(response.content)
    except ValueError:  # It may come from a proxy.
        return {"error": {"message": response.text[:200], "code": None}}
