"""Penalties on tokens that a sequence already holds."""

import math

import numpy as np
import torch
from torch import Tensor

from completiond.engines.sampling.batch import Batch
from completiond.engines.sampling.recipe import Recipe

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
    penalty = batch.column((recipe.repetition_penalty for recipe in batch.recipes), np.float64)
    values = batch.logits.gather(1, seen)
    batch.logits.scatter_(1, seen, (values * torch.where(values > 0, 1 / penalty, penalty)).float())


def presence_and_frequency(batch: Batch) -> None:
    recent, within = batch.recent()
    generated = torch.where(within, recent, recent[:, :1])
    counts = torch.zeros_like(batch.logits).scatter_add_(1, generated, within.float())
    presence = batch.column(recipe.presence_penalty for recipe in batch.recipes)
    frequency = batch.column(recipe.frequency_penalty for recipe in batch.recipes)
    penalties = presence + frequency * counts.gather(1, generated)
    batch.logits.scatter_(1, generated, batch.logits.gather(1, generated) - penalties)


def dry(batch: Batch) -> None:
    logits, recipes = batch.logits, batch.recipes
    recent, within = batch.recent()
    breakers = batch.upload(batch.bitmaps(recipe.dry_breakers for recipe in recipes))
    breaks = (breakers.gather(1, recent >> 3) >> (recent & 7) & 1).bool()
    back, reach = batch.steps(recent.shape[1]), batch.column(batch.reaches, np.int64)
    unbroken = torch.where(breaks, back, reach).amin(1, keepdim=True)

    # The token `back` places from the end would extend a repeat of what stands before it.
    longest = min(max(map(_longest_that_matters, recipes)), recent.shape[1])
    repeats = _common_prefixes(recent, longest).roll(-1, 1)
    repeats = repeats.minimum(reach - back - 1).minimum(unbroken)
    excess = repeats - batch.column((recipe.dry_allowed_length for recipe in recipes), np.int64)
    log_base = batch.column((math.log(recipe.dry_base) for recipe in recipes), np.float64)
    log_least = batch.column((math.log(recipe.dry_multiplier) for recipe in recipes), np.float64)
    amounts = (log_least + excess * log_base).clamp_(max=_LOG_CEILING).exp_().float()
    amounts *= within & ~breaks & (excess >= 0) & (repeats > 0)

    penalties = torch.zeros_like(logits).scatter_reduce_(1, recent, amounts, "amax")
    # Only differences count. If every possible token is penalised, the least so stay as they are.
    ceiling = math.exp(_LOG_CEILING)
    penalties -= penalties.masked_fill(logits.isneginf(), ceiling).amin(1, keepdim=True)
    logits -= penalties
    batch.drop(penalties > _BAN)


def _longest_that_matters(recipe: Recipe) -> int:
    """The length of repeat beyond which the penalty grows no further."""
    if recipe.dry_base == 1:
        return max(recipe.dry_allowed_length, 1)
    growth = (_LOG_CEILING - math.log(recipe.dry_multiplier)) / math.log(recipe.dry_base)
    return recipe.dry_allowed_length + max(math.ceil(growth), 1)


def _common_prefixes(ids: Tensor, longest: int) -> Tensor:
    """For each place in a row, how far the row from there on agrees with the row from its start.

    It is a binary search over 64-bit hashes of spans of 1, 2, 4 and so on tokens, so a long loop
    costs what any text does. A result may be cut at `longest`, or run on past the row's end.
    """
    hashes, last = [ids], ids.shape[1] - 1
    for level in range(longest.bit_length() - 1):
        joined = hashes[-1].roll(-(2**level), 1).add_(hashes[-1], alpha=_MIXER)
        hashes.append(joined.bitwise_xor_(joined >> 29))
    places, lengths = torch.arange(last + 1, device=ids.device), torch.zeros_like(ids)
    for level, spans in reversed(list(enumerate(hashes))):
        here = spans.gather(1, (places + lengths).clamp_(max=last))
        lengths.add_(here == spans.gather(1, lengths), alpha=2**level).clamp_(max=last)
    return lengths
