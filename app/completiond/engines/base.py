"""What every engine offers. Text, stops, `n` and seeds per candidate are all handled above it."""

from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from completiond.core.choices.events import Alternatives, Token
from completiond.core.errors import CompletionError, unavailable
from completiond.core.planning.plan import PLAIN, CacheNamespace, Opening, Sampling
from completiond.core.request.constraint import Constraint
from completiond.core.request.options import EngineLimits
from completiond.engines.control import Control


class Delivery(NamedTuple):
    """How soon tokens are wanted. An engine may hold those between a sequence's first and last."""

    streamed: bool = True
    """Whether a client waits for each."""
    is_urgent: Callable[[list[int]], bool] = bool
    """Whether these new ids could end the sequence, so that holding them would waste steps."""


AT_ONCE = Delivery()
TRACE_HEADERS = ContextVar[dict[str, str] | None]("trace headers", default=None)
"""The `traceparent` and `tracestate` of the request that the current task works for."""


class GenerateRequest(NamedTuple):
    ids: list[int]
    namespace: CacheNamespace
    sampling: Sampling
    max_tokens: int
    seed: int | None
    opening: Opening = PLAIN
    delivery: Delivery = AT_ONCE


class ScoreRequest(NamedTuple):
    """Rows for the positions from `start` to `end`, both included. `start` and `top_k` are >= 1.

    `end` may be the position after the ids, whose actual token is then the greedy one.
    """

    ids: list[int]
    namespace: CacheNamespace
    start: int
    end: int
    top_k: int
    word_starts: bytes = b""
    """A bitmap of tokens, which asks for `Rows.entropy_and_boundary`. `end` is then in the ids."""


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in PEFT's format that is known to fit the model."""

    digest: str
    """Of its contents. A `CacheNamespace` names it by this."""
    folder: Path
    """Our own copy, which lasts until the adapter is removed from the engine."""
    layers: Sequence[str]
    """The linear layers that it changes, never the output layer. The copy's scale is 1."""
    unused: Sequence[str] = ()
    """What its folder has of its own that is not served, such as a chat template."""


Mask = NDArray[np.int32]
"""The ids that a token was sampled from."""


class Step(NamedTuple):
    tokens: Sequence[Token]
    cached: int
    """Prompt tokens that did not have to be computed."""
    masks: Sequence[Mask] = ()
    """With `returns_mask`, one for each token."""


@dataclass(frozen=True, slots=True)
class Rows:
    """Logprobs at consecutive positions. Column 0 is the actual token, the rest the likeliest."""

    ids: NDArray[np.int32]
    logprobs: NDArray[np.float32]
    ranks: NDArray[np.int32]
    """Of the actual tokens, from 1."""
    entropy_and_boundary: NDArray[np.float32] | None = None
    """For each row, its entropy and the logprob of all `word_starts` together."""

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, positions: slice) -> "Rows":
        return Rows(*[array[positions] for array in self.arrays])

    @property
    def arrays(self) -> list[NDArray[Any]]:
        always: list[NDArray[Any]] = [self.ids, self.logprobs, self.ranks]
        return always if self.entropy_and_boundary is None else [*always, self.entropy_and_boundary]

    def narrowed(self, top_k: int) -> "Rows":
        width = top_k + 1
        return Rows(
            self.ids[:, :width], self.logprobs[:, :width], self.ranks, self.entropy_and_boundary
        )

    def tokens(self) -> list[Token]:
        return list(map(Token, *self.columns()))

    def columns(self) -> tuple[list[int], list[float], Iterable[Alternatives]]:
        """The fields of `Token`. A long prompt has few columns, so this loops over those."""
        (ids, *top_ids), (logprobs, *top_logprobs) = self.ids.T.tolist(), self.logprobs.T.tolist()
        ranks = map(zip, top_ids, top_logprobs)
        return ids, logprobs, zip(*ranks, strict=True) if top_ids else [()] * len(ids)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        """A copy, so it keeps none of the parts' memory alive."""
        return Rows(*map(np.concatenate, zip(*[part.arrays for part in parts], strict=True)))


class Scores(NamedTuple):
    rows: Rows
    cached: int


class NamedScores(NamedTuple):
    logprobs: NDArray[np.float32]
    cached: int


class Load(NamedTuple):
    """An amount of work in an engine, or how much of it the engine takes without queueing."""

    sequences: float
    prefill_tokens: float


@dataclass(frozen=True)
class EngineInfo:
    limits: EngineLimits
    capacity: Load
    build: str
    """Whatever decides the numbers that come out: versions, dtype, device."""
    device: str
    dtype: str
    deterministic: bool = False
    """Whether a sequence's logits are the same whatever else is in its batch."""
    shares_gil: bool = True
    """Whether it computes in this process."""


class Engine(Protocol):
    """Failures are `CompletionError`s. Scores are raw, and no logprob is below `FLOOR`."""

    @property
    def info(self) -> EngineInfo: ...

    @property
    def control(self) -> Control: ...

    @property
    def dead(self) -> bool:
        """Whether the engine has failed for good."""

    @property
    def stalled_for(self) -> float:
        """Seconds for which the engine has had work to do, and has shown no progress."""

    async def start(self) -> None:
        """Finish loading, on the loop that will serve. Raises `StartupError`."""

    async def check(self, sampling: Sampling, opening: Opening) -> None:
        """Refuse what only the engine can judge, such as a grammar."""

    async def first_tokens(self, constraint: Constraint) -> NDArray[np.bool_]:
        """For each id, whether a sequence under this constraint may begin with it."""

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Step]:
        """Sample one sequence, up to and including a stop id. Closing the generator aborts it."""

    async def score(self, request: ScoreRequest) -> Scores: ...

    async def score_named(
        self, ids: list[int], namespace: CacheNamespace, start: int, named: NDArray[np.int64]
    ) -> NamedScores:
        """The logprobs of row i's ids at the position `start + i + 1`, up to the last of `ids`."""

    async def add_adapter(self, adapter: Adapter) -> None: ...

    async def remove_adapter(self, digest: str) -> None:
        """No request uses it any more, though an aborted sequence may still be in a step."""

    def close(self) -> None:
        """Stop, and free the engine's threads and processes. May block."""


def engine_died() -> CompletionError:
    return unavailable("The engine has died.", "engine_dead")


def bad_adapter(complaint: str) -> CompletionError:
    return CompletionError(f"The adapter {complaint}", param="lora_path", code="invalid_adapter")


def not_numbers() -> CompletionError:
    return CompletionError("The model's logits are not numbers.", status=500)
