"""Tokens that a request forbids outright."""

import numpy as np
import torch
from torch import Tensor

from completiond.engines.sampling.batch import Batch, Row


def has_masks(row: Row) -> bool:
    params = row.params
    first = not row.picked and (params.first_allowed or params.first_banned)
    return bool(first or params.allowed or params.banned or params.bad_word_sizes)


def mask_reach(row: Row) -> int:
    longest = int(np.frombuffer(row.params.bad_word_sizes, np.int32).max(initial=1))
    return min(longest - 1, row.generated)


def mask(batch: Batch) -> None:
    """Where no token is left, one forbidden token takes their place, for a `Guard` to find.

    vLLM's processors cannot fail a single sequence, and its samplers need a token to pick.
    """
    logits, params = batch.logits, batch.params
    everything = b"\xff" * (logits.shape[1] // 8 + 1)
    first = [None if row.picked else row.params for row in batch.rows]
    allowed = (
        batch.bitmaps(each.allowed or everything for each in params)
        & ~batch.bitmaps(each.banned for each in params)
        & batch.bitmaps((each and each.first_allowed) or everything for each in first)
        & ~batch.bitmaps(each.first_banned if each else b"" for each in first)
    )
    forbidden = batch.unpacked(~allowed)
    if any(batch.reaches):
        forbidden |= _ends_of_bad_words(batch)
    batch.drop(forbidden)
    any_forbidden, token = forbidden.max(1, keepdim=True)
    stuck = any_forbidden & logits.amax(1, keepdim=True).isneginf()
    logits.scatter_(1, token, logits.gather(1, token).masked_fill_(stuck, 0))


def _ends_of_bad_words(batch: Batch) -> Tensor:
    """All rows' words are matched at once, as one flat list of their tokens."""
    params, vocabulary = batch.params, batch.logits.shape[1]
    sizes = np.frombuffer(b"".join(each.bad_word_sizes for each in params), np.int32)
    ids = np.frombuffer(b"".join(each.bad_word_ids for each in params), np.int32)
    rows = np.arange(len(params)).repeat([len(each.bad_word_sizes) // 4 for each in params])
    starts = sizes.cumsum() - sizes
    possible = (sizes - 1 <= np.array(batch.reaches)[rows]) & (ids[starts] < vocabulary)
    words = np.arange(len(sizes)).repeat(sizes)
    back = np.arange(len(ids)) - starts[words] - 1
    compared = possible[words] & (back >= 0)
    word, row, place, wanted = batch.upload(np.stack((words, rows[words], back, ids))[:, compared])

    recent, _ = batch.recent()
    misses = batch.upload((~possible).astype(np.int64))
    misses.index_add_(0, word, (recent[row, place] != wanted).long())
    # A word that does not match marks a spare cell after the last row.
    spare = batch.logits.numel()
    cells = batch.upload(rows * vocabulary + ids[starts]).masked_fill_(misses > 0, spare)
    ends = batch.logits.new_zeros(spare + 1, dtype=torch.bool).index_fill_(0, cells, True)
    return ends[:spare].view_as(batch.logits)
