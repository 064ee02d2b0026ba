"""Lists of tokens in compact forms, which are made once for all the sequences of a request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")
R = TypeVar("R")


@dataclass(eq=False)
class _ByIdentity(Generic[T]):
    """Hashing a list as long as the vocabulary would cost nearly as much as converting it."""

    value: T

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.value is self.value


def _cached(convert: Callable[[T], R]) -> Callable[[T], R]:
    @lru_cache(maxsize=16)
    def converted(key: _ByIdentity[T]) -> R:
        return convert(key.value)

    return lambda value: converted(_ByIdentity(value))


def bitmap(ids: Sequence[int]) -> bytes:
    return np.packbits(np.bincount(np.asarray(ids, np.int64)) > 0, bitorder="little").tobytes()


def holds(bits: bytes, token: int) -> bool:
    return token // 8 < len(bits) and bool(bits[token // 8] >> token % 8 & 1)


class BadWords(NamedTuple):
    single: bytes
    """A bitmap of the words of one token. The other fields are for the longer ones."""
    sizes: bytes
    ids: bytes
    starts: Mapping[int, list[list[int]]]
    """For a last token, what stands before it in each word that it ends."""


def _bad_words(words: Sequence[Sequence[int]]) -> BadWords:
    longer = [word for word in words if len(word) > 1]
    starts: dict[int, list[list[int]]] = {}
    for *start, last in longer:
        starts.setdefault(last, []).append(start)
    return BadWords(
        bitmap([word[0] for word in words if len(word) == 1]),
        np.array([len(word) for word in longer], np.int32).tobytes(),
        np.array([token for word in longer for token in word[::-1]], np.int32).tobytes(),
        starts,
    )


cached_bitmap = _cached(bitmap)
cached_bad_words = _cached(_bad_words)
