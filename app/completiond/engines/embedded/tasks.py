"""What becomes of a sequence's logits: a sampled token, or scores."""

import asyncio
from collections import deque
from typing import Generic, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from completiond.core.errors import CompletionError
from completiond.core.events import FLOOR, Token
from completiond.core.plan import Sampling
from completiond.engines.base import Rows, Scores, Step, not_numbers
from completiond.engines.embedded.sampler import Sampler
from completiond.engines.embedded.scheduler import Chunk

R = TypeVar("R")
AnyTask: TypeAlias = "Generation | Scoring"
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
        if self._sampling.logprobs is not None:
            (token,) = _rows(logits, [picked], self._sampling.logprobs).tokens()
        self.results.append(Step([token], chunk.sequence.cached))
        return None if picked in self._sampling.stop_ids else picked


class Scoring(Task[Scores]):
    def __init__(self, top_k: int, last: int | None) -> None:
        """`last` is the token after the sequence's own, or None for the greedy one."""
        super().__init__()
        self._top_k = top_k
        self._last = last
        self._parts: list[Rows] = []

    def take(self, chunk: Chunk[AnyTask], logits: Tensor) -> None:
        sequence, _, end = chunk
        actual = sequence.ids[end - len(logits) + 1 : end + 1]
        if complete := end == len(sequence.ids):
            actual.append(int(logits[-1].argmax()) if self._last is None else self._last)
        self._parts.append(_rows(logits, actual, self._top_k))
        if complete:
            self.results.append(Scores(Rows.join(self._parts), sequence.cached))


def _rows(logits: Tensor, actual: list[int], top_k: int) -> Rows:
    """Overwrites the logits, since a copy of them costs more than all the arithmetic."""
    ids = torch.tensor(actual, device=logits.device)[:, None]
    if top_k:
        ids = torch.cat((ids, _likeliest(logits, top_k)), 1)
    values = torch.log_softmax(logits, -1, out=logits).gather(1, ids).cpu().numpy()
    if np.isnan(values).any():
        raise not_numbers()
    return Rows(ids.int().cpu().numpy(), np.maximum(values, FLOOR))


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
    return values.argsort(stable=True, descending=True)[:, :count]
