"""How a matrix product is cut up: outputs into panels, rows into blocks of tiles, and inputs into
slices. No cut changes the order in which an output is summed.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from completiond.engines.embedded.cpu.jit import (
    LANES,
    Array,
    Operand,
    Value,
    convert,
    integer,
    loop,
    maximum,
    minimum,
    opaque,
    walk,
    when,
)
from completiond.engines.embedded.cpu.program import Part

PANEL = 2 * LANES
HALVES = (0, LANES)
TILE = 12 if LANES == 16 else 6
"""The most rows whose sums fit in registers."""
BLOCK_ROWS = 96
"""The most in a block."""
_LEAST_BLOCK_ROWS = 48
"""Smaller blocks would spend too much of their time on converting weights."""
_BLOCK_FLOATS = 2**16
"""Rows that hold this many inputs stay in cache while every panel passes."""
_WORTH_WIDENING = 3
"""From this many tiles on, a block converts its weights to float32 once, and not in each tile."""
SLICE = 2**12 // PANEL
"""Inputs whose weights are converted at a time. They fill half of a first-level cache."""
_ROWS_PER_POINTER = 6


class Slice(NamedTuple):
    """Consecutive inputs, which all tiles of a block take before the next ones."""

    start: Value
    length: Value
    heights: range
    """Those that a tile may have."""
    wide: Array | None
    """Room for their weights as float32. Without it, tiles read the weights as they are stored."""


class Block(NamedTuple):
    """The tiles from `first` to `end`, of the `total` that a part's rows are cut into."""

    part: Part
    first: Value
    end: Value
    total: Value

    @property
    def top(self) -> Value:
        return self._row(self.first)

    def slices(self, inputs: Value, is_narrow: bool = True) -> Iterator[Slice]:
        """The caller's body is recorded once for each way of reading the weights."""
        whole = Slice(integer(0), inputs, range(1, TILE + 1), None)
        if not is_narrow:
            yield whole
            return
        with when(self.end - self.first < _WORTH_WIDENING):
            yield whole
        with when(self.end - self.first > _WORTH_WIDENING - 1):
            # Rows are spread evenly over the tiles, so none of several is much lower than the rest.
            heights = range(TILE - TILE // _WORTH_WIDENING, TILE + 1)
            wide = Array.scratch(SLICE, PANEL)
            for start in loop(0, inputs, SLICE):
                yield Slice(start, minimum(inputs - start, SLICE), heights, wide)

    def tiles(self, heights: range) -> Iterator[tuple[Value, Value, int]]:
        """Each one's number in the block, its first row and its height."""
        for tile in loop(self.first, self.end):
            top = self._row(tile)
            actual = self._row(tile + 1) - top
            for height in heights:
                with when(actual.equals(height)):
                    yield tile - self.first, top, height

    def clear(self, sums: Array) -> None:
        for at in loop(0, (self._row(self.end) - self.top) * PANEL, LANES):
            sums.store(at, convert(0))

    def store(self, out: Array, addend: Array, sums: Array, panel: Value, outputs: Value) -> None:
        """Write the sums and their addends to a panel's columns. The last panel may be short."""
        column, top = panel * PANEL, self.top
        for row in loop(top, self._row(self.end)):
            own, target, extra = sums.at(row - top), out.at(row), addend.at(row)
            with when(column + PANEL - 1 < outputs):
                for at in HALVES:
                    target.store(column + at, own.load(at) + extra.load(column + at))
            with when(column + PANEL > outputs):
                for index in loop(column, outputs):
                    target[index] = own[index - column] + extra[index]

    def _row(self, tile: Value) -> Value:
        return self.part.first + self.part.rows * tile // self.total


def blocks(part: Part, inputs: Value, outputs: Value) -> Iterator[tuple[Value, Block]]:
    """The part's share of all pairs of a panel and a block of rows."""
    panels, tiles = (outputs + PANEL - 1) // PANEL, (part.rows + TILE - 1) // TILE
    cached_rows = maximum(integer(_BLOCK_FLOATS) // inputs, _LEAST_BLOCK_ROWS)
    per_block = minimum(cached_rows, BLOCK_ROWS) // TILE
    count = (tiles + per_block - 1) // per_block
    for unit in part.share(count * panels):
        block = unit // panels
        yield (
            unit % panels,
            Block(part, tiles * block // count, tiles * (block + 1) // count, tiles),
        )


def walk_tile(
    count: Value, arrays: Sequence[tuple[Array, Operand]], x: Array, height: int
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
