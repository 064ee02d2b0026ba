"""Matrix products in float32, on weights that are kept as narrow as loses nothing.

Decoding is bound by reading weights, and most checkpoints hold only 16 bits of each. A matrix is
stored in panels of two vectors of outputs, so a lane sums one output over the inputs in order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial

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
_TILE = 12 if LANES == 16 else 6
"""The most rows whose sums fit in registers."""
_ROWS_PER_POINTER = 6
_BLOCK_FLOATS = 2**16
"""Rows that hold this many inputs stay in cache while every panel passes."""
_PREFETCH = 1024
"""How many weights ahead of their use they are asked for, at least."""
CHUNK = 16 * PANEL
"""Outputs that are packed at a time, which keeps the copies small."""


Columns = Iterator[tuple[list[Value], list[Array]]]
Reader = Callable[[Sequence[Array], Value, Sequence[Array], Value, Value], Columns]
"""A loop over a panel's inputs. Each turn has two vectors of weights, and rows from there on."""


class Matrix(ABC):
    """A weight of the shape [outputs, inputs]."""

    def __init__(self, outputs: int, inputs: int, planes: list[Tensor], read: Reader) -> None:
        """Each of `planes` has a row for each panel, which `read` turns into floats."""
        self.outputs, self.inputs, self._planes, self._read = outputs, inputs, planes, read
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
        arguments: list[Tensor | int] = [out, x, addend, *sizes, *self._planes]
        program.add(_matmul, rows, cost, *arguments, wait=wait, read=self._read)


class FloatMatrix(Matrix):
    def __init__(self, weight: Tensor, panels: Tensor | None = None) -> None:
        """`panels` is the memory to use. Its dtype must hold the weights exactly."""
        if panels is None:
            panels = torch.empty(packed_size(weight), dtype=narrowest(weight))
        outputs, inputs = weight.shape
        super().__init__(outputs, inputs, [panels.view(-1, inputs * PANEL)], _read_floats)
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
    part: Part,
    out: Array,
    x: Array,
    addend: Array,
    inputs: Value,
    outputs: Value,
    *planes: Array,
    read: Reader,
) -> None:
    panel_count, tile_count = (outputs + PANEL - 1) // PANEL, (part.rows + _TILE - 1) // _TILE
    per_block = minimum(maximum(integer(_BLOCK_FLOATS // _TILE) // inputs, 4), 8)
    blocks = (tile_count + per_block - 1) // per_block
    sums = Array.scratch(_TILE, PANEL)
    for unit in part.share(blocks * panel_count):
        block, panel = unit // panel_count, unit % panel_count
        first, end = tile_count * block // blocks, tile_count * (block + 1) // blocks
        weights, column = [plane.at(panel) for plane in planes], panel * PANEL
        # The tiles share the fetching of a panel's length, so memory is read while they compute.
        pace = integer(PANEL) // (end - first)
        for tile in loop(first, end):
            top = part.first + part.rows * tile // tile_count
            height = part.first + part.rows * (tile + 1) // tile_count - top
            ahead = inputs * (pace * (tile - first - 1) + PANEL) + _PREFETCH
            for size in range(1, _TILE + 1):
                with when(height.equals(size)):
                    _tile(sums, x, top, size, partial(read, weights, inputs), ahead, pace)
            for row in loop(0, height):
                own, target, extra = sums.at(row), out.at(top + row), addend.at(top + row)
                with when(column + PANEL - 1 < outputs):
                    for at in (0, LANES):
                        target.store(column + at, own.load(at) + extra.load(column + at))
                with when(column + PANEL > outputs):
                    for index in loop(column, outputs):
                        target[index] = own[index - column] + extra[index]


def _tile(
    out: Array,
    x: Array,
    top: Value,
    height: int,
    read: Callable[[Sequence[Array], Value, Value], Columns],
    ahead: Value,
    pace: Value,
) -> None:
    """The inner loop. Rows share pointers, since one for each would not fit in the registers."""
    sums = [[Variable(convert(0)) for _ in range(2)] for _ in range(height)]
    offsets: list[Operand] = [
        0,
        *(opaque(integer(x.strides[0]) * row) for row in range(1, _ROWS_PER_POINTER)),
    ]
    firsts = [x.at(top + row) for row in range(0, height, _ROWS_PER_POINTER)]
    for halves, groups in read(firsts, ahead, pace):
        for row, pair in enumerate(sums):
            group, place = divmod(row, _ROWS_PER_POINTER)
            factor = convert(groups[group][offsets[place]])
            for total, half in zip(pair, halves, strict=True):
                total.value = fma(factor, half, total.value)
    for number, pair in enumerate(sums):
        for at, total in zip((0, LANES), pair, strict=True):
            out.at(number).store(at, total.value)


def _read_floats(
    planes: Sequence[Array], inputs: Value, xs: Sequence[Array], ahead: Value, pace: Value
) -> Columns:
    (weights,) = planes
    for current, coming, *groups in walk(
        inputs, [(weights, PANEL), (weights.offset(ahead), pace), *((x, 1) for x in xs)]
    ):
        for line in range(0, PANEL, 64 // weights.dtype.itemsize):
            coming.prefetch(line)
        if weights.dtype == torch.bfloat16:
            pairs = current.load_raw(0, "i32", LANES)
            halves = [bits.cast("bitcast", "float") for bits in (pairs << 16, pairs & -(2**16))]
        else:
            halves = [current.load(at) for at in (0, LANES)]
        yield halves, groups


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
