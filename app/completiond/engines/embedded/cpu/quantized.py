"""Matrices that stay quantized in memory, and are widened to float32 as they are read.

Each weight becomes the very float that the `gguf` package gives it, and is summed in the same order
as in a `FloatMatrix`. A matrix has four planes, each with a panel's outputs side by side: 32-bit
words of the levels' low bits, their remaining high bits, the scales and the factors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from completiond.engines.embedded.cpu.formats import Bytes, Format
from completiond.engines.embedded.cpu.jit import (
    LANES,
    Array,
    Value,
    Variable,
    convert,
    fma,
    integer,
    loop,
    minimum,
    when,
)
from completiond.engines.embedded.cpu.matmul import (
    CHUNK,
    MOST_TILES,
    PANEL,
    TILE,
    Block,
    Matrix,
    blocks,
    multiply_tile,
    store,
)
from completiond.engines.embedded.cpu.program import Part

_HALVES = (0, LANES)
_FEW_ROWS = 4
"""The sums of more would not fit in the registers beside the widening."""
_WIDENED = 4096 // PANEL
"""So many inputs of a panel fit the first-level cache as floats."""
_WORDS_AHEAD = 64 * PANEL
"""How far ahead of their use the levels are asked for."""


def _bits(format: Format) -> tuple[int, int]:
    """How many of a level's bits are in the low plane, and how many in the high one."""
    return (8, 0) if format.bits == 8 else (4, format.bits - 4)


class QuantizedMatrix(Matrix):
    def __init__(self, format: Format, data: Bytes) -> None:
        """`data` has a row of GGUF's blocks for each output."""
        count, rest = divmod(data.shape[1], format.block_bytes)
        if rest:
            raise ValueError(f"{data.shape[1]} bytes are not a whole number of blocks")
        self._format, planes = format, list[Tensor]()
        panels = -(-len(data) // PANEL)
        for at in range(0, len(data), CHUNK):
            parts = _planes(format, data[at : at + CHUNK])
            planes = planes or [torch.empty(panels, *p.shape[1:], dtype=p.dtype) for p in parts]
            for plane, part in zip(planes, parts, strict=True):
                plane[at // PANEL : at // PANEL + len(part)] = part
        self._by_output = [plane.transpose(1, 2).numpy() for plane in planes]
        flat = [plane.flatten(1) for plane in planes]
        super().__init__(len(data), count * format.block, flat, _Kernel(format))

    def rows(self, ids: Tensor) -> Tensor:
        format, (low_bits, high_bits) = self._format, _bits(self._format)
        panel, place = np.divmod(ids.flatten().numpy(), PANEL)
        low, high, scales, factors = (plane[panel, place] for plane in self._by_output)
        levels, count = _unpack(low, low_bits), len(panel)
        if high_bits:
            levels |= _unpack(high, high_bits) << low_bits
        shape = (count, self.inputs // format.block, -1, 1 if format.zero else 2)
        steps = factors.astype(np.float32).reshape(shape)
        if format.group < format.block:
            steps = steps * scales.reshape(shape)
        step = steps[..., :1]
        values = levels.reshape(*steps.shape[:-1], -1).astype(np.float32) - format.zero
        weights = values * step if format.zero else values * step - steps[..., 1:]
        return torch.from_numpy(weights).view(*ids.shape, self.inputs)


def _planes(format: Format, data: Bytes) -> list[Tensor]:
    """Each as [panel, element, output]."""
    data, (low_bits, high_bits) = np.pad(data, ((0, -len(data) % PANEL), (0, 0))), _bits(format)
    levels, scales, factors = format.split(data.reshape(-1, format.block_bytes))
    low = _pack(levels & (1 << low_bits) - 1, low_bits).view(np.int32)
    high = _pack(levels >> low_bits, high_bits).view(f"i{high_bits}") if high_bits else low[:, :0]
    planes = (low, high, scales.copy().view(np.int8), factors.copy().view(np.float16))
    return [
        torch.from_numpy(plane).view(len(data) // PANEL, PANEL, plane.size // len(data)).mT
        for plane in planes
    ]


def _pack(values: NDArray[Any], bits: int) -> NDArray[Any]:
    """Into bytes, the first value in the lowest bits."""
    while bits < 8:
        pairs = values.view(np.uint16)
        values, bits = (pairs | pairs >> 8 - bits).astype(np.uint8), 2 * bits
    return values


def _unpack(packed: NDArray[Any], bits: int) -> NDArray[Any]:
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    values = np.ascontiguousarray(packed).view(np.uint8)[..., None] >> shifts & (1 << bits) - 1
    unpacked: NDArray[Any] = values.reshape(len(packed), -1)
    return unpacked


@dataclass(frozen=True)
class _Kernel:
    """Those of one format are equal, and so are compiled once."""

    format: Format

    def __call__(
        self,
        part: Part,
        out: Array,
        x: Array,
        addend: Array,
        inputs: Value,
        outputs: Value,
        *planes: Array,
    ) -> None:
        sums = Array.scratch(MOST_TILES * TILE, PANEL)
        for panel, block in blocks(part, inputs, outputs):
            own = [plane.at(panel) for plane in planes]
            for height in range(1, _FEW_ROWS + 1):
                with when(part.rows.equals(height)):
                    self._multiply_few(sums, x.below(part.first), height, own, inputs)
            with when(part.rows > _FEW_ROWS):
                self._multiply_many(sums, x, block, own, inputs)
            for number, top, rows in block.tiles():
                tile = sums.below(number * TILE)
                store(out.below(top), addend.below(top), tile, rows, panel, outputs)

    def _multiply_few(
        self, sums: Array, x: Array, height: int, planes: Sequence[Array], inputs: Value
    ) -> None:
        """Each weight is widened in a register, and used at once."""
        rows = [x.at(row).offset(0) for row in range(height)]
        totals = [[Variable(convert(0)) for _ in _HALVES] for _ in rows]
        for index, halves in self._columns(planes, integer(0), inputs):
            for row, pair in zip(rows, totals, strict=True):
                factor = convert(row[index])
                for total, weights in zip(pair, halves, strict=True):
                    total.value = fma(factor, weights, total.value)
        for number, total in enumerate(chain(*totals)):
            sums.store(number * LANES, total.value)

    def _multiply_many(
        self, sums: Array, x: Array, block: Block, planes: Sequence[Array], inputs: Value
    ) -> None:
        """A stretch of the panel is widened once, into memory, for all the block's tiles."""
        floats = Array.scratch(_WIDENED, PANEL)
        for at in loop(0, (block.end - block.first) * (TILE * PANEL), LANES):
            sums.store(at, convert(0))
        for start in loop(0, inputs, _WIDENED):
            count = minimum(inputs - start, _WIDENED)
            for index, halves in self._columns(planes, start, start + count):
                for half, weights in zip(_HALVES, halves, strict=True):
                    floats.at(index - start).store(half, weights)
            for number, top, height in block.tiles():
                tile, stretch = sums.below(number * TILE), x.below(top, start)
                multiply_tile(tile, stretch, height, floats, count, 0, 0, resume=True)

    def _columns(
        self, planes: Sequence[Array], start: Value, end: Value
    ) -> Iterator[tuple[Value, list[Value]]]:
        """A loop over these inputs of a panel, each with its two vectors of weights."""
        format, (low_bits, high_bits) = self.format, _bits(self.format)
        per_word = 32 // low_bits
        words = format.group // per_word
        for group in loop(start // format.group, end // format.group):
            steps = list(self._steps(planes, group))
            for word in loop(group * words, (group + 1) * words):
                lows, highs = [], []
                for half in _HALVES:
                    at = word * PANEL + half
                    planes[0].prefetch(at + _WORDS_AHEAD)
                    lows.append(Variable(planes[0].load_raw(at, "i32", LANES)))
                    if high_bits:
                        high = planes[1].load_raw(at, f"i{per_word * high_bits}", LANES)
                        highs.append(Variable(high.cast("zext", "i32") << low_bits))
                for index in loop(word * per_word, (word + 1) * per_word):
                    levels = [_take(low, low_bits, 0) for low in lows]
                    for number, rest in enumerate(highs):
                        levels[number] |= _take(rest, high_bits, low_bits)
                    halves = zip(levels, steps, strict=True)
                    yield index, [fma(q.cast("sitofp", "float"), *step) for q, step in halves]

    def _steps(self, planes: Sequence[Array], group: Value) -> Iterator[tuple[Value, Value]]:
        """For each half of the panel, what a level is multiplied by and what is added then."""
        format, (_, _, scales, factors) = self.format, planes
        kinds, block = 1 if format.zero else 2, group // (format.block // format.group)
        for half in _HALVES:
            found = []
            for kind in range(kinds):
                step = factors.load((block * kinds + kind) * PANEL + half)
                if format.group < format.block:
                    scale = scales.load_raw((group * kinds + kind) * PANEL + half, "i8", LANES)
                    step *= scale.cast("sitofp", "float")
                found.append(step)
            yield found[0], found[0] * -format.zero if format.zero else found[1] * -1


def _take(word: Variable, bits: int, shift: int) -> Value:
    """Its next bits, which lie and stay `shift` above the lowest."""
    value = word.value
    word.value = value >> bits
    return value & ((1 << bits) - 1 << shift)
