"""The quantized formats of GGUF that the kernels read, each as one small description.

In all of them a weight is `factor * scale * (level - zero) - low_factor * low_scale`. Factors are
float16 and belong to a block of inputs. Scales are small integers and belong to a group within it.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gguf.quants import Q4_K
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Parts = tuple[Bytes, Bytes, Bytes]


class Format(NamedTuple):
    bits: int
    """Of a level."""
    zero: int
    """Where it is 0, there are low factors and low scales instead."""
    block: int
    group: int
    """Where it is the whole block, there are no scales."""
    block_bytes: int
    split: Callable[[Bytes], Parts]
    """From a row for each block to its levels, its scales and the bytes of its factors. The low
    ones alternate with the others."""

    @property
    def per_word(self) -> int:
        """How many levels the kernels keep in 32 bits."""
        return 32 // self.bits


def _spread(packed: Bytes, run: int, bits: int) -> Bytes:
    """GGUF puts consecutive values in the same bits of `run` consecutive bytes."""
    # numpy is many times faster on whole words, and on a run as one element.
    words, mask = packed.copy().view(np.uint64), ((1 << bits) - 1) * 0x0101010101010101
    runs = [(words >> shift & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(runs, -1).view(np.uint8).reshape(len(packed), -1)


def _q8_0(blocks: Bytes) -> Parts:
    return blocks[:, 2:] ^ np.uint8(128), blocks[:, :0], blocks[:, :2]


def _q4_0(blocks: Bytes) -> Parts:
    return _spread(blocks[:, 2:], 16, 4), blocks[:, :0], blocks[:, :2]


def _q5_0(blocks: Bytes) -> Parts:
    high = np.unpackbits(blocks[:, 2:6], 1, bitorder="little")
    return _spread(blocks[:, 6:], 16, 4) | high * np.uint8(16), blocks[:, :0], blocks[:, :2]


def _q4_k(blocks: Bytes) -> Parts:
    scales = np.stack(Q4_K.get_scale_min(blocks[:, 4:16]), -1)
    return _spread(blocks[:, -128:], 32, 4), scales, blocks[:, :4]


def _q5_k(blocks: Bytes) -> Parts:
    low, scales, factors = _q4_k(blocks)
    return low | _spread(blocks[:, 16:48], 32, 1) * np.uint8(16), scales, factors


def _q6_k(blocks: Bytes) -> Parts:
    levels = _spread(blocks[:, :128], 64, 4) | _spread(blocks[:, 128:192], 32, 2) * np.uint8(16)
    return levels, blocks[:, 192:208], blocks[:, 208:]


FORMATS = {
    "Q8_0": Format(bits=8, zero=128, block=32, group=32, block_bytes=34, split=_q8_0),
    "Q4_0": Format(bits=4, zero=8, block=32, group=32, block_bytes=18, split=_q4_0),
    "Q5_0": Format(bits=5, zero=16, block=32, group=32, block_bytes=22, split=_q5_0),
    "Q4_K": Format(bits=4, zero=0, block=256, group=32, block_bytes=144, split=_q4_k),
    "Q5_K": Format(bits=5, zero=0, block=256, group=32, block_bytes=176, split=_q5_k),
    "Q6_K": Format(bits=6, zero=32, block=256, group=16, block_bytes=210, split=_q6_k),
}
