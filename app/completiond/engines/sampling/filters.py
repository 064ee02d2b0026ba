"""Filters, which drop tokens and leave the others' logits as they are. Each leaves a token.

Tokens that tie are kept or dropped together.
"""

import math
from random import Random

import numpy as np
import torch
from torch import Tensor

from completiond.engines.sampling.batch import Batch, Row


def top_n_sigma(batch: Batch) -> None:
    """The standard deviation is that of the tokens which are still possible."""
    below = _below_best(batch)
    possible = below.isfinite()
    finite, count = below.where(possible, 0).double(), possible.sum(1, keepdim=True)
    variance = _total(finite.square()) / count - (_total(finite) / count).square()
    n = batch.column((each.top_n_sigma for each in batch.params), np.float64)
    batch.drop(below < (-n * variance.clamp_(min=0).sqrt_()).float())


def min_p(batch: Batch) -> None:
    floors = (math.log(each.min_p) * each.filter_temperature for each in batch.params)
    batch.drop(_below_best(batch) < batch.column(floors))


def top_k(batch: Batch) -> None:
    places = [min(each.top_k, batch.logits.shape[1]) - 1 for each in batch.params]
    best = batch.logits.topk(max(places) + 1).values
    batch.drop(batch.logits < best.gather(1, batch.column(places, np.int64)))


def top_p(batch: Batch) -> None:
    masses = [each.top_p for each in batch.params]
    batch.drop(_beyond(batch, -batch.logits, _tempered(batch).softmax(1), masses))


def typical(batch: Batch) -> None:
    tempered = _tempered(batch)
    logprobs, probabilities = tempered.log_softmax(1), tempered.softmax(1)
    entropy = -_total((logprobs * probabilities).nan_to_num_()).float()
    masses = [each.typical_p for each in batch.params]
    batch.drop(_beyond(batch, (logprobs + entropy).abs_(), probabilities, masses))


def xtc_acts(row: Row) -> bool:
    """The coin depends on nothing but the seed and the position, so every rank tosses alike."""
    chance = row.params.xtc_probability
    return chance > 0 and Random(f"{row.params.seed}/{row.length}").random() < chance


def xtc(batch: Batch) -> None:
    params = batch.params
    above = _tempered(batch).softmax(1) > batch.column(each.xtc_threshold for each in params)
    least = batch.logits.where(above, torch.inf).amin(1, keepdim=True)
    droppable = batch.unpacked(~batch.bitmaps(each.xtc_kept for each in params))
    batch.drop((batch.logits > least) & droppable)


def _below_best(batch: Batch) -> Tensor:
    return batch.logits - batch.logits.amax(1, keepdim=True)


def _tempered(batch: Batch) -> Tensor:
    return _below_best(batch) / batch.column(each.filter_temperature for each in batch.params)


def _beyond(batch: Batch, keys: Tensor, probabilities: Tensor, masses: list[float]) -> Tensor:
    """The tokens that are not needed to reach a mass, when they are taken by rising key."""
    # On a CPU, numpy sorts several times as fast.
    order = torch.from_numpy(keys.numpy().argsort(1)) if keys.is_cpu else keys.argsort(1)
    reached = probabilities.gather(1, order).cumsum(1, dtype=torch.float64)
    last = (reached < batch.column(masses, np.float64) * reached[:, -1:]).sum(1, keepdim=True)
    return keys > keys.gather(1, order.gather(1, last))


def _total(values: Tensor) -> Tensor:
    """On a CPU, `sum` shares a row among threads, so its rounding depends on their number."""
    if values.is_cpu:
        return values.cumsum(1, dtype=torch.float64)[:, -1:]
    return values.sum(1, keepdim=True, dtype=torch.float64)
