"""What a sampler works on.

Parameters and lengths are known on the host, and values only ever go from there to the device.
A sampler must not read a tensor, or make one whose shape depends on values: either waits for a GPU.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from completiond.engines.sampling.params import SamplerParams

Upload = Callable[[NDArray[Any]], Tensor]
"""Copies an array to the logits' device, without waiting for it."""


class Row(NamedTuple):
    """A sequence at one step."""

    place: int
    """Its row among the logits."""
    params: SamplerParams
    length: int
    picked: int
    """How many of its tokens were picked since it began or resumed."""

    @property
    def generated(self) -> int:
        return self.picked + self.params.resumed

    def within(self, tokens: int) -> int:
        """How many tokens a range covers. A range of 0 covers all."""
        return min(tokens or self.length, self.length)


class History(Protocol):
    def __call__(self, rows: Sequence[Row], width: int) -> Tensor:
        """The last `width` ids of each row, newest first. A short row is padded with any ids."""


class HostTokens:
    """A sequence's ids, for an engine that appends to a list on the host."""

    def __init__(self, prompt: Sequence[int], picked: list[int]) -> None:
        self._ids = np.array(prompt, np.int64)
        self._prompt_length = len(prompt)
        self._picked = picked

    def row(self, place: int, params: SamplerParams) -> Row:
        return Row(place, params, self._prompt_length + len(self._picked), len(self._picked))

    def newest_first(self) -> NDArray[np.int64]:
        new = self._picked[len(self._ids) - self._prompt_length :]
        self._ids = np.concatenate((self._ids, np.array(new, np.int64)))
        return self._ids[::-1]


def host_history(tokens: Mapping[int, HostTokens], upload: Upload) -> History:
    def history(rows: Sequence[Row], width: int) -> Tensor:
        ids = np.zeros((len(rows), width), np.int64)
        for padded, row in zip(ids, rows, strict=True):
            padded[: row.length] = tokens[row.place].newest_first()[:width]
        return upload(ids)

    return history


@dataclass(frozen=True)
class Batch:
    logits: Tensor
    """Float32, with a row for each of `rows`. Samplers change it in place."""
    rows: Sequence[Row]
    reaches: Sequence[int]
    """How many of each row's last tokens the sampler asked for."""
    history: History
    upload: Upload

    @property
    def params(self) -> list[SamplerParams]:
        return [row.params for row in self.rows]

    def column(self, values: Iterable[float], dtype: type = np.float32) -> Tensor:
        return self.upload(np.array(list(values), dtype)[:, None])

    def steps(self, count: int) -> Tensor:
        return torch.arange(count, device=self.logits.device)

    def recent(self) -> tuple[Tensor, Tensor]:
        """Each row's last ids, newest first, and where those are within its reach."""
        width = max(self.reaches)
        within = self.steps(width) < self.column(self.reaches, np.int64)
        return self.history(self.rows, width), within

    def bitmaps(self, sets: Iterable[bytes]) -> NDArray[np.uint8]:
        """On the host, each as wide as the vocabulary."""
        size = (self.logits.shape[1] + 7) // 8
        joined = bytearray().join(each[:size].ljust(size, b"\0") for each in sets)
        return np.frombuffer(joined, np.uint8).reshape(-1, size)

    def unpacked(self, bitmaps: NDArray[np.uint8]) -> Tensor:
        """Booleans in the shape of the logits."""
        bits = self.upload(bitmaps)[:, :, None] & (1 << self.steps(8)).byte()
        return bits.flatten(1)[:, : self.logits.shape[1]].bool()

    def drop(self, tokens: Tensor) -> None:
        self.logits.masked_fill_(tokens, -torch.inf)
