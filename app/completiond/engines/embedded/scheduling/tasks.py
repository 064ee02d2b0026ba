"""What becomes of a sequence's logits: a sampled token, or scores."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from completiond.core.choices.events import FLOOR, Token
from completiond.core.errors import CompletionError
from completiond.core.planning.plan import Sampling
from completiond.engines.base import NamedScores, Rows, Scores, Step, not_numbers
from completiond.engines.embedded.sampler import Sampler
from completiond.engines.embedded.scheduling.scheduler import Chunk
from completiond.engines.sampling.entropy import entropy_columns, word_starts

R = TypeVar("R")
AnyTask: TypeAlias = "Generation | Scoring | NamedScoring"
_BLOCK = 128


class Task(Generic[R]):
    """It outlasts a preemption, and sees each row once."""

    def __init__(self) -> None:
        self.results: deque[R | CompletionError] = deque()
        """The engine's thread appends, and the event loop pops."""
        self.ready = asyncio.Event()
        """Only the event loop touches it."""


class Generation(Task[Step]):
    def __init__(self, sampling: Sampling, sampler: Sampler) -> None:
        super().__init__()
        self._sampling = sampling
        self._sampler = sampler

    def take(self, chunk: Chunk[AnyTask], logits: Tensor) -> int | None:
        """Return the token to go on with, or None after a stop id."""
        picked = self._sampler.pick(logits[0].cpu().numpy())
        token = Token(picked)
        if (top_k := self._sampling.logprobs) is not None:
            if self._sampling.processed_logprobs:
                logits = torch.as_tensor(self._sampler.processed)[None]
            row = _logprobs(logits, [picked], top_k, self._sampling.logprob_token_ids)
            (_, logprob), *top = zip(*(column[0].tolist() for column in row), strict=True)
            token = Token(picked, logprob, tuple(top))
        masks = []
        if self._sampling.returns_mask and (left := self._sampler.processed) is not None:
            masks = [np.flatnonzero(left > -np.inf).astype(np.int32)]
        self.results.append(Step([token], chunk.sequence.cached, masks))
        return None if picked in self._sampling.stop_ids else picked


class Scoring(Task[Scores]):
    def __init__(self, top_k: int, last: int | None, starts: bytes) -> None:
        """`last` is the token after the sequence's own, or None for the greedy one."""
        super().__init__()
        self._top_k = top_k
        self._last = last
        self._starts = starts
        self._parts: list[Rows] = []

    def take(self, chunk: Chunk[AnyTask], logits: Tensor) -> None:
        sequence, _, end = chunk
        actual = sequence.ids[end - len(logits) + 1 : end + 1]
        if complete := end == len(sequence.ids):
            actual.append(int(logits[-1].argmax()) if self._last is None else self._last)
        ranks = _ranks(logits, actual)
        ids, logprobs = _logprobs(logits, actual, self._top_k)
        entropy_and_boundary = None
        if self._starts:  # By now the logits are logprobs.
            starts = word_starts(self._starts, logits.shape[1]).to(logits.device)
            entropy_and_boundary = entropy_columns(logits, starts).cpu().numpy()
        self._parts.append(Rows(ids, logprobs, ranks, entropy_and_boundary))
        if complete:
            self.results.append(Scores(Rows.join(self._parts), sequence.cached))


class NamedScoring(Task[NamedScores]):
    def __init__(self, named: NDArray[np.int64]) -> None:
        super().__init__()
        self._named = named
        self._logprobs = np.empty(named.shape, np.float32)
        self._done = 0

    def take(self, chunk: Chunk[AnyTask], logits: Tensor) -> None:
        rows = slice(self._done, self._done + len(logits))
        ids = torch.from_numpy(self._named[rows]).to(logits.device)
        self._logprobs[rows] = (
            torch.log_softmax(logits, -1, out=logits).gather(1, ids).cpu().numpy()
        )
        self._done = rows.stop
        if self._done == len(self._named):
            self.results.append(NamedScores(self._logprobs, chunk.sequence.cached))


def _logprobs(
    logits: Tensor, actual: list[int], top_k: int, named: Sequence[int] = ()
) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
    """Overwrites the logits, since a copy of them costs more than all the arithmetic."""
    ids = torch.tensor([[token, *named] for token in actual], device=logits.device)
    if top_k and not named:
        ids = torch.cat((ids, _likeliest(logits, top_k)), 1)
    values = torch.log_softmax(logits, -1, out=logits).gather(1, ids).cpu().numpy()
    if np.isnan(values).any():
        raise not_numbers()
    return ids.int().cpu().numpy(), np.maximum(values, FLOOR)


def _ranks(logits: Tensor, actual: list[int]) -> NDArray[np.int32]:
    # torch would first copy the comparisons into 64-bit integers, which is slow on a CPU.
    rows: Any = logits.numpy() if logits.is_cpu else logits
    count: Any = np.count_nonzero if logits.is_cpu else torch.count_nonzero
    above = [count(row > row[token]) for row, token in zip(rows, actual, strict=True)]
    return np.array(torch.tensor(above).add(1).tolist(), np.int32)


def _likeliest(logits: Tensor, top_k: int) -> Tensor:
    """The best k tokens lie in the best k blocks, and a maximum is far faster than a top k."""
    size, device = logits.shape[1], logits.device
    if size < _BLOCK * top_k:
        return _best(logits, top_k)
    starts = _BLOCK * _best(logits.unfold(1, _BLOCK, _BLOCK).amax(-1), top_k).sort().values
    blocks = (starts[:, :, None] + torch.arange(_BLOCK, device=device)).flatten(1)
    rest = torch.arange(size - size % _BLOCK, size, device=device).expand(len(logits), -1)
    ids = torch.cat((blocks, rest), 1)
    return ids.gather(1, _best(logits.gather(1, ids), top_k))


def _best(values: Tensor, count: int) -> Tensor:
    """Among equals the first leads, as in greedy sampling. 16-bit logits often tie."""
    if count == 1:
        return values.argmax(-1, keepdim=True)
    # As integers that sort as the floats do, with the position to break ties: topk beats a sort.
    bits = values.contiguous().view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long() * 2**32
    return (keys - torch.arange(values.shape[1], device=values.device)).topk(count).indices
