"""Keep an engine busy with many requests. The commands on data and `score_pairs` all use this."""

import asyncio
import random
import sys
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")
CONCURRENCY = 256
BYTES_IN_FLIGHT = 2**24
_LONGEST_WAIT = 10.0


async def answer_all(
    items: AsyncIterable[T],
    answer: Callable[[T], Awaitable[None]],
    concurrency: int,
    size: Callable[[T], int] = lambda _: 0,
) -> None:
    """No item is taken while `concurrency` are in flight, or their sizes reach `BYTES_IN_FLIGHT`.

    The first error cancels the rest, and is raised as it is.
    """
    count, used, room = 0, 0, asyncio.Event()

    async def one(item: T) -> None:
        nonlocal count, used
        await answer(item)
        count, used = count - 1, used - size(item)
        room.set()

    try:
        async with asyncio.TaskGroup() as tasks:
            async for item in items:
                count, used = count + 1, used + size(item)
                tasks.create_task(one(item))
                while count >= concurrency or used >= BYTES_IN_FLIGHT:
                    room.clear()
                    await room.wait()
    except ExceptionGroup as group:
        raise first_error(group) from None


def first_error(error: BaseException) -> BaseException:
    return first_error(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error


def waits() -> Iterator[float]:
    """Seconds to wait before each further try. They vary, so that requests spread out."""
    wait = 0.1
    while True:
        yield random.uniform(wait / 2, wait)
        wait = min(2 * wait, _LONGEST_WAIT)


def progress_bar(total: int, unit: str, *, shown: bool = True, done: int = 0) -> Any:
    # In a log file, a bar that redraws ten times a second would be most of the file.
    interval = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 10
    options = {"mininterval": interval, "smoothing": 0.05, "disable": not shown}
    return tqdm(total=total, initial=done, unit=unit, **options)
