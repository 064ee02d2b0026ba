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
from completiond.engines.embedded.layout import Span

_BLOCK = LANES
"""Keys at a time. Their scores take half of the registers."""
_LOWEST = -1e30
"""The running maximum starts finite, since the difference of two infinities is not a number."""


def tiles(spans: Sequence[Span], group: int) -> list[tuple[int, int, int, int]]:
    """Each has its first query, its query count, the position of row 0, and its slots' address.

    Queries are numbered `row * group + head`. The longest come first, so threads end together.
    """
    found, row = [], 0
    for slots, start, end, _ in spans:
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
    transposed, sums = Array.scratch(size, LANES), Array.scratch(size, LANES)
    keys, values, positions = (Array.scratch(_BLOCK, width) for width in (size, size, 1))
    for unit in part.share(part.rows * heads):
        head, tile = unit // part.rows, table.at(unit % part.rows)
        first, count, origin, slots = tile[0], tile[1], tile[2], Array.of(tile[3])
        for lane in loop(0, LANES):
            query = first + minimum(lane, count - 1)
            positions[lane] = (origin + query // group).cast("sitofp", "float")
        for d in loop(0, size):
            transposed.at(d).store(0, convert(0))
            sums.at(d).store(0, convert(0))
        for lane in loop(0, count):
            source = queries.at((first + lane) // group, head * group + (first + lane) % group)
            for d in loop(0, size):
                transposed.at(d)[lane] = source[d]

        best, total = Variable(convert(_LOWEST)), Variable(convert(0))
        oldest = maximum(origin + first // group - window + 1, 0)
        newest = origin + (first + count - 1) // group
        for block in loop(oldest - oldest % _BLOCK, newest + 1, _BLOCK):
            for j in loop(0, _BLOCK):
                for number, copy in enumerate((keys, values)):
                    source = pool.at(slots[minimum(block + j, newest)], number, head)
                    later = pool.at(slots[minimum(block + j + _BLOCK, newest)], number, head)
                    for start in range(0, size, LANES):
                        length = min(LANES, size - start)
                        later.prefetch(start)
                        copy.at(j).store(start, source.load(start, length), length)
            distance = positions.load(0) - block.cast("sitofp", "float")
            scores = [
                where(
                    (distance < j) | (distance - j + 1 > window.cast("sitofp", "float")),
                    -math.inf,
                    score * scale[0],
                )
                for j, score in enumerate(_scores(transposed, keys, size))
            ]
            highest = reduce(maximum, scores, best.value)
            weights, fade = [exp(score - highest) for score in scores], exp(best.value - highest)
            best.value, total.value = highest, sum(weights, total.value * fade)
            _accumulate(sums, fade, weights, values, size)

        for d in loop(0, size):
            sums.at(d).store(0, sums.at(d).load(0) / total.value)
        for lane in loop(0, count):
            target = out.at((first + lane) // group, head * group + (first + lane) % group)
            for d in loop(0, size):
                target[d] = sums.at(d)[lane]


def _scores(transposed: Array, keys: Array, size: int) -> list[Value]:
    scores = [Variable(convert(0)) for _ in range(_BLOCK)]
    for d in loop(0, size):
        queries = transposed.at(d).load(0)
        for j, score in enumerate(scores):
            score.value = fma(queries, keys[d + j * size], score.value)
    return [score.value for score in scores]


def _accumulate(sums: Array, fade: Value, weights: list[Value], values: Array, size: int) -> None:
    """Several sums go side by side, since each must wait for its own last multiply-add."""
    together = math.gcd(size, _BLOCK // 2)
    for d in loop(0, size, together):
        totals = [sums.at(d + i).load(0) * fade for i in range(together)]
        for j, weight in enumerate(weights):
            totals = [fma(weight, values[d + (j * size + i)], t) for i, t in enumerate(totals)]
        for i, total in enumerate(totals):
            sums.at(d + i).store(0, total)
