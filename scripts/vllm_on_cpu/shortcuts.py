"""Operations for Triton's interpreter that work out types once, and from then on are only numpy.

Triton does the first operation on each combination of types. numpy takes over if it gave the same.
"""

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


def _like(example, data):
    result, handle = object.__new__(tl.tensor), object.__new__(interpreter.TensorHandle)
    handle.data, handle.dtype, handle.attr = data, example.handle.dtype, {}
    result.__dict__ = {**vars(example), "handle": handle}
    return result


def _shortcut(slow, compute):
    examples = {}

    def method(tensor, *arguments, **options):
        if options or len(arguments) != 1:
            return slow(tensor, *arguments, **options)
        other = tl.core._unwrap_if_constexpr(arguments[0])
        key = _kind(tensor), _kind(other)
        if (example := examples.get(key)) is not None:
            return _like(example, compute(tensor, other, example.handle.data.dtype))
        result = slow(tensor, *arguments)
        if None not in key and key not in examples:
            examples[key], right = None, result.handle.data
            try:
                quick = compute(tensor, other, right.dtype)
            except (OverflowError, TypeError, ValueError):
                return result
            if quick.dtype == right.dtype and np.array_equal(quick, right):
                examples[key] = result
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


def _access(pointer, mask, value):
    """The addresses, mask and values as arrays of one shape, if numpy has their types."""
    value = tl.core._unwrap_if_constexpr(value)
    element, addresses = pointer.dtype.element_ty, pointer.handle.data
    if element.name not in _NATIVE or element.name == "int1" or _kind(value) is None:
        return None
    if mask is not None and type(mask) is not tl.tensor:
        return None
    parts = (
        np.True_ if mask is None else mask.handle.data,
        _as(value, interpreter._get_np_dtype(element)),
    )
    if any(part.shape not in (addresses.shape, (1,), ()) for part in parts):
        return None
    shape = addresses.shape
    return addresses, *(part if part.shape == shape else np.full(shape, part) for part in parts)


def _load(slow, examples, pointer, mask=None, other=None, **options):
    arrays = None if options else _access(pointer, mask, 0 if other is None else other)
    if arrays is None:
        return slow(pointer, mask, other, **options)
    if (example := examples.get(key := (_kind(pointer), _kind(mask), _kind(other)))) is None:
        return examples.setdefault(key, slow(pointer, mask, other))
    return _like(example, interpreter._interpreter.load(*arrays, arrays[2].dtype))


def _store(slow, pointer, value, mask=None, **options):
    if options or (arrays := _access(pointer, mask, value)) is None:
        return slow(pointer, value, mask, **options)
    return interpreter._interpreter.store(arrays[0], arrays[2], arrays[1])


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
    tl.load, tl.store = partial(_load, tl.load, {}), partial(_store, tl.store)
    arange = cache(tl.arange)
    tl.arange = lambda start, end: arange(*map(tl.core._unwrap_if_constexpr, (start, end)))
    semantic = interpreter.interpreter_semantic
    semantic.broadcast_impl_value = partial(_broadcast, semantic.broadcast_impl_value)
    plain = interpreter._get_np_dtype
    by_name = cache(lambda name: plain(tl.dtype(name)))
    interpreter._get_np_dtype = lambda kind: (
        by_name(kind.name) if type(kind) is tl.dtype else plain(kind)
    )
