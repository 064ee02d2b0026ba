"""Matrix products in float32, on weights that are kept as narrow as loses nothing.

Decoding is bound by reading weights, and most checkpoints hold only 16 bits of each. A matrix is
stored in panels of two vectors of outputs, so a lane sums one output over the inputs in order.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from completiond.engines.embedded.cpu.jit import (
    LANES,
    Array,
    Operand,
    Value,
    Variable,
    convert,
    fma,
    integer,
    loop,
    maximum,
    minimum,
    opaque,
    walk,
    when,
)
from completiond.engines.embedded.cpu.program import Part, Program

PANEL = 2 * LANES
HALVES = (0, LANES)
TILE = 12 if LANES == 16 else 6
"""The most rows whose sums fit in registers."""
_MOST_TILES = 8
"""In a block of rows."""
_ROWS_PER_POINTER = 6
_BLOCK_FLOATS = 2**16
"""Rows that hold this many inputs stay in cache while every panel passes."""
_PREFETCH = 1024
"""How many weights ahead of their use they are asked for, at least."""
_HUGE_PAGE = 2**21
CHUNK = 16 * PANEL
"""Outputs that are packed at a time, which keeps the copies small."""


class Matrix(ABC):
    """A weight of the shape [outputs, inputs]."""

    def __init__(
        self, outputs: int, inputs: int, planes: list[Tensor], kernel: Callable[..., None]
    ) -> None:
        """Each of `planes` has a row for each panel. They are the kernel's last arguments."""
        self.outputs, self.inputs, self._planes, self._kernel = outputs, inputs, planes, kernel
        self._zeros = torch.zeros(1, outputs).expand(2, -1)

    @abstractmethod
    def rows(self, ids: Tensor) -> Tensor:
        """The weights of these outputs, which is how an embedding is looked up."""

    def multiply(
        self,
        program: Program,
        rows: Tensor,
        x: Tensor,
        out: Tensor,
        addend: Tensor | None = None,
        *,
        wait: bool = True,
    ) -> None:
        """Append `out = x @ weight.T + addend`. The addend is a bias, or may be `out` itself."""
        addend = self._zeros if addend is None else addend
        addend = addend.expand(2, -1) if addend.ndim == 1 else addend
        sizes = (self.inputs, self.outputs)
        if (x.shape[1], out.shape[1]) != sizes:  # The kernel checks no bounds.
            raise ValueError(f"a matrix of {sizes} cannot take {x.shape[1]} to {out.shape[1]}")
        if len(x) != len(out) or addend.shape[1] != self.outputs:
            raise ValueError(f"{x.shape}, {out.shape} and {addend.shape} do not fit one product")
        cost = self.inputs * self.outputs
        prepared = self._prepare(program, rows, x)
        arguments: list[Tensor | int] = [out, x, addend, *sizes, *prepared, *self._planes]
        program.add(self._kernel, rows, cost, *arguments, wait=wait or bool(prepared))

    def _prepare(self, program: Program, rows: Tensor, x: Tensor) -> list[Tensor]:
        """Append calls that derive further arguments of the kernel from `x`, and return those."""
        return []


class FloatMatrix(Matrix):
    def __init__(self, weight: Tensor, panels: Tensor | None = None) -> None:
        """`panels` is the memory to use. Its dtype must hold the weights exactly."""
        if panels is None:
            panels = allocate(packed_size(weight), narrowest(weight))
        outputs, inputs = weight.shape
        super().__init__(outputs, inputs, [panels.view(-1, inputs * PANEL)], _matmul)
        # As [panel, vector, lane, input]. Two bfloat16 share 32 bits, and part in one step each.
        self._by_output = (
            panels.view(-1, self.inputs, LANES, 2).permute(0, 3, 2, 1)
            if panels.dtype == torch.bfloat16
            else panels.view(-1, self.inputs, 2, LANES).permute(0, 2, 3, 1)
        )
        for at in range(0, self.outputs, CHUNK):
            chunk = weight[at : at + CHUNK].to(panels.dtype)
            if short := -len(chunk) % PANEL:
                chunk = nn.functional.pad(chunk, (0, 0, 0, short))
            panel = at // PANEL
            for number, vectors in enumerate(chunk.unflatten(0, (-1, 2, LANES)).unbind(1)):
                self._by_output[panel : panel + len(vectors), number] = vectors

    def rows(self, ids: Tensor) -> Tensor:
        return self._by_output[ids // PANEL, ids // LANES % 2, ids % LANES].float()


def _matmul(
    part: Part, out: Array, x: Array, addend: Array, inputs: Value, outputs: Value, weights: Array
) -> None:
    sums = Array.scratch(TILE, PANEL)
    for panel, block in blocks(part, inputs, outputs):
        # The tiles share the fetching of a panel's length, so memory is read while they compute.
        pace = integer(PANEL) // (block.end - block.first)
        for number, top, height in block.tiles():
            ahead = inputs * (pace * (number - 1) + PANEL) + _PREFETCH
            _multiply_tile(sums, x.below(top), height, weights.at(panel), inputs, ahead, pace)
            store(out.below(top), addend.below(top), sums, height, panel, outputs)


class Block(NamedTuple):
    """The tiles from `first` to `end`, of the `total` that a part's rows are cut into."""

    part: Part
    first: Value
    end: Value
    total: Value

    def tiles(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each one's number in the block, its first row and its height."""
        for tile in loop(self.first, self.end):
            top, bottom = (self.part.rows * each // self.total for each in (tile, tile + 1))
            yield tile - self.first, self.part.first + top, bottom - top


def blocks(part: Part, inputs: Value, outputs: Value) -> Iterator[tuple[Value, Block]]:
    """The part's share of all pairs of a panel and a block of rows."""
    panels, tiles = (outputs + PANEL - 1) // PANEL, (part.rows + TILE - 1) // TILE
    per_block = minimum(maximum(integer(_BLOCK_FLOATS // TILE) // inputs, 4), _MOST_TILES)
    count = (tiles + per_block - 1) // per_block
    for unit in part.share(count * panels):
        block = unit // panels
        yield (
            unit % panels,
            Block(part, tiles * block // count, tiles * (block + 1) // count, tiles),
        )


def store(
    out: Array, addend: Array, sums: Array, height: Operand, panel: Value, outputs: Value
) -> None:
    """Write a tile's sums and their addends to a panel's columns. The last panel may be short."""
    column = panel * PANEL
    for row in loop(0, height):
        own, target, extra = sums.at(row), out.at(row), addend.at(row)
        with when(column + PANEL - 1 < outputs):
            for at in HALVES:
                target.store(column + at, own.load(at) + extra.load(column + at))
        with when(column + PANEL > outputs):
            for index in loop(column, outputs):
                target[index] = own[index - column] + extra[index]


def walk_tile(
    count: Value, arrays: list[tuple[Array, Operand]], x: Array, height: int
) -> Iterator[tuple[list[Array], list[Array]]]:
    """`walk`, which also moves along each row of `x`.

    Rows share pointers, since one for each would not fit in the registers.
    """
    offsets: list[Operand] = [0]
    offsets += [opaque(integer(x.strides[0]) * row) for row in range(1, _ROWS_PER_POINTER)]
    shared = [(x.at(row), 1) for row in range(0, height, _ROWS_PER_POINTER)]
    for moved in walk(count, [*arrays, *shared]):
        rows = [
            Array(pointer.element(offset), x.dtype)
            for pointer in moved[len(arrays) :]
            for offset in offsets
        ]
        yield moved[: len(arrays)], rows[:height]


def _multiply_tile(
    sums: Array, x: Array, height: Value, weights: Array, inputs: Value, ahead: Value, pace: Value
) -> None:
    for size in range(1, TILE + 1):
        with when(height.equals(size)):
            totals = [[Variable(convert(0)) for _ in HALVES] for _ in range(size)]
            arrays: list[tuple[Array, Operand]] = [(weights, PANEL), (weights.offset(ahead), pace)]
            for (current, coming), rows in walk_tile(inputs, arrays, x, size):
                for line in range(0, PANEL, 64 // weights.dtype.itemsize):
                    coming.prefetch(line)
                halves = _halves(current)
                for row, pair in zip(rows, totals, strict=True):
                    factor = convert(row[0])
                    for total, half in zip(pair, halves, strict=True):
                        total.value = fma(factor, half, total.value)
            for number, pair in enumerate(totals):
                for at, total in zip(HALVES, pair, strict=True):
                    sums.at(number).store(at, total.value)


def _halves(weights: Array) -> list[Value]:
    if weights.dtype != torch.bfloat16:
        return [weights.load(at) for at in HALVES]
    pairs = weights.load_raw(0, "i32", LANES)
    return [bits.cast("bitcast", "float") for bits in (pairs << 16, pairs & -(2**16))]


def narrowest(weight: Tensor) -> torch.dtype:
    if weight.dtype != torch.float32:
        return weight.dtype
    bits = np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None)
    if not bits & 0xFFFF:
        return torch.bfloat16
    fits_half = not bits & 0x1FFF and all(torch.equal(p.half(), p) for p in weight.split(CHUNK))
    return torch.float16 if fits_half else torch.float32


def packed_size(weight: Tensor) -> int:
    return (len(weight) + -len(weight) % PANEL) * weight.shape[1]


def allocate(count: int, dtype: torch.dtype) -> Tensor:
    """Memory for weights. A step reads them all, and would miss the TLB at every small page."""
    if (size := count * dtype.itemsize) < _HUGE_PAGE:
        return torch.empty(count, dtype=dtype)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages, and not in every build.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)
