"""A request body as people send it, whatever its Content-Type, within the limits."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import orjson
from starlette.requests import Request

from completiond.core.encoding import decode_text
from completiond.core.errors import CompletionError, shown
from completiond.service.admission.waiting import guard_waits
from completiond.settings import Settings

_NOT_STRUCTURE = bytes(set(range(256)).difference(b'"[]{}'))
_MIN_BYTES_PER_SECOND = 1024


async def read_bytes(
    request: Request, settings: Settings, reserve: Callable[[int, int], None]
) -> bytes:
    """The body. `reserve` is told how many bytes have arrived and of how many, and may refuse it.

    A sender is dropped once it has fallen `client_timeout` behind the minimum rate. Time that it
    gained earlier does not count, so a quick start does not buy a slow end.
    """
    announced = int(request.headers.get("content-length", 0))

    def count(arrived: int) -> None:
        check_size(settings.max_body_bytes, whole := max(arrived, announced))
        reserve(arrived, whole)

    count(0)
    now, parts, size = asyncio.get_running_loop().time, [], 0
    deadline = now() + settings.client_timeout
    try:
        while True:
            message = await guard_waits(request.receive(), partial(asyncio.timeout_at, deadline))
            if message["type"] == "http.disconnect":
                raise client_left()
            parts.append(part := message.get("body", b""))
            size += len(part)
            count(size)
            if not message.get("more_body"):
                return b"".join(parts)
            earned = len(part) / _MIN_BYTES_PER_SECOND
            deadline = min(deadline + earned, now() + settings.client_timeout)
    except TimeoutError:
        raise CompletionError(
            f"The body stopped arriving, or came at under {_MIN_BYTES_PER_SECOND} bytes a second.",
            status=408,
        ) from None
    finally:
        parts.clear()  # An error's traceback can keep this frame until the next collection.


def check_size(limit: int, size: int) -> None:
    if size > limit:
        raise _too_large(f"The body is limited to {limit} bytes; got at least {size}.")


def client_left() -> CompletionError:
    return CompletionError("The client left.", status=499)


def parse_json(data: bytes, settings: Settings) -> dict[str, Any]:
    try:
        text = decode_text(data)
    except ValueError as error:
        raise CompletionError(f"The body {error}.") from None
    _check_structure(text.encode(), settings)
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise _explain(text, error) from None
    if not isinstance(value, dict):
        raise CompletionError(f"The body should be a JSON object; got {shown(value)}.")
    return value


def _check_structure(data: bytes, settings: Settings) -> None:
    """Count nodes and depth without parsing: millions of tiny lists would take seconds to build."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    if len(marks) <= min(settings.max_json_depth, settings.max_json_nodes):
        return
    codes = np.frombuffer(marks, np.uint8)
    quotes = codes == ord('"')
    brackets = codes[~(np.logical_xor.accumulate(quotes) | quotes)]
    nodes = (np.count_nonzero(quotes) + len(brackets)) // 2
    if nodes > settings.max_json_nodes:
        raise _too_large(
            f"The body is limited to {settings.max_json_nodes} strings, arrays and objects; "
            f"got {nodes}."
        )
    depth = np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0)
    if depth > settings.max_json_depth:
        raise CompletionError(
            f"The body is limited to {settings.max_json_depth} levels of nesting; got {depth}."
        )


def _explain(text: str, error: orjson.JSONDecodeError) -> CompletionError:
    if not text.strip():
        return CompletionError("The body is empty. Send a JSON object.")
    cause = error.msg
    if text.startswith(("NaN", "Infinity", "-Infinity"), error.pos):
        cause = "NaN and Infinity are not JSON numbers"
    return CompletionError(
        f"The body is not valid JSON: {cause} at line {error.lineno}, column {error.colno}.",
        code="invalid_json",
    )


def _too_large(message: str) -> CompletionError:
    return CompletionError(message, status=413, code="request_too_large")
