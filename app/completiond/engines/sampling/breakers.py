"""Finds DRY's breakers in the bytes of a sequence's last tokens, however those split them."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from completiond.core.tokens.vocabulary import SEPARATOR
from completiond.engines.sampling.batch import Batch, Upload

_SEARCHED = 1024
"""In bytes. A repeat that is longer than this has long had the greatest penalty."""


def tokens_since_breaker(batch: Batch, recent: Tensor, within: Tensor) -> Tensor:
    """For each row, how many tokens follow the last in which a breaker ends, or else its reach."""
    lists = [each.dry_breaker_texts.split(SEPARATOR) for each in batch.params]
    breakers = [text for texts in lists for text in texts]
    sizes = list(map(len, breakers))
    text, owners = _last_bytes(batch, recent, within, _SEARCHED + max(sizes) - 1)

    # All rows' breakers are matched at once, as one flat list of their bytes, newest first.
    rows = np.arange(len(lists)).repeat(list(map(len, lists)))
    numbers = np.arange(len(breakers)).repeat(sizes)
    places = np.concatenate([np.arange(size)[::-1] for size in sizes])
    number, row, place = batch.upload(np.stack((numbers, rows[numbers], places)))
    wanted = batch.upload(np.frombuffer(bytearray().join(breakers), np.uint8))
    differs = text.unfold(1, _SEARCHED, 1)[row, place] != wanted[:, None]
    misses = text.new_zeros(len(breakers), _SEARCHED).index_add_(0, number, differs.byte())

    found, at = (misses == 0).max(1)
    row, reach = batch.upload(rows), batch.column(batch.reaches, np.int64)[:, 0]
    since = torch.where(found, owners[row, at], reach[row])
    return reach.scatter_reduce(0, row, since, "amin")[:, None]


def _last_bytes(batch: Batch, recent: Tensor, within: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's last `count` bytes, newest first, and the place in `recent` of each byte's token.

    A short row is padded with separators.
    """
    data, starts, sizes = _table(batch.params[0].token_bytes, batch.upload)
    ids = recent[:, :count]
    ends = sizes[ids].where(within[:, :count], 0).cumsum(1)
    back = batch.steps(count).repeat(len(ids), 1)
    owners = torch.searchsorted(ends, back, right=True).clamp_(max=ids.shape[1] - 1)
    inside = ends.gather(1, owners) - 1 - back
    return data[torch.where(inside < 0, -1, starts[ids].gather(1, owners) + inside)], owners


@lru_cache(maxsize=1)
def _table(token_bytes: bytes, upload: Upload) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes of all tokens, and each token's start and size in them."""
    data = np.frombuffer(bytearray(token_bytes), np.uint8)
    ends = np.flatnonzero(data == ord(SEPARATOR))
    sizes = np.diff(ends, prepend=-1) - 1
    return upload(data), upload(ends - sizes), upload(sizes)
