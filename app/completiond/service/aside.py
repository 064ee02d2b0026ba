"""Keep work whose cost grows with a request from holding up other requests."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
_SMALL = 2**12
_BULKY = 2**20
_ITEM = 64
"""In characters. A field that we do not know, for one, costs a search for the nearest name."""
_bulk = ThreadPoolExecutor(2, "completiond-bulk")


async def aside(data: object, work: Callable[[], T]) -> T:
    """At once if `data` is small, or else on a thread. Bulky data waits only for its like."""
    size = _size(data)
    if size < _SMALL:
        return work()
    return await asyncio.get_running_loop().run_in_executor(_bulk if size >= _BULKY else None, work)


def _size(data: object) -> int:
    """Roughly the characters and token ids in it, counted no further than matters."""
    stack, size = [data], 0
    while stack and size < _BULKY:
        item = stack.pop()
        match item:
            case str() | bytes() | [int(), *_]:
                size += len(item)
            case list() | dict():
                size += _ITEM * len(item)
                if size < _BULKY:
                    stack += item.values() if isinstance(item, dict) else item
    return size
