"""One sequence's way through a constraint, on a budget of CPU time."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import llguidance
import numpy as np
from numpy.typing import NDArray

from completiond.core.errors import CompletionError, invalid
from completiond.core.request.constraint import Constraint

MASK_SECONDS_PER_ID = 4e-7
"""What a mask may take on average, for each id in the vocabulary: 20 ms for 50,000."""
MIN_MASK_SECONDS = 0.005
BURST_SECONDS = 0.5
"""How far a sequence may fall behind that average."""
FOLLOW_EVERY = 8
"""A follower times one mask in this many, so that it adds little to the engine's own work."""

_following = ThreadPoolExecutor(2, "completiond-follow")


def dead_end(constraint: Constraint) -> CompletionError:
    return invalid(constraint.field, "led to a point where it allows no token, or is too complex.")


class Matcher:
    """An engine waits for every mask of a batch, so a sequence whose masks are slow must fail.

    llguidance's own limits count parser items, and in an ambiguous grammar each item costs ever
    more. CPU time, unlike wall time, does not depend on what else the machine is doing.
    """

    def __init__(self, matcher: llguidance.LLMatcher, constraint: Constraint, size: int) -> None:
        self._matcher = matcher
        self._constraint = constraint
        self._allowance = max(MIN_MASK_SECONDS, MASK_SECONDS_PER_ID * size)
        self._debt = 0.0

    def allowed(self, stands_for: int = 1) -> NDArray[np.bool_]:
        """Which tokens may come next. The time is charged for `stands_for` masks."""
        start = time.thread_time()
        bias = self._matcher.compute_logit_bias()
        excess = time.thread_time() - start - self._allowance
        self._debt = max(0, self._debt + stands_for * excess)
        if self._matcher.is_error() or self._debt > BURST_SECONDS:
            raise dead_end(self._constraint)
        return np.frombuffer(bias, np.uint8).astype(np.bool_)

    async def allowed_on_a_thread(self) -> NDArray[np.bool_]:
        return await asyncio.get_running_loop().run_in_executor(_following, self.allowed)

    def consume(self, token: int) -> None:
        start = time.thread_time()
        self._matcher.consume_token(token)
        self._debt += time.thread_time() - start

    def require_end(self) -> None:
        if self._matcher.is_error() or not self._matcher.is_accepting():
            raise dead_end(self._constraint)


class Follower:
    """Checks a sequence whose masks an engine makes elsewhere, with no budget of its own."""

    def __init__(self, matcher: Matcher, eos_ids: tuple[int, ...]) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids
        self._unread: list[int] = []

    async def follow(self, tokens: list[int]) -> None:
        """Take the next tokens. Raise if masks are too slow, or at an EOS that comes too soon."""
        self._unread += tokens
        if len(self._unread) >= FOLLOW_EVERY or tokens[-1] in self._eos_ids:
            tokens, self._unread = self._unread, []
            await asyncio.get_running_loop().run_in_executor(_following, self._read, tokens)

    def _read(self, tokens: list[int]) -> None:
        for count, token in enumerate(tokens, 1):
            if token in self._eos_ids:
                self._matcher.require_end()
                return
            self._matcher.consume(token)
            if count % FOLLOW_EVERY == 0:
                self._matcher.allowed(stands_for=FOLLOW_EVERY)
