"""Matrices that stay quantized in memory, laid out for `quantized_kernel`.

A matrix has three planes, each with a panel's outputs side by side: levels, scales and factors. A
32-bit word holds one level of each of several groups, and has its sign bit flipped.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from completiond.engines.embedded.cpu.products.formats import Bytes, Format
from completiond.engines.embedded.cpu.products.matmul import CHUNK, Matrix, allocate
from completiond.engines.embedded.cpu.products.quantized_kernel import Kernel, sum_groups
from completiond.engines.embedded.cpu.products.tiling import PANEL
from completiond.engines.embedded.cpu.program import Program

_SIGN = np.uint32(2**31)
_MOST_THREADS = 8
"""Each thread that packs a matrix holds several copies of a chunk, so their number is bounded."""


class QuantizedMatrix(Matrix):
    def __init__(self, format: Format, data: Bytes) -> None:
        """`data` has a row of GGUF's blocks for each output."""
        count, rest = divmod(data.shape[1], format.block_bytes)
        if rest:
            raise ValueError(f"{data.shape[1]} bytes are not a whole number of blocks")
        self._format, panels = format, -(-len(data) // PANEL)
        first = [torch.from_numpy(part[0]).T for part in _planes(format, data[:PANEL])]
        planes = [allocate(panels * p.numel(), p.dtype).view(panels, *p.shape) for p in first]
        self._by_output = [plane.mT.numpy() for plane in planes]

        def fill(at: int) -> None:
            parts = _planes(format, data[at : at + CHUNK])
            for plane, part in zip(self._by_output, parts, strict=True):
                plane[at // PANEL : at // PANEL + len(part)] = part

        with ThreadPoolExecutor(min(torch.get_num_threads(), _MOST_THREADS)) as pool:
            list(pool.map(fill, range(0, len(data), CHUNK)))
        flat = [plane.flatten(1) for plane in planes]
        super().__init__(len(data), count * format.block, flat, Kernel(format))

    def rows(self, ids: Tensor) -> Tensor:
        format = self._format
        panel, place = np.divmod(ids.flatten().numpy(), PANEL)
        words, scales, factors = (plane[panel, place] for plane in self._by_output)
        levels = _unpack(format, words)[:, : self.inputs]
        shape = (len(panel), self.inputs // format.block, -1, 1 if format.zero else 2)
        steps = factors.astype(np.float32).reshape(shape)
        if format.group < format.block:
            steps = steps * scales.reshape(shape)
        step = steps[..., :1]
        values = levels.reshape(*steps.shape[:-1], -1).astype(np.float32) - format.zero
        weights = values * step if format.zero else values * step - steps[..., 1:]
        return torch.from_numpy(weights).view(*ids.shape, self.inputs)

    def _prepare(self, program: Program, rows: Tensor, x: Tensor) -> list[Tensor]:
        groups = self.inputs // self._format.group
        sums = program.scratch(len(x), groups, 2)
        program.add(sum_groups, rows, 4 * self.inputs, sums, x, groups, format=self._format)
        return [sums]


def _planes(format: Format, data: Bytes) -> list[NDArray[Any]]:
    """Each as [panel, output, element]."""
    data = np.pad(data, ((0, -len(data) % PANEL), (0, 0)))
    levels, scales, factors = format.split(data.reshape(-1, format.block_bytes))
    words = _pack(format, levels.reshape(len(data), -1, format.group))
    planes = (words, scales.copy().view(np.int8), factors.copy().view(np.float16))
    return [plane.reshape(len(data) // PANEL, PANEL, plane.size // len(data)) for plane in planes]


def _pack(format: Format, levels: Bytes) -> NDArray[np.int32]:
    """From [output, group, input]."""
    words = levels[:, :: format.per_word].astype(np.uint32)
    for field in range(1, format.per_word):
        own = levels[:, field :: format.per_word]
        words[:, : own.shape[1]] |= np.left_shift(own, field * format.bits, dtype=np.uint32)
    return (words ^ _SIGN).view(np.int32)


def _unpack(format: Format, words: NDArray[np.int32]) -> NDArray[Any]:
    shifts = format.bits * np.arange(format.per_word, dtype=np.uint32)[:, None]
    runs = (words.view(np.uint32) ^ _SIGN).reshape(len(words), -1, 1, format.group)
    levels: NDArray[Any] = runs >> shifts & (1 << format.bits) - 1
    return levels.reshape(len(words), -1)
