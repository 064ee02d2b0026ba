"""What `score` and `compare` both need of a document."""

from collections.abc import Mapping
from typing import Any

from completiond.batch.sending.fleet import Fleet
from completiond.core.loglikelihood.units import bits

_MARGIN = 64
"""Cutting a text can change its last tokens, but not those that lie so many before the cut."""


async def first_tokens(fleet: Fleet, text: str, count: int | None) -> list[int]:
    """With no BOS added. Only as much of a long text is tokenized as that takes."""
    size = 6 * (count + _MARGIN) if count else len(text)
    while True:
        reply = await fleet.call("/tokenize", prompt=text[:size], add_special_tokens=False)
        ids: list[int] = reply["tokens"]
        if size >= len(text) or len(ids) >= (count or 0) + _MARGIN:
            return ids[:count]
        size *= 2


def scored_bytes(row: Mapping[str, Any]) -> int:
    """Of a row of /v1/loglikelihood. They include any overlap, which only the server knows."""
    size: float = bits(row["logprob"]) / (row["bits_per_byte"] or 1)
    return round(size)
