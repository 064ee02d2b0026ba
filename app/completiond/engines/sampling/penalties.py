"""Penalties on tokens that a sequence already holds."""

import math

import numpy as np
import torch
from torch import Tensor

from completiond.engines.sampling.batch import Batch
from completiond.engines.sampling.breakers import tokens_since_breaker
from completiond.engines.sampling.params import SamplerParams

_LOG_CEILING = math.log(1e30)
"""DRY's penalty stops growing here, well inside float32."""
_BAN = 1000.0
"""No temperature saves a token from this penalty, and a far larger one would upset vLLM's filters,
which search between a row's least and greatest finite logit."""
_MIXER = 0x5851F42D4C957F2D
"""A large odd number with no pattern in its bits."""


def repetition(batch: Batch) -> None:
    recent, within = batch.recent()
    # A token that is listed again is assigned the same value again, so it is penalised once.
    seen = torch.where(within, recent, recent[:, :1])
    penalty = batch.column((each.repetition_penalty for each in batch.params), np.float64)
    penalty = torch.where(_is_newline(batch, seen), 1, penalty)
    values = batch.logits.gather(1, seen)
    batch.logits.scatter_(1, seen, (values * torch.where(values > 0, 1 / penalty, penalty)).float())


def presence_and_frequency(batch: Batch) -> None:
    recent, within = batch.recent()
    generated = torch.where(within, recent, recent[:, :1])
    counts = torch.zeros_like(batch.logits).scatter_add_(1, generated, within.float())
    presence = batch.column(each.presence_penalty for each in batch.params)
    frequency = batch.column(each.frequency_penalty for each in batch.params)
    penalties = presence + frequency * counts.gather(1, generated)
    penalties.masked_fill_(_is_newline(batch, generated), 0)
    batch.logits.scatter_(1, generated, batch.logits.gather(1, generated) - penalties)


def _is_newline(batch: Batch, ids: Tensor) -> Tensor:
    return ids == batch.column((each.unpenalised_newline for each in batch.params), np.int64)


def dry(batch: Batch) -> None:
    """Either all rows have `dry_breaker_texts` or none has."""
    params = batch.params
    recent, within = batch.recent()
    breakers = batch.upload(batch.bitmaps(each.dry_breakers for each in params))
    breaks = (breakers.gather(1, recent >> 3) >> (recent & 7) & 1).bool()
    back, reach = batch.steps(recent.shape[1]), batch.column(batch.reaches, np.int64)
    if params[0].dry_breaker_texts:
        unbroken = tokens_since_breaker(batch, recent, within)
    else:
        unbroken = torch.where(breaks, back, reach).amin(1, keepdim=True)

    # The token `back` places from the end would extend a repeat of what stands before it.
    longest = min(max(map(_longest_that_matters, params)), recent.shape[1])
    repeats = _common_prefixes(recent, longest)
    repeats = repeats.minimum(reach - back - 1).minimum(unbroken)
    excess = repeats - batch.column((each.dry_allowed_length for each in params), np.int64)
    log_base = batch.column((math.log(each.dry_base) for each in params), np.float64)
    log_least = batch.column((math.log(each.dry_multiplier) for each in params), np.float64)
    amounts = (log_least + excess * log_base).clamp_(max=_LOG_CEILING).exp_().float()
    amounts *= within & ~breaks & (excess >= 0) & (repeats > 0)
    _subtract_greatest(batch.logits, recent, amounts)


def _subtract_greatest(logits: Tensor, ids: Tensor, amounts: Tensor) -> None:
    """Each id loses the greatest of its amounts, less what every possible token would lose."""
    penalties = torch.zeros_like(logits).scatter_reduce_(1, ids, amounts, "amax").gather(1, ids)
    values = logits.gather(1, ids)
    no_others = logits.scatter_(1, ids, -torch.inf).amax(1, keepdim=True).isneginf()
    possible = penalties.masked_fill(values.isneginf(), math.exp(_LOG_CEILING))
    penalties -= possible.amin(1, keepdim=True) * no_others
    logits.scatter_(1, ids, (values - penalties).masked_fill_(penalties > _BAN, -torch.inf))


def _longest_that_matters(params: SamplerParams) -> int:
    """The length of repeat beyond which the penalty grows no further."""
    if params.dry_base == 1:
        return max(params.dry_allowed_length, 1)
    growth = (_LOG_CEILING - math.log(params.dry_multiplier)) / math.log(params.dry_base)
    return params.dry_allowed_length + max(math.ceil(growth), 1)


def _common_prefixes(ids: Tensor, longest: int) -> Tensor:
    """For each place in a row, how far what follows it agrees with the row's start.

    It is a binary search over 64-bit hashes of spans of 1, 2, 4 and so on tokens, so a long loop
    costs what any text does. A result above `longest` may be cut.
    """
    spans = [2**level for level in range(longest.bit_length())]
    # The padding is no token's id, and is wide enough that not even a collision can run past it.
    hashes = [torch.nn.functional.pad(ids, (0, 2 * spans[-1]), value=2**31)]
    for span in spans[:-1]:
        joined = hashes[-1][:, span:].add(hashes[-1][:, :-span], alpha=_MIXER)
        hashes.append(joined.bitwise_xor_(joined >> 29))
    starts, lengths = torch.arange(1, ids.shape[1] + 1, device=ids.device), torch.zeros_like(ids)
    for span, level in zip(spans[::-1], hashes[::-1], strict=True):
        lengths.add_(level.gather(1, starts + lengths) == level.gather(1, lengths), alpha=span)
    return lengths
