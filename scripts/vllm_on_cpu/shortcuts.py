"""Arithmetic for Triton's interpreter that works out types once, and from then on is only numpy.

Triton does the first operation on each combination of types. numpy takes over if it gave the same.
"""

from copy import copy
from functools import cache, partial

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_NATIVE = {"int1", "int32", "int64", "uint32", "uint64", "fp32", "fp64"}
"""The types that numpy has too."""


def _kind(value):
    """All that decides a result's type, or None if this operand must go the long way."""
    if type(value) is tl.tensor:
        name, data = value.dtype.name, value.handle.data
        if name in _NATIVE or name.startswith("pointer"):
            return name, data.dtype, data.shape, len(value.shape)
    elif type(value) in (int, float):
        return type(value), value
    elif type(value) is tl.dtype and value.name in _NATIVE:
        return value.name
    return None


def _shortcut(slow, compute):
    examples = {}

    def method(tensor, *arguments, **options):
        if options or len(arguments) != 1:
            return slow(tensor, *arguments, **options)
        other = tl.core._unwrap_if_constexpr(arguments[0])
        key = _kind(tensor), _kind(other)
        if example := examples.get(key):
            result, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
            handle.data = compute(tensor, other, example[1])
            handle.dtype, handle.attr = example[2], {}
            result.__dict__ = {**example[0], "handle": handle}
            return result
        result = slow(tensor, *arguments)
        if None not in key and key not in examples:
            examples[key], right = None, result.handle.data
            try:
                quick = compute(tensor, other, right.dtype)
            except (OverflowError, TypeError, ValueError):
                return result
            if quick.dtype == right.dtype and np.array_equal(quick, right):
                examples[key] = copy(vars(result)), right.dtype, result.handle.dtype
        return result

    return method


def _as(value, dtype):
    return (
        value.handle.data.astype(dtype, copy=False)
        if type(value) is tl.tensor
        else dtype.type(value)
    )


def _arithmetic(function, *, swapped=False):
    def compute(left, right, dtype):
        if type(getattr(right, "dtype", None)) is tl.pointer_type:
            raise TypeError
        if type(left.dtype) is tl.pointer_type:
            width = max(left.dtype.element_ty.primitive_bitwidth // 8, 1)
            return function(left.handle.data, width * _as(right, dtype))
        if function is np.right_shift and left.handle.data.dtype != dtype:
            raise TypeError  # Whether the sign is kept would depend on the type before promotion.
        left, right = _as(left, dtype), _as(right, dtype)
        return function(right, left) if swapped else function(left, right)

    return compute


def _comparison(function):
    def compute(left, right, _):
        data = left.handle.data
        if type(right) is not tl.tensor:
            return function(data, right)
        if right.handle.data.dtype.kind != data.dtype.kind:
            raise TypeError  # Triton and numpy promote these differently.
        return function(data, right.handle.data)

    return compute


def _broadcast(slow, left, right):
    """Triton takes long to find that two shapes are the same already."""
    same = left.handle.data.shape == right.handle.data.shape and len(left.shape) == len(right.shape)
    return (left, right) if same else slow(left, right)


def install():
    """Call it once the interpreter has patched the language."""
    computes = {f"__{name}__": _arithmetic(each) for name, each in _ARITHMETIC.items()}
    computes |= {f"__{name}__": _comparison(each) for name, each in _COMPARISONS.items()}
    for name in ("add", "sub", "mul"):
        computes[f"__r{name}__"] = _arithmetic(_ARITHMETIC[name], swapped=True)
    computes["to"] = lambda tensor, _, dtype: tensor.handle.data.astype(dtype)
    for name, compute in computes.items():
        setattr(tl.tensor, name, _shortcut(getattr(tl.tensor, name), compute))
    semantic = interpreter.interpreter_semantic
    semantic.broadcast_impl_value = partial(_broadcast, semantic.broadcast_impl_value)
    plain = interpreter._get_np_dtype
    by_name = cache(lambda name: plain(tl.dtype(name)))
    interpreter._get_np_dtype = lambda kind: (
        by_name(kind.name) if type(kind) is tl.dtype else plain(kind)
    )
