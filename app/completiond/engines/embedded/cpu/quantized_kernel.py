"""The product of float32 inputs and a `QuantizedMatrix`.

A group of inputs shares a scale. So its levels are multiplied by the inputs as they are, and only
the group's sum is scaled. That order is the same for any number of rows.

A level is masked out of its word but not shifted. That leaves it times a power of two which is the
same for its whole group, and which the scaling undoes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from completiond.engines.embedded.cpu.formats import Format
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
    when,
    where,
)
from completiond.engines.embedded.cpu.matmul import HALVES, PANEL, TILE, blocks, store, walk_tile
from completiond.engines.embedded.cpu.program import Part

_BUSY_ROWS = 4
"""Fewer rows would wait for their own last multiply-add, so they take several groups at once."""
_WORDS_AHEAD = 96 * PANEL
"""How far ahead of their use the levels are asked for."""
_WORDS_PER_LINE = 16

Products = list[list[Variable]]
"""One group's sums of products, for each row and each half of the panel."""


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
        totals, groups = Array.scratch(TILE, PANEL), inputs // self.format.group
        for panel, block in blocks(part, inputs, outputs):
            own = [plane.at(panel) for plane in planes]
            for _, top, height in block.tiles():
                for size in range(1, TILE + 1):
                    with when(height.equals(size)):
                        self._tile(totals, x.below(top), sums.below(top), size, own, groups)
                store(out.below(top), addend.below(top), totals, height, panel, outputs)

    def _tile(
        self, totals: Array, x: Array, sums: Array, height: int, planes: list[Array], count: Value
    ) -> None:
        def add(groups: list[Value]) -> None:
            products = self._products(x, sums, height, planes[0], groups)
            for group, own in zip(groups, products, strict=True):
                self._add_scaled(totals, sums, planes, group, own)

        for at in range(0, height * PANEL, LANES):
            totals.store(at, convert(0))
        done = integer(0)
        if (together := _BUSY_ROWS // height) > 1:
            done = count - count % together
            for first in loop(0, done, together):
                add([first + number for number in range(together)])
        for group in loop(done, count):
            add([group])

    def _products(
        self, x: Array, sums: Array, height: int, words: Array, groups: list[Value]
    ) -> list[Products]:
        """The inner loop, over consecutive groups side by side."""
        format, run = self.format, self.format.group * PANEL
        ahead = words.offset(groups[0] * run // format.per_word + _WORDS_AHEAD)
        for at in range(0, len(groups) * run // format.per_word, _WORDS_PER_LINE):
            ahead.prefetch(at)
        ones = integer(2**format.bits - 1)
        masks = [convert((ones << _shift(format, g)).cast("trunc", "i32"), "i32") for g in groups]
        starts = [group // format.per_word * run for group in groups]
        offsets = [integer(0), *(opaque(start - starts[0]) for start in starts[1:])]
        products = [
            [[Variable(convert(sums.at(row, group)[1])) for _ in HALVES] for row in range(height)]
            for group in groups
        ]
        words, x = words.offset(starts[0]), x.below(0, groups[0] * format.group)
        for (current,), rows in walk_tile(integer(format.group), [(words, PANEL)], x, height):
            for number, (mask, offset) in enumerate(zip(masks, offsets, strict=True)):
                masked = [current.load_raw(offset + half, "i32", LANES) & mask for half in HALVES]
                levels = [each.cast("sitofp", "float") for each in masked]
                for row, pair in zip(rows, products[number], strict=True):
                    factor = convert(row[number * format.group])
                    for product, level in zip(pair, levels, strict=True):
                        product.value = fma(factor, level, product.value)
        return products

    def _add_scaled(
        self, totals: Array, sums: Array, planes: Sequence[Array], group: Value, products: Products
    ) -> None:
        format, (_, scales, factors) = self.format, planes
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
