"""The KL divergence at each position of a text, and small summaries of it."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
_BIN = 0.004
"""The width of a histogram's bin, in the logarithm. A quantile is right to within half of it."""
_LEAST = 1e-9
"""Less than this is rounding, and counts as nothing in a histogram."""
_PASSAGE = 24
_PASSAGES = 5


def divergence(reference: Floats, candidate: Floats) -> tuple[Floats, int]:
    """From rows of logprobs: each row's divergence, and how many have the same likeliest token."""
    shared = min(reference.shape[1], candidate.shape[1])
    kl = np.empty(len(reference))
    for at, (own, other) in enumerate(zip(reference, candidate, strict=True)):  # Rows fit a cache.
        p, q = np.exp(own[:shared]), np.exp(other)
        # q - p sums to nothing, but it cancels the rounding of each softmax, and makes every term
        # positive. Ids that only the reference has are padding.
        terms = p * (own[:shared] - other[:shared]) + (q[:shared] - p)
        kl[at] = terms.sum() + q[shared:].sum()
    return kl.clip(0), int((reference.argmax(1) == candidate.argmax(1)).sum())


def histogram(kl: Floats) -> dict[str, int]:
    bins = np.rint(np.log(kl.clip(_LEAST) / _LEAST) / _BIN).astype(int)
    return Counter(map(str, bins.tolist()))


def quantile(counts: Mapping[str, int], share: float) -> float:
    """Between two values it interpolates, as numpy does."""
    bins = sorted(map(int, counts))
    ends = np.cumsum([counts[str(each)] for each in bins])
    rank = share * (ends[-1] - 1)
    around = (bins[np.searchsorted(ends, at(rank), "right")] for at in (math.floor, math.ceil))
    low, high = (_LEAST * math.exp(each * _BIN) if each else 0 for each in around)
    return float(low + (high - low) * (rank % 1))


def worst_passages(kl: Floats) -> list[slice]:
    starts = range(0, len(kl), _PASSAGE)
    worst = np.argsort(-np.add.reduceat(kl, starts), kind="stable")[:_PASSAGES]
    return [slice(starts[at], starts[at] + _PASSAGE) for at in worst]
