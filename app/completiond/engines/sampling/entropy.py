"""Entropy and word-boundary mass, computed where the logits are so that those need not move."""

import numpy as np
import torch
from torch import Tensor

from completiond.core.choices.events import FLOOR

_MOST_LOGITS = 2**20
"""Logits in one slice. A small slice fits a CPU's cache, and the GPU memory that vLLM leaves."""


def word_starts(bitmap: bytes, size: int) -> Tensor:
    """From `ScoreRequest.word_starts`, 1 for each of those tokens and 0 for the others."""
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=size, bitorder="little")
    return torch.from_numpy(bits).float()


def entropy_columns(logprobs: Tensor, starts: Tensor) -> Tensor:
    """For each row, its entropy and the logprob of all `word_starts` together."""
    parts = []
    for rows in logprobs.split(max(_MOST_LOGITS // logprobs.shape[1], 1)):
        shares = rows.exp()
        boundary = _total(shares * starts)
        entropy = -_total(shares.mul_(rows).nan_to_num_())  # An impossible token adds nothing.
        parts.append(torch.stack((entropy.abs(), boundary.log().clamp(FLOOR, 0)), 1))
    return torch.cat(parts)


def _total(values: Tensor) -> Tensor:
    """On a CPU, torch shares a lone row among threads, so its sum would depend on the batch."""
    return torch.from_numpy(values.numpy().sum(1)) if values.is_cpu else values.sum(1)
