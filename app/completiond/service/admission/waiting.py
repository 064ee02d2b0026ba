"""Most steps of a short request never wait, and a timer for each would cost more than the step."""

import types
from collections.abc import Awaitable, Callable, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

T = TypeVar("T")


async def guard_waits(
    step: Awaitable[T], guard: Callable[[], AbstractAsyncContextManager[object]]
) -> T:
    """`async with guard(): await step`, but the guard is made only once the step has to wait."""
    steps = step.__await__()
    try:
        awaited = next(steps)
    except StopIteration as finished:
        result: T = finished.value
        return result
    async with guard():
        return await _resume(steps, awaited)


@types.coroutine
def _resume(steps: Generator[Any, Any, T], awaited: object) -> Generator[Any, Any, T]:
    """`yield from`, for a generator that has just yielded `awaited`."""
    while True:
        try:
            yield awaited
        except BaseException as error:
            try:
                awaited = steps.throw(error)
            except StopIteration as finished:
                result: T = finished.value
                return result
        else:
            return (yield from steps)
