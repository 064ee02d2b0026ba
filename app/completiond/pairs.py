"""Many pairs of a context and a continuation as one batch, for the Python API."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any

from completiond.core.errors import CompletionError, invalid, shown
from completiond.core.loglikelihood.rows import Layout, Scores
from completiond.pipeline import CONCURRENCY, answer_all, progress_bar, waits

Pair = tuple[object, object]
Score = Callable[[dict[str, Any]], Awaitable[Any]]


def paired(contexts: str | Iterable[object], continuations: Iterable[object]) -> list[Pair]:
    """By position, so a Series' index does not matter."""
    if isinstance(continuations, str):
        raise invalid("continuations", "should be a list or a Series, and not one string.")
    seconds = list(continuations)
    firsts = [contexts] * len(seconds) if isinstance(contexts, str) else list(contexts)
    if len(firsts) != len(seconds):
        raise invalid(
            "contexts", f"has {len(firsts)} items, but `continuations` has {len(seconds)}."
        )
    return list(zip(firsts, seconds, strict=True))


async def score_all(
    pairs: list[Pair], score: Score, layout: Layout, places: int, progress: bool
) -> list[Scores]:
    """`score` answers one request, and `places` is how many the service takes at once."""
    data: dict[int, list[Scores]] = {}
    errors: dict[int, str] = {}

    async def in_order() -> AsyncIterator[int]:
        """Pairs with a prefix in common go together, so that the engine computes it once."""
        for number in sorted(range(len(pairs)), key=lambda number: repr(pairs[number])):
            yield number

    async def answer(number: int) -> None:
        try:
            data[number] = await _when_there_is_room(score, _request(*pairs[number]))
        except CompletionError as error:
            if error.status == 503:  # The model is gone, so no other pair would fare better.
                raise
            errors[number] = error.message
        bar.update()

    with progress_bar(len(pairs), "pair", shown=progress) as bar:
        await answer_all(in_order(), answer, min(places, CONCURRENCY))
    empty = dict.fromkeys(layout.columns(next(iter(data.values()), None)))
    return [
        ({} if layout.by == "row" else {"pair": number}) | empty | row
        for number in range(len(pairs))
        for row in (layout.rows(data[number]) if number in data else [{"error": errors[number]}])
    ]


def _request(context: object, continuation: object) -> dict[str, Any]:
    return {
        "context": _text_or_ids("context", context),
        "continuations": [_text_or_ids("continuations", continuation)],
    }


def _text_or_ids(field: str, value: object) -> object:
    """A data frame holds ids as arrays, and a missing value as None, NaN or NA."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise invalid(field, f"should be text or token ids; got {shown(value)}.")
    return value.tolist() if hasattr(value, "tolist") else list(value)


async def _when_there_is_room(score: Score, request: dict[str, Any]) -> Any:
    pauses = waits()
    while True:
        try:
            return (await score(request))["data"]
        except CompletionError as error:
            if error.status != 429:
                raise
        await asyncio.sleep(next(pauses))
