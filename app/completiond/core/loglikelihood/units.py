"""A sum of logprobs in the units that people report."""

import math

_LARGEST_EXPONENT = 700
"""JSON has no infinity, so a perplexity stops at e to this power."""


def bits(logprob: float) -> float:
    return -logprob / math.log(2)


def perplexity(logprob: float, tokens: int) -> float:
    return math.exp(min(-logprob / tokens, _LARGEST_EXPONENT))
