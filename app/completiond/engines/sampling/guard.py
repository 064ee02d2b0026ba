"""Turns the forbidden token that `masks.py` leaves when no other is left into an error."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from completiond.engines.base import GenerateRequest, Step
from completiond.engines.sampling.errors import masking_fields, no_token_left
from completiond.engines.sampling.token_sets import cached_bad_words, cached_bitmap, holds


class Guard:
    """Follows a sequence on the host."""

    def __init__(self, request: GenerateRequest) -> None:
        self._sampling = sampling = request.sampling
        self._generated = request.ids[len(request.ids) - sampling.resumed :]
        self._allowed = cached_bitmap(sampling.allowed_token_ids)
        self._words = cached_bad_words(sampling.bad_words)

    def admits(self, token: int) -> bool:
        """Whether the sequence's next token keeps to its masks."""
        forbidden = self._forbids(token)
        self._generated.append(token)
        return not forbidden

    def _forbids(self, token: int) -> bool:
        sampling, generated = self._sampling, self._generated
        if holds(self._words.single, token) or (self._allowed and not holds(self._allowed, token)):
            return True
        if len(generated) == sampling.resumed and (
            token in sampling.first_banned
            or (len(sampling.first_allowed) and token not in sampling.first_allowed)
        ):
            return True
        starts = self._words.starts.get(token, ())
        return any(generated[-len(start) :] == start for start in starts)


def guarded(steps: AsyncGenerator[Step], request: GenerateRequest) -> AsyncGenerator[Step]:
    return _admitted(steps, request) if masking_fields(request.sampling) else steps


async def _admitted(steps: AsyncGenerator[Step], request: GenerateRequest) -> AsyncGenerator[Step]:
    guard = Guard(request)
    async with aclosing(steps):
        async for step in steps:
            for at, token in enumerate(step.tokens):
                if not guard.admits(token.id):
                    # The sequence may yet end on a stop among the tokens before it.
                    if at:
                        yield step._replace(tokens=step.tokens[:at])
                    raise no_token_left(request.sampling)
            yield step
