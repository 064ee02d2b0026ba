"""Choose a data-parallel rank. vLLM's own routing ignores prefixes, and each rank has its cache."""

from collections.abc import Sequence

_PREFIX = 32
"""Prompts that agree on this many leading tokens prefer the same rank."""
_SLACK = 4
"""How far a rank may be ahead of the idlest one, beside a quarter of that one's load."""


def choose_rank(ids: list[int], loads: Sequence[int]) -> int:
    idlest = min(range(len(loads)), key=loads.__getitem__)
    if len(ids) <= _PREFIX:
        return idlest
    # A hot prefix spills over in a fixed order, so it warms no more caches than it needs.
    home = hash(tuple(ids[:_PREFIX]))
    limit = loads[idlest] * 1.25 + _SLACK
    ranks = ((home + step) % len(loads) for step in range(len(loads)))
    return next(rank for rank in ranks if loads[rank] < limit)
