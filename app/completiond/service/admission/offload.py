"""Keep work whose cost grows with a request from holding up other requests."""

import asyncio
import os
from bisect import bisect_right
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
_SIZE_CLASSES = (2**12, 2**14, 2**16, 2**18, 2**20, 2**22)
"""Where each class starts, in characters. Data below the first is not worth a thread."""
_BULKY = 2**18
"""From here on a class has one thread, since tokenizing takes far more memory than the text."""
_ITEM = 64
"""In characters. A field that we do not know, for one, costs a search for the nearest name."""
_THREADS = max(2, (os.cpu_count() or 1) // 4)
_pools = [
    ThreadPoolExecutor(_THREADS if size < _BULKY else 1, f"completiond-{size}")
    for size in _SIZE_CLASSES
]


@dataclass
class _Call:
    work: Callable[[], Any] | None
    """None once the caller has gone, so that a pool's queue does not keep its data alive."""

    def run(self) -> Any:
        _current.set(self)
        work = self.work
        return work and work()


_current = ContextVar[_Call]("call")


async def offload(data: object, work: Callable[[], T]) -> T:
    """Do `work` at once if `data` is small, or else on a thread kept for data of about its size.

    If the caller is cancelled, work that has not begun never does, and work that has ends at its
    next `checkpoint`.
    """
    size_class = bisect_right(_SIZE_CLASSES, _size(data)) - 1
    if size_class < 0:
        return work()
    call, loop = _Call(work), asyncio.get_running_loop()
    try:
        result: T = await loop.run_in_executor(_pools[size_class], copy_context().run, call.run)
        return result
    finally:
        call.work = None


def checkpoint() -> None:
    """For work under `offload` to call between its steps. Raises if its caller has gone."""
    if (call := _current.get(None)) and not call.work:
        raise asyncio.CancelledError


def _size(data: object) -> int:
    """Roughly the characters and token ids in it, counted no further than matters."""
    stack, size, most = [data], 0, _SIZE_CLASSES[-1]
    while stack and size < most:
        item = stack.pop()
        match item:
            case str() | bytes() | [int(), *_]:
                size += len(item)
            case list() | dict():
                size += _ITEM * len(item)
                if size < most:
                    stack += item.values() if isinstance(item, dict) else item
    return size
