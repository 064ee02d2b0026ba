"""The product of float32 inputs and a `QuantizedMatrix`.

A group of inputs shares a scale. So its levels are multiplied by the inputs as they are, and only
the group's sum is scaled. That order is the same for any number of rows.

A level is masked out of its word but not shifted. That leaves it times a power of two which is the
same for its whole group, and which the scaling undoes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from completiond.engines.embedded.cpu.jit import (
    LANES,
    Array,
    Value,
    Variable,
    convert,
    fma,
    integer,
    loop,
    opaque,
    walk,
    where,
)
from completiond.engines.embedded.cpu.products.formats import Format
from completiond.engines.embedded.cpu.products.tiling import (
    BLOCK_ROWS,
    HALVES,
    PANEL,
    blocks,
    walk_tile,
)
from completiond.engines.embedded.cpu.program import Part

_BUSY_ROWS = 4
"""Fewer rows would wait for their own last multiply-add, so they take several groups at once."""
_WORDS_AHEAD = 96 * PANEL
"""How far ahead of their use the levels are asked for."""
_WORDS_PER_LINE = 16

Products = list[list[Variable]]
"""One group's sums of products, for each row and each half of the panel."""


class _Tile(NamedTuple):
    totals: Array
    x: Array
    sums: Array
    height: int


class _Levels(NamedTuple):
    """Those of consecutive groups, which lie a panel's width apart for each input."""

    first: Array
    read: Callable[[Array, int], list[Value]]
    """From the place of an input and a group's number, to the floats of the panel's halves."""


def _widened(wide: Array) -> _Levels:
    return _Levels(wide, lambda place, _: [place.load(half) for half in HALVES])


def _shift(format: Format, group: Value) -> Value:
    """Where in their words the group's levels lie."""
    return group % format.per_word * format.bits


def sum_groups(part: Part, sums: Array, x: Array, groups: Value, *, format: Format) -> None:
    """For each group, the sum of its inputs, and the value from which its products are summed.

    That value takes the format's zero off every level. Words are converted as signed integers, so
    it also makes up for what the flipped sign bit takes off the topmost level.
    """
    for row in part.own_rows():
        for group in loop(0, groups):
            inputs = x.at(row).offset(group * format.group)
            total = inputs.load(0)
            for at in range(LANES, format.group, LANES):
                total += inputs.load(at)
            total, shift = total.sum(), _shift(format, group)
            flipped = where(shift.equals(32 - format.bits), integer(2**31), 0)
            start = total * (flipped - (integer(format.zero) << shift)).cast("sitofp", "float")
            for at, value in enumerate((total, start)):
                sums.at(row, group).store(at, value, 1)


@dataclass(frozen=True)
class Kernel:
    """Kernels of one format compare equal, so each format is compiled once."""

    format: Format

    def __call__(
        self,
        part: Part,
        out: Array,
        x: Array,
        addend: Array,
        inputs: Value,
        outputs: Value,
        sums: Array,
        *planes: Array,
    ) -> None:
        totals, size = Array.scratch(BLOCK_ROWS, PANEL), self.format.group
        for panel, block in blocks(part, inputs, outputs):
            own = [plane.at(panel) for plane in planes]
            block.clear(totals)
            for start, length, heights, wide in block.slices(inputs):
                first, end = start // size, (start + length) // size
                if wide:
                    # It is indexed by the group, so it starts before the slice does.
                    wide = Array(wide.element(start * -PANEL), wide.dtype, (size * PANEL,))
                    for group in loop(first, end):
                        self._widen(wide.at(group), self._packed(own[0], [group]))
                for _, top, height in block.tiles(heights):
                    rows = totals.below(top - block.top), x.below(top), sums.below(top)
                    self._add_groups(_Tile(*rows, height), own, wide, first, end)
            block.store(out, addend, totals, panel, outputs)

    def _add_groups(
        self, tile: _Tile, planes: list[Array], wide: Array | None, first: Value, end: Value
    ) -> None:
        """`wide` has a row of levels for each group, if they have been converted."""

        def add(groups: list[Value]) -> None:
            levels = _widened(wide.at(*groups)) if wide else self._packed(planes[0], groups)
            for group, own in zip(groups, self._products(tile, levels, groups), strict=True):
                self._add_scaled(tile, planes, group, own)

        if not wide and (together := _BUSY_ROWS // tile.height) > 1:
            rest = end - (end - first) % together
            for group in loop(first, rest, together):
                add([group + number for number in range(together)])
            first = rest
        for group in loop(first, end):
            add([group])

    def _packed(self, words: Array, groups: list[Value]) -> _Levels:
        format, run = self.format, self.format.group * PANEL
        ahead = words.offset(groups[0] * run // format.per_word + _WORDS_AHEAD)
        for at in range(0, len(groups) * run // format.per_word, _WORDS_PER_LINE):
            ahead.prefetch(at)
        ones = integer(2**format.bits - 1)
        masks = [convert((ones << _shift(format, g)).cast("trunc", "i32"), "i32") for g in groups]
        starts = [group // format.per_word * run for group in groups]
        offsets = [integer(0), *(opaque(start - starts[0]) for start in starts[1:])]

        def read(place: Array, number: int) -> list[Value]:
            raw = [place.load_raw(offsets[number] + half, "i32", LANES) for half in HALVES]
            return [(each & masks[number]).cast("sitofp", "float") for each in raw]

        return _Levels(words.offset(starts[0]), read)

    def _widen(self, wide: Array, levels: _Levels) -> None:
        arrays = [(levels.first, PANEL), (wide, PANEL)]
        for place, target in walk(integer(self.format.group), arrays):
            for at, half in zip(HALVES, levels.read(place, 0), strict=True):
                target.store(at, half)

    def _products(self, tile: _Tile, levels: _Levels, groups: list[Value]) -> list[Products]:
        """The inner loop, over consecutive groups side by side."""
        size, (_, x, sums, height) = self.format.group, tile
        products = [
            [[Variable(convert(sums.at(row, group)[1])) for _ in HALVES] for row in range(height)]
            for group in groups
        ]
        x = x.below(0, groups[0] * size)
        for (place,), rows in walk_tile(integer(size), [(levels.first, PANEL)], x, height):
            for number, own in enumerate(products):
                halves = levels.read(place, number)
                for row, pair in zip(rows, own, strict=True):
                    factor = convert(row[number * size])
                    for product, half in zip(pair, halves, strict=True):
                        product.value = fma(factor, half, product.value)
        return products

    def _add_scaled(
        self, tile: _Tile, planes: Sequence[Array], group: Value, products: Products
    ) -> None:
        format, (_, scales, factors), (totals, _, sums, _) = self.format, planes, tile
        kinds, block = 1 if format.zero else 2, group // (format.block // format.group)
        exponent = (integer(127) - _shift(format, group)).cast("trunc", "i32") << 23
        unshift = convert(exponent.cast("bitcast", "float"))

        def step(kind: int, half: int) -> Value:
            factor = factors.load((block * kinds + kind) * PANEL + half)
            if format.group == format.block:
                return factor
            scale = scales.load_raw((group * kinds + kind) * PANEL + half, "i8", LANES)
            return factor * scale.cast("sitofp", "float")

        for number, half in enumerate(HALVES):
            unit, low = step(0, half) * unshift, None if format.zero else step(1, half) * -1
            for row, pair in enumerate(products):
                total = fma(pair[number].value, unit, totals.at(row).load(half))
                if low:
                    total = fma(sums.at(row, group)[0], low, total)
                totals.at(row).store(half, total)
