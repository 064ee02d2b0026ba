"""Which of a request's sampling fields the shared samplers apply, and which its engine does."""

from dataclasses import replace
from typing import NamedTuple

from completiond.core.planning.plan import Opening, Sampling
from completiond.core.planning.seeds import draw_seed
from completiond.core.tokens.vocabulary import SEPARATOR
from completiond.engines.sampling.token_sets import bitmap, cached_bad_words, cached_bitmap

_HOTTEST = 2.0
"""vLLM refuses a higher temperature."""


class SamplerParams(NamedTuple):
    """One sequence's parameters, in types that vLLM can send to its workers. The defaults are off.

    A set of tokens is a bitmap, which stays small even if it holds the whole vocabulary.
    """

    resumed: int = 0
    allowed: bytes = b""
    banned: bytes = b""
    first_allowed: bytes = b""
    first_banned: bytes = b""
    bad_word_sizes: bytes = b""
    """For each word of several tokens, how many. This and the next are arrays of int32."""
    bad_word_ids: bytes = b""
    """Those words one after another, each from its last token to its first."""

    repetition_penalty: float = 1.0
    repetition_range: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    unpenalised_newline: int = -1
    dry_multiplier: float = 0.0
    dry_base: float = 1.0
    dry_allowed_length: int = 0
    dry_range: int = 0
    dry_breakers: bytes = b""
    dry_breaker_texts: bytes = b""
    """With separators between them."""
    token_bytes: bytes = b""

    filter_temperature: float = 1.0
    """The filters judge probabilities at this temperature, but leave the logits unscaled."""
    top_n_sigma: float = 0.0
    min_p: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.0
    xtc_kept: bytes = b""
    seed: int = 0
    temperature: float = 1.0


def needs(sampling: Sampling, opening: Opening) -> list[str]:
    """The request's fields that call for the shared samplers."""
    ranged = sampling.repetition_penalty_range and sampling.repetition_penalty != 1
    fields = {
        "token_healing": len(opening.allowed),
        "banned_strings": len(opening.banned) or opening.resumed,
        "dry_multiplier": sampling.dry and sampling.dry.multiplier,
        "repetition_penalty_range": ranged,
        "penalize_nl": sampling.unpenalised_newline is not None,
        **_filters(sampling),
        "temperature": sampling.temperature > _HOTTEST,
        "allowed_token_ids": len(sampling.allowed_token_ids),
        "bad_words": len(sampling.bad_words),
    }
    return [field for field, used in fields.items() if used]


def split(
    sampling: Sampling, opening: Opening, seed: int | None, *, only_draws: bool = False
) -> tuple[SamplerParams | None, Sampling]:
    """The shared samplers' part, if they have one, and what the engine then has left to apply.

    An engine that `only_draws` has biases, temperature and top-p, but no penalty or other filter.
    """
    floors = only_draws and sampling.temperature and (sampling.min_p or sampling.top_k)
    penalties = sampling.presence_penalty, sampling.frequency_penalty, sampling.repetition_penalty
    if not (floors or (only_draws and penalties != (0, 0, 1)) or needs(sampling, opening)):
        return None, sampling
    words = cached_bad_words(sampling.bad_words)
    # The penalties always come along, so that their order against DRY is not up to the engine.
    params = SamplerParams(
        resumed=opening.resumed,
        allowed=cached_bitmap(sampling.allowed_token_ids),
        banned=words.single,
        first_allowed=bitmap(opening.allowed),
        first_banned=bitmap(opening.banned),
        bad_word_sizes=words.sizes,
        bad_word_ids=words.ids,
        repetition_penalty=sampling.repetition_penalty,
        repetition_range=sampling.repetition_penalty_range,
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        unpenalised_newline=-1
        if sampling.unpenalised_newline is None
        else sampling.unpenalised_newline,
    )
    rest = replace(sampling, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0)
    if dry := sampling.dry:
        params = params._replace(
            dry_multiplier=dry.multiplier,
            dry_base=dry.base,
            dry_allowed_length=dry.allowed_length,
            dry_range=dry.range,
            dry_breakers=cached_bitmap(dry.breakers),
            dry_breaker_texts=SEPARATOR.join(dry.breaker_texts),
            token_bytes=dry.token_bytes,
        )
    if any(_filters(sampling).values()):
        params = _with_filters(params, sampling, seed)
        rest = replace(rest, min_p=0.0, top_k=0, top_p=1.0)
    elif floors:
        params = _with_filters(params, sampling, seed)._replace(top_p=1.0)
        rest = replace(rest, min_p=0.0, top_k=0)
    if sampling.temperature > _HOTTEST:
        params = params._replace(temperature=sampling.temperature)
        rest = replace(rest, temperature=1.0)
    return params, rest


def _filters(sampling: Sampling) -> dict[str, bool]:
    """Whether each field is in use that an engine's own filters cannot follow. Greedy has none."""
    if not sampling.temperature:
        return {}
    narrowed = bool(sampling.min_p) or sampling.top_p < 1
    return {
        "top_n_sigma": sampling.top_n_sigma > 0,
        "typical_p": sampling.typical_p < 1,
        "xtc_probability": bool(sampling.xtc and sampling.xtc.probability),
        "temperature_last": sampling.temperature_last and sampling.temperature != 1 and narrowed,
    }


def _with_filters(params: SamplerParams, sampling: Sampling, seed: int | None) -> SamplerParams:
    if xtc := sampling.xtc:
        params = params._replace(
            xtc_probability=xtc.probability,
            xtc_threshold=xtc.threshold,
            xtc_kept=bitmap(xtc.kept),
            seed=draw_seed() if seed is None else seed,
        )
    return params._replace(
        filter_temperature=1.0 if sampling.temperature_last else sampling.temperature,
        top_n_sigma=sampling.top_n_sigma,
        min_p=sampling.min_p,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        typical_p=sampling.typical_p,
    )
