"""Carry out a schedule: one forward pass, and each sequence's logits to its task."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from completiond.core.errors import CompletionError
from completiond.core.events import FLOOR, Token
from completiond.core.plan import Sampling
from completiond.engines.base import Rows, Scores, Step, not_numbers
from completiond.engines.embedded.layout import Span
from completiond.engines.embedded.model import Model
from completiond.engines.embedded.sampler import Sampler
from completiond.engines.embedded.scheduler import Chunk, Sequence

Result = Step | Scores | CompletionError
_BLOCK = 128


@dataclass
class Generation:
    sampling: Sampling
    sampler: Sampler

    def take(self, sequence: Sequence, logits: Tensor) -> Step:
        picked = self.sampler.pick(logits[0].cpu().numpy())
        token = Token(picked)
        if self.sampling.logprobs is not None:
            (token,) = _rows(logits, [picked], self.sampling.logprobs).tokens()
        sequence.ids.append(picked)
        if picked in self.sampling.stop_ids or len(sequence.ids) > sequence.capacity:
            sequence.ended = True
        return Step([token], sequence.cached)


@dataclass
class Scoring:
    top_k: int
    last: int | None
    """The token after the sequence's own, or None for the greedy one."""
    parts: list[Rows] = field(default_factory=list)

    def take(self, sequence: Sequence, logits: Tensor) -> Scores | None:
        actual = sequence.ids[sequence.computed - len(logits) + 1 : sequence.computed + 1]
        if not sequence.remaining:
            actual.append(int(logits[-1].argmax()) if self.last is None else self.last)
        self.parts.append(_rows(logits, actual, self.top_k))
        if sequence.remaining:
            return None
        sequence.ended = True
        return Scores(Rows.join(self.parts), sequence.cached)


def run(model: Model, chunks: list[Chunk]) -> list[tuple[Sequence, Result]]:
    ids: list[int] = []
    rows: list[int] = []
    counts = []
    for sequence, start, end in chunks:
        ids += sequence.ids[start:end]
        counts.append(max(0, end - max(start, sequence.first_row - 1)))
        rows += range(len(ids) - counts[-1], len(ids))
    spans = [Span(sequence.slots, start, end) for sequence, start, end in chunks]
    try:
        logits = model.forward(ids, spans, rows)
    except FloatingPointError:
        # A mask cannot hide a NaN, so find whose it is, and keep it out of the prefix cache.
        if len(chunks) > 1:
            return [result for chunk in chunks for result in run(model, [chunk])]
        chunks[0].sequence.ended = True
        return [(chunks[0].sequence, not_numbers())]

    results: list[tuple[Sequence, Result]] = []
    for (sequence, _, end), own in zip(chunks, logits.split_with_sizes(counts), strict=True):
        sequence.computed = end
        try:
            if len(own) and (result := sequence.task.take(sequence, own)):
                results.append((sequence, result))
        except CompletionError as error:
            sequence.ended = True
            results.append((sequence, error))
    return results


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
