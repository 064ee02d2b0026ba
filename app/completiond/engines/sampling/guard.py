"""Turns the forbidden token that `masks.py` leaves when no other is left into an error."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from completiond.core.errors import CompletionError
from completiond.engines.base import GenerateRequest, Step
from completiond.engines.sampling.errors import masking_fields, no_token_left
from completiond.engines.sampling.token_sets import cached_bad_words, cached_bitmap, holds


class Guard:
    """Follows a sequence on the host."""

    def __init__(self, request: GenerateRequest) -> None:
        self._sampling = sampling = request.sampling
        self._opening = request.opening
        self._generated = request.ids[len(request.ids) - request.opening.resumed :]
        self._allowed = cached_bitmap(sampling.allowed_token_ids)
        self._words = cached_bad_words(sampling.bad_words)

    def admits(self, token: int) -> bool:
        """Whether the sequence's next token keeps to its masks."""
        forbidden = self._forbids(token)
        self._generated.append(token)
        return not forbidden

    def error(self) -> CompletionError:
        return no_token_left(self._sampling, self._opening)

    def _forbids(self, token: int) -> bool:
        opening, generated = self._opening, self._generated
        if holds(self._words.single, token) or (self._allowed and not holds(self._allowed, token)):
            return True
        if len(generated) == opening.resumed and (
            token in opening.banned or (len(opening.allowed) and token not in opening.allowed)
        ):
            return True
        starts = self._words.starts.get(token, ())
        return any(generated[-len(start) :] == start for start in starts)


def guarded(steps: AsyncGenerator[Step], request: GenerateRequest) -> AsyncGenerator[Step]:
    return _admitted(steps, request) if masking_fields(request.sampling, request.opening) else steps


async def _admitted(steps: AsyncGenerator[Step], request: GenerateRequest) -> AsyncGenerator[Step]:
    guard = Guard(request)
    async with aclosing(steps):
        async for step in steps:
            for at, token in enumerate(step.tokens):
                if not guard.admits(token.id):
                    # The sequence may yet end on a stop among the tokens before it.
                    if at:
                        yield step._replace(tokens=step.tokens[:at])
                    raise guard.error()
            yield step
