"""The tokens of one of vLLM's outputs, which holds several if steps outran its reader."""

import math
from collections.abc import Sequence
from typing import Any

from completiond.core.events import FLOOR, Token
from completiond.core.plan import Sampling
from completiond.engines.base import not_numbers


def sampled_tokens(output: Any, sampling: Sampling) -> list[Token]:
    """`output` is a `CompletionOutput` with flat logprobs."""
    top_k = sampling.logprobs
    tokens = (
        list(map(Token, output.token_ids))
        if top_k is None
        else _rows(output.logprobs, top_k, sampling.logprob_token_ids)
    )
    if tokens and output.finish_reason == "stop":
        tokens[-1] = tokens[-1]._replace(ends=True)
    return tokens


def _rows(flat: Any, top_k: int, named: Sequence[int]) -> list[Token]:
    """A row is the sampled token, and then the named tokens or else the top k."""
    ids, logprobs = flat.token_ids[:], flat.logprobs[:]  # From 0.35 on, these are slow views.
    if not sum(logprobs) > FLOOR:
        if any(map(math.isnan, logprobs)):
            raise not_numbers()
        logprobs = [max(value, FLOOR) for value in logprobs]
    tokens = []
    for at, end in zip(flat.start_indices, flat.end_indices, strict=True):
        top = list(zip(ids[at + 1 : end], logprobs[at + 1 : end], strict=True))
        if named:
            row = dict([(ids[at], logprobs[at]), *top])
            top = [(token, row[token]) for token in named]
        elif len(top) < top_k:
            # Before 0.35, merged rows pass through a dict, which keeps the sampled token once.
            top.insert(flat.ranks[at] - 1, (ids[at], logprobs[at]))
        tokens.append(Token(ids[at], logprobs[at], top))
    return tokens
