"""Matrix products in float32, on weights that are kept as narrow as loses nothing.

Decoding is bound by reading weights, and most checkpoints hold only 16 bits of each. A matrix is
stored in panels of two vectors of outputs, so a lane sums one output over the inputs in order.
"""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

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
    walk,
)
from completiond.engines.embedded.cpu.products.tiling import (
    BLOCK_ROWS,
    HALVES,
    PANEL,
    SLICE,
    blocks,
    walk_tile,
)
from completiond.engines.embedded.cpu.program import Part, Program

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
    sums = Array.scratch(BLOCK_ROWS, PANEL)
    for panel, block in blocks(part, inputs, outputs):
        # The tiles share the fetching of a panel's length, so memory is read while they compute.
        pace = integer(PANEL) // (block.end - block.first)
        block.clear(sums)
        for start, length, heights, wide in block.slices(inputs, weights.dtype != torch.float32):
            stored = weights.at(panel).offset(start * PANEL)
            if wide:
                _widen(wide, stored, length)
            for number, top, height in block.tiles(heights):
                ahead = stored.offset(inputs * (pace * (number - 1) + PANEL) + _PREFETCH)
                arrays: list[tuple[Array, Operand]]
                arrays = [(wide, PANEL)] if wide else [(stored, PANEL), (ahead, pace)]
                _multiply(sums.below(top - block.top), x.below(top, start), height, length, arrays)
        block.store(out, addend, sums, panel, outputs)


def _widen(wide: Array, stored: Array, length: Value) -> None:
    for source, target in walk(length, [(stored, PANEL), (wide, PANEL)]):
        source.prefetch(SLICE * PANEL)
        for at, half in zip(HALVES, _halves(source), strict=True):
            target.store(at, half)


def _multiply(
    sums: Array, x: Array, height: int, length: Value, arrays: Sequence[tuple[Array, Operand]]
) -> None:
    """Add to a tile's sums. The first of `arrays` has the weights, and any other is prefetched."""
    totals = [[Variable(sums.at(row).load(at)) for at in HALVES] for row in range(height)]
    for (weights, *coming), rows in walk_tile(length, arrays, x, height):
        for array in coming:
            for line in range(0, PANEL, 64 // array.dtype.itemsize):
                array.prefetch(line)
        halves = _halves(weights)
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
