"""Paged attention that reads the pool in place, with one order of summation for each query.

A lane is a query, and a tile is up to a vector of consecutive queries of one key-value head.
Keys come in blocks that start at multiples of the block size, with an online softmax. A key that a
query must not see gets a weight of exactly 0, so the other queries of its tile cannot change it.
"""

import math
from collections.abc import Sequence
from functools import reduce

from completiond.engines.embedded.cpu.elementwise import exp
from completiond.engines.embedded.cpu.jit import (
    LANES,
    Array,
    Value,
    Variable,
    convert,
    fma,
    integer,
    loop,
    maximum,
    minimum,
    vectors,
    when,
    where,
)
from completiond.engines.embedded.cpu.program import Part
from completiond.engines.embedded.forward.layout import Span

_BLOCK = LANES
"""Keys at a time. Their scores take half of the registers."""
_QUERIES, _VECTORS = 4, LANES // 4
"""The sums that are kept in registers while a block's values are added."""
_LOWEST = -1e30
"""The running maximum starts finite, since the difference of two infinities is not a number."""


def tiles(spans: Sequence[Span], group: int) -> list[tuple[int, int, int, int]]:
    """Each has its first query, its query count, the position of row 0, and its slots' address.

    Queries are numbered `row * group + head`. The longest come first, so threads end together.
    """
    found, row = [], 0
    for slots, start, end, *_ in spans:
        last, address = (row + end - start) * group, slots.ctypes.data
        for query in range(row * group, last, LANES):
            found.append((query, min(LANES, last - query), start - row, address))
        row += end - start
    return found[::-1]


def store(
    part: Part,
    pool: Array,
    keys: Array,
    values: Array,
    slots: Array,
    overflowed: Array,
    *,
    heads: int,
    size: int,
) -> None:
    """Write each row's keys and values to its slot, and raise the flag unless all are finite."""
    zero = Variable(convert(0))
    for row in part.own_rows():
        for head in loop(0, heads):
            for number, source in enumerate((keys, values)):
                target = pool.at(slots[row], number, head)
                for at, count in vectors(size):
                    target.store(at, vector := source.at(row, head).load(at, count), count)
                    zero.value += vector * 0 + target.load(at, count) * 0
    check = Array.scratch(1, LANES)
    check.store(0, zero.value.sum())
    with when(check[0].differs(0)):
        overflowed[0] = integer(1)


def attend(
    part: Part,
    out: Array,
    queries: Array,
    pool: Array,
    table: Array,
    scale: Array,
    window: Value,
    *,
    heads: int,
    group: int,
    size: int,
) -> None:
    """Its rows are the tiles in `table`. `heads` counts key-value heads."""
    transposed, sums = Array.scratch(size, LANES), Array.scratch(LANES, size)
    keys, weights = Array.scratch(_BLOCK, size), Array.scratch(_BLOCK, LANES)
    positions, factors = Array.scratch(1, LANES), Array.scratch(1, LANES)
    for unit in part.share(part.rows * heads):
        head, tile = unit % heads, table.at(unit // heads)
        first, count, origin, slots = tile[0], tile[1], tile[2], Array.of(tile[3])
        for d in loop(0, size):
            transposed.at(d).store(0, convert(0))
            sums.store(d * LANES, convert(0))
        positions.store(0, convert(0))
        for lane in loop(0, count):
            row = (first + lane) // group
            source = queries.at(row, head * group + (first + lane) % group)
            positions[lane], column = (
                (origin + row).cast("sitofp", "float"),
                transposed.offset(lane),
            )
            for element in range(size):
                column[element * LANES] = source[element]

        best, total = Variable(convert(_LOWEST)), Variable(convert(0))
        oldest = maximum(origin + first // group - window + 1, 0)
        newest = origin + (first + count - 1) // group
        for block in loop(oldest - oldest % _BLOCK, newest + 1, _BLOCK):
            for j in loop(0, _BLOCK):
                key = pool.at(slots[minimum(block + j, newest)], 0, head)
                later = pool.at(slots[minimum(block + j + _BLOCK, newest)])
                for at, length in _row(size):
                    keys.at(j).store(at, key.load(at, length), length)
                for at in range(0, size, 64 // pool.dtype.itemsize):
                    later.at(0, head).prefetch(at)
                    later.at(1, head).prefetch(at)

            distances = positions.load(0) - block.cast("sitofp", "float")
            outside = distances - (window - 1).cast("sitofp", "float")
            scores = [
                where((distances < j) | (outside > j), -math.inf, score * scale[0])
                for j, score in enumerate(_scores(transposed, keys, size))
            ]
            highest = reduce(maximum, scores, best.value)
            factors.store(0, fade := exp(best.value - highest))
            best.value, total.value = highest, total.value * fade
            for number, score in enumerate(scores):
                weights.at(number).store(0, score - highest)
            for j in loop(0, _BLOCK):
                weights.at(j).store(0, weight := exp(weights.at(j).load(0)))
                total.value += weight

            values = Array(pool.at(0, 1, head).address, pool.dtype, pool.strides[:1])
            seen = (slots.offset(block), minimum(newest + 1 - block, _BLOCK))
            for lane in loop(0, count, _QUERIES):
                _accumulate(sums, factors, weights, lane, values, *seen, size)

        factors.store(0, total.value)
        for lane in loop(0, count):
            target = out.at((first + lane) // group, head * group + (first + lane) % group)
            for at, length in _row(size):
                target.store(at, sums.at(lane).load(at, length) / factors[lane], length)


def _row(size: int) -> list[tuple[int, int]]:
    """Like `vectors`, but unrolled."""
    return [(at, min(LANES, size - at)) for at in range(0, size, LANES)]


def _scores(transposed: Array, keys: Array, size: int) -> list[Value]:
    scores = [Variable(convert(0)) for _ in range(_BLOCK)]
    for d in loop(0, size):
        queries, column = transposed.at(d).load(0), keys.offset(d)
        for j, score in enumerate(scores):
            score.value = fma(queries, column[j * size], score.value)
    return [score.value for score in scores]


def _accumulate(
    sums: Array,
    fades: Array,
    weights: Array,
    first: Value,
    values: Array,
    slots: Array,
    count: Value,
    size: int,
) -> None:
    """Fade the sums of a few queries and add a block's values. Here lanes run along a head."""
    lanes = [first + offset for offset in range(_QUERIES)]
    for start in range(0, len(_row(size)), _VECTORS):
        pieces = _row(size)[start : start + _VECTORS]
        totals = [
            [Variable(sums.at(lane).load(*piece) * fades[lane]) for piece in pieces]
            for lane in lanes
        ]
        for j in loop(0, count):
            loaded = [values.at(slots[j]).load(*piece) for piece in pieces]
            for lane, own in zip(lanes, totals, strict=True):
                weight = convert(weights.at(j)[lane])
                for total, value in zip(own, loaded, strict=True):
                    total.value = fma(weight, value, total.value)
        for lane, own in zip(lanes, totals, strict=True):
            for total, (at, length) in zip(own, pieces, strict=True):
                sums.at(lane).store(at, total.value, length)
