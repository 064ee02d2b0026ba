"""The kernels between the matrix products. Each row is computed apart from the others."""

import math
from collections.abc import Callable, Sequence

from completiond.engines.embedded.cpu.jit import (
    LANES,
    Array,
    Value,
    Variable,
    convert,
    fma,
    intrinsic,
    loop,
    maximum,
    minimum,
    vectors,
    where,
)
from completiond.engines.embedded.cpu.program import Part

COST = 16
"""Of one element, in multiply-adds."""
_LARGEST_EXPONENT = 60
"""Past it results would near the subnormal numbers, on which arithmetic is very slow."""
_ROUNDER = 1.5 * 2**23
"""Adding it rounds a float to an integer, which is then in the sum's low bits."""
_LN2_HIGH = 355 / 512


def exp(x: Value) -> Value:
    """2^n times the Taylor series of what remains, and exactly 0 far below zero."""
    bounded = minimum(x, _LARGEST_EXPONENT)
    shifted = fma(bounded, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = fma(n, _LN2_HIGH - math.log(2), fma(n, -_LN2_HIGH, bounded))
    power = ((shifted.cast("bitcast", "i32") + 127) << 23).cast("bitcast", "float")
    series = _polynomial(rest, [1 / math.factorial(k) for k in range(8)])
    return where(x < -_LARGEST_EXPONENT, 0, series * power)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = convert(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _silu(x: Value) -> Value:
    return x / (exp(x * -1) + 1)


def _gelu_tanh(x: Value) -> Value:
    return x / (exp(fma(x * x, 0.044715, 1) * x * -math.sqrt(8 / math.pi)) + 1)


def _gelu(x: Value) -> Value:
    """With formula 7.1.26 of Abramowitz and Stegun for erfc, which is within 1.5e-7."""
    t = convert(1) / fma(intrinsic("fabs", x), 0.3275911 / math.sqrt(2), 1)
    terms = (0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
    tail = _polynomial(t, terms) * exp(x * x * -0.5) * 0.5
    return x * where(x < 0, tail, convert(1) - tail)


ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": _silu,
    "swish": _silu,
    "gelu": _gelu,
    "gelu_new": _gelu_tanh,
    "gelu_fast": _gelu_tanh,
    "gelu_pytorch_tanh": _gelu_tanh,
    "relu": lambda x: maximum(x, 0),
    "relu2": lambda x: maximum(x, 0) * maximum(x, 0),
}


def activate(part: Part, x: Array, *factors: Array, width: int, name: str) -> None:
    """In place. A gated layer has a factor to multiply by."""
    for row in part.own_rows():
        for at, count in vectors(width):
            result = ACTIVATIONS[name](x.at(row).load(at, count))
            for factor in factors:
                result *= factor.at(row).load(at, count)
            x.at(row).store(at, result, count)


def add(part: Part, x: Array, other: Array, *, width: int) -> None:
    for row in part.own_rows():
        for at, count in vectors(width):
            x.at(row).store(at, x.at(row).load(at, count) + other.at(row).load(at, count), count)


def gather(part: Part, out: Array, x: Array, indices: Array, *, width: int) -> None:
    for row in part.own_rows():
        source = x.at(indices[row])
        for at, count in vectors(width):
            out.at(row).store(at, source.load(at, count), count)


def normalize(
    part: Part,
    out: Array,
    x: Array,
    weight: Array,
    bias: Array,
    heads: Value,
    *,
    width: int,
    epsilon: float,
    centered: bool,
) -> None:
    """Layer norm if `centered`, or else RMS norm, of each head in [rows, heads, width]."""
    for row in part.own_rows():
        for head in loop(0, heads):
            source, mean = x.at(row, head), convert(0)
            if centered:
                total = Variable(convert(0))
                for at, count in vectors(width):
                    total.value += source.load(at, count)
                mean = total.value.sum() / width
            squares = Variable(convert(0))
            for at, count in vectors(width):
                deviation = source.load(at, count) - mean
                if count < LANES:
                    deviation = deviation.pick([*range(count)] + [LANES] * (LANES - count))
                squares.value = fma(deviation, deviation, squares.value)
            scale = convert(1) / intrinsic("sqrt", squares.value.sum() / width + epsilon)
            for at, count in vectors(width):
                unit = (source.load(at, count) - mean) * scale
                result = fma(unit, weight.at(head).load(at, count), bias.at(head).load(at, count))
                out.at(row, head).store(at, result, count)


def rotate(part: Part, x: Array, cos: Array, sin: Array, heads: Value, *, half: int) -> None:
    """Rotary position embedding, in place, of the first `2 * half` elements of each head."""
    for row in part.own_rows():
        for head in loop(0, heads):
            own = x.at(row, head)
            for at, count in vectors(half):
                a, b = own.load(at, count), own.load(at + half, count)
                c, s = cos.at(row).load(at, count), sin.at(row).load(at, count)
                own.store(at, a * c - b * s, count)
                own.store(at + half, b * c + a * s, count)
