"""A small language for vector kernels, which LLVM compiles for this CPU.

A kernel is a Python function that runs once, and whose operations are recorded as LLVM IR. So
`range` and `if` act at compile time, and `loop` and `when` at run time. No fast-math flag is set,
so LLVM never reorders or fuses float operations: the source decides every bit.
"""

import platform
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import llvmlite.binding as llvm
import torch

ARM = platform.machine().lower() in ("arm64", "aarch64")
_CAPABILITY = torch.backends.cpu.get_cpu_capability()
SUPPORTED = sys.platform != "win32" and (ARM or _CAPABILITY in ("AVX2", "AVX512"))
LANES = 16 if _CAPABILITY == "AVX512" else 8
"""Floats in a vector. It follows torch, so `ATEN_CPU_CAPABILITY=avx2` holds both to AVX2."""
_STORED = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "i16", torch.int64: "i64"}
_STORED |= {torch.int8: "i8", torch.int16: "i16", torch.int32: "i32"}
_modules: list[Any] = []  # Their machine code lasts only as long as they do.

Operand: TypeAlias = "Value | float"


@dataclass
class _Function:
    stack: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


_FUNCTION = ContextVar[_Function]("function")


def _operator(on_floats: str, on_integers: str) -> Callable[["Value", Operand], "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        a, b = _alike(self, other)
        name = on_floats if a.kind == "float" else on_integers
        return emit(f"{name} {a}, {b.name}", "i1" if "cmp" in name else a.kind, a.lanes)

    return apply


@dataclass(frozen=True)
class Value:
    """A scalar, or a vector of `lanes` elements. Scalars and Python's numbers broadcast."""

    name: str
    kind: str
    lanes: int = 0

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {self.kind}>" if self.lanes else self.kind

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", "")
    __floordiv__ = _operator("", "udiv")
    __mod__ = _operator("", "urem")
    __and__ = _operator("", "and")
    __or__ = _operator("", "or")
    __lshift__ = _operator("", "shl")
    __rshift__ = _operator("", "lshr")
    __lt__ = _operator("fcmp olt", "icmp slt")
    __gt__ = _operator("fcmp ogt", "icmp sgt")
    equals = _operator("fcmp oeq", "icmp eq")
    differs = _operator("fcmp une", "icmp ne")

    def cast(self, how: str, kind: str) -> "Value":
        return emit(f"{how} {self} to {Value('', kind, self.lanes).type}", kind, self.lanes)

    def pick(self, lanes: list[int]) -> "Value":
        """A vector of these lanes of it. Those past its end are zero."""
        order = ", ".join(f"i32 {min(lane, self.lanes)}" for lane in lanes)
        rest = f"{self.type} zeroinitializer, <{len(lanes)} x i32> <{order}>"
        return emit(f"shufflevector {self}, {rest}", self.kind, len(lanes))

    def sum(self) -> "Value":
        """The sum of its lanes, in every lane."""
        total, step = self, self.lanes
        while step := step // 2:
            total += total.pick([lane ^ step for lane in range(self.lanes)])
        return total


def emit(instruction: str, kind: str = "", lanes: int = 0) -> Value:
    """Record an instruction. It has no result unless `kind` names one."""
    lines = _FUNCTION.get().lines
    result = Value(f"%v{len(lines)}", kind, lanes)
    lines.append(f"{result.name} = {instruction}" if kind else instruction)
    return result


def convert(value: Operand, kind: str = "float", lanes: int = LANES) -> Value:
    """A constant of that type, or a scalar broadcast to it."""
    if not isinstance(value, Value):
        text = str(value)
        if kind == "float":  # LLVM wants the bits of the double that equals the float.
            text = "0x" + struct.pack(">d", *struct.unpack("f", struct.pack("f", value))).hex()
        return Value(f"splat ({kind} {text})" if lanes else text, kind, lanes)
    if value.lanes == lanes:
        return value
    return emit(f"insertelement <1 x {kind}> poison, {value}, i64 0", kind, 1).pick([0] * lanes)


def integer(value: Operand) -> Value:
    return convert(value, "i64", 0)


def _alike(*operands: Operand) -> list[Value]:
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max(value.lanes for value in values)
    return [convert(operand, values[0].kind, lanes) for operand in operands]


def intrinsic(name: str, *operands: Operand) -> Value:
    """One of LLVM's functions whose arguments and result have one type, such as `sqrt`."""
    values = _alike(*operands)
    call = f"call {values[0].type} @llvm.{name}({', '.join(map(str, values))})"
    return emit(call, values[0].kind, values[0].lanes)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    return intrinsic("fma", a, b, c)


def opaque(value: Value) -> Value:
    """The same value, in a register. LLVM cannot fold its computation into each use."""
    return emit(f'call {value.type} asm "", "=r,0"({value})', value.kind)


def where(condition: Value, then: Operand, otherwise: Operand) -> Value:
    a, b = _alike(then, otherwise)
    return emit(f"select {condition}, {a}, {b}", a.kind, a.lanes)


def minimum(a: Value, b: Operand) -> Value:
    return where(a > b, b, a)


def maximum(a: Value, b: Operand) -> Value:
    return where(a < b, b, a)


def _allocate(type: str) -> Value:
    stack = _FUNCTION.get().stack
    stack.append(f"%s{len(stack)} = alloca {type}, align 64")
    return Value(f"%s{len(stack) - 1}", "ptr")


class Variable:
    """A value that may change inside `loop` or `when`. It lives in a register."""

    def __init__(self, initial: Value) -> None:
        self._like, self._address = initial, _allocate(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return emit(f"load {self._like.type}, {self._address}", self._like.kind, self._like.lanes)

    @value.setter
    def value(self, new: Value) -> None:
        emit(f"store {new}, {self._address}")


@dataclass(frozen=True)
class Array:
    """A tensor whose last dimension is contiguous. Its vectors load and store as float32."""

    address: Value
    dtype: torch.dtype
    strides: tuple[Operand, ...] = ()
    """Of the other dimensions."""

    @staticmethod
    def of(address: Value, dtype: torch.dtype = torch.int64, *strides: Operand) -> "Array":
        return Array(emit(f"inttoptr {address} to ptr", "ptr"), dtype, strides)

    @staticmethod
    def scratch(rows: int, width: int) -> "Array":
        return Array(_allocate(f"[{rows * width} x float]"), torch.float32, (width,))

    def at(self, *indices: Operand) -> "Array":
        """The part that these leading indices select."""
        array = self
        for index in indices:
            address = array.element(integer(index) * array.strides[0])
            array = Array(address, self.dtype, array.strides[1:])
        return array

    def below(self, row: Operand, column: Operand = 0) -> "Array":
        """The part of a matrix from this row and column on."""
        return Array(self.at(row).element(column), self.dtype, self.strides)

    def offset(self, index: Operand) -> "Array":
        """From this element on. Its address gets a register, so constant indices cost nothing."""
        return Array(opaque(self.element(index)), self.dtype)

    def element(self, index: Operand) -> Value:
        return emit(f"getelementptr {_STORED[self.dtype]}, {self.address}, {integer(index)}", "ptr")

    def __getitem__(self, index: Operand) -> Value:
        return self.load_raw(index, _STORED[self.dtype], 0)

    def __setitem__(self, index: Operand, value: Value) -> None:
        emit(f"store {value}, {self.element(index)}, align {self.dtype.itemsize}")

    def load_raw(self, index: Operand, kind: str, lanes: int) -> Value:
        type = Value("", kind, lanes).type
        return emit(f"load {type}, {self.element(index)}, align {self.dtype.itemsize}", kind, lanes)

    def load(self, index: Operand, count: int = LANES) -> Value:
        """Lanes from `count` on are zero."""
        vector = self.load_raw(index, _STORED[self.dtype], count)
        if count < LANES:
            vector = vector.pick(list(range(LANES)))
        if self.dtype == torch.bfloat16:
            return (vector.cast("zext", "i32") << 16).cast("bitcast", "float")
        return vector.cast("fpext", "float") if self.dtype == torch.float16 else vector

    def store(self, index: Operand, vector: Value, count: int = LANES) -> None:
        """A narrower type gets the nearest value, and the even one in a tie."""
        if self.dtype == torch.bfloat16:
            bits = vector.cast("bitcast", "i32")
            vector = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).cast("trunc", "i16")
        elif self.dtype == torch.float16:
            vector = vector.cast("fptrunc", "half")
        self[index] = vector.pick(list(range(count))) if count < LANES else vector

    def prefetch(self, index: Operand) -> None:
        """Into the second-level cache. An index past the end is harmless."""
        emit(f"call void @llvm.prefetch({self.element(index)}, i32 0, i32 2, i32 1)")


@contextmanager
def when(condition: Value) -> Iterator[None]:
    label = f"when{len(_FUNCTION.get().lines)}"
    emit(f"br {condition}, label %{label}, label %{label}.end\n{label}:")
    yield
    emit(f"br label %{label}.end\n{label}.end:")


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    label = f"while{len(_FUNCTION.get().lines)}"
    emit(f"br label %{label}\n{label}:")
    with when(condition()):
        yield
        emit(f"br label %{label}\n{label}.unreachable:")


def loop(start: Operand, stop: Operand, step: int = 1) -> Iterator[Value]:
    """Like `range`, but at run time: it yields once, for the body to be recorded."""
    index = Variable(integer(start))
    with while_(lambda: index.value < stop):
        yield index.value
        index.value += step


def walk(count: Value, arrays: Sequence[tuple[Array, Operand]]) -> Iterator[list[Array]]:
    """A loop of `count` turns, after each of which every array's start moves on by its step."""
    addresses = [Variable(array.address) for array, _ in arrays]
    end = arrays[0][0].element(count * arrays[0][1])
    with while_(lambda: addresses[0].value.differs(end)):
        moved = [
            Array(a.value, array.dtype) for a, (array, _) in zip(addresses, arrays, strict=True)
        ]
        yield moved
        for address, array, (_, step) in zip(addresses, moved, arrays, strict=True):
            address.value = array.element(step)


def vectors(width: int) -> Iterator[tuple[Operand, int]]:
    """The start and length of each vector in a row. The last may be short."""
    whole = width - width % LANES
    for at in loop(0, whole, LANES):
        yield at, LANES
    if whole < width:
        yield whole, width - whole


def compile_function(body: Callable[..., None], *kinds: str) -> int:
    """Return the address of a C function that takes arguments of these kinds."""
    arguments = [Value(f"%a{number}", kind) for number, kind in enumerate(kinds)]
    token = _FUNCTION.set(function := _Function())
    try:
        body(*arguments)
    finally:
        _FUNCTION.reset(token)
    header = f"define void @kernel({', '.join(map(str, arguments))}) nounwind {{"
    lines = ["declare i32 @usleep(i32)", header, *function.stack, *function.lines, "ret void }"]
    return _machine_code("\n".join(lines))


def _machine_code(text: str) -> int:
    # A context of its own lets several engines compile at once.
    module = llvm.parse_assembly(text, llvm.create_context())
    module.verify()
    machine = _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    _modules.append(compiled := llvm.create_mcjit_compiler(module, machine))
    compiled.finalize_object()
    return int(compiled.get_function_address("kernel"))


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    cpu = "generic" if ARM else "x86-64-v4" if LANES == 16 else "x86-64-v3"
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(cpu, jit=True)
