"""A list of kernel calls that a team of threads runs with no Python in between.

A call is cut into parts, and any thread takes the next one. So a thread that the system has set
aside holds the others up only while it has a part in hand. The team is torch's OpenMP team, since
two pools would spin against each other.
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from completiond.engines.embedded.cpu import jit
from completiond.engines.embedded.cpu.jit import (
    Array,
    Value,
    Variable,
    emit,
    integer,
    loop,
    when,
    while_,
)

_start_team: Any = jit.SUPPORTED and getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
AVAILABLE = bool(_start_team)

# Work is counted in the multiply-adds of a matrix product that would take as long.
_WORTH_SHARING = 2**16
_PART = 2**22
_MOST_PARTS = 16
"""For each thread."""
_SPINS = 4000
"""A wait this long, at most some 0.3 ms, means that a thread lacks a core. Sleeping frees one."""
_NAP_MICROSECONDS = 50
_FIELDS = 24


class Part(NamedTuple):
    """What a kernel is to do: its share of the work on `rows` rows, from row `first` on."""

    first: Value
    rows: Value
    number: Value
    parts: Value

    def share(self, units: Value) -> Iterator[Value]:
        return loop(units * self.number // self.parts, units * (self.number + 1) // self.parts)

    def own_rows(self) -> Iterator[Value]:
        for row in self.share(self.rows):
            yield self.first + row


class Program:
    def __init__(self) -> None:
        self._calls: list[list[int]] = []
        self._table = np.empty(0, np.int64)
        self._tensors: list[Tensor] = []  # The table holds their addresses.
        self._scratch: dict[tuple[int, ...], Tensor] = {}

    def scratch(self, *shape: int) -> Tensor:
        """Floats that one call leaves for the next. Those of one shape are the same memory."""
        if shape not in self._scratch:
            self._scratch[shape] = torch.empty(shape)
        return self._scratch[shape]

    def add(
        self,
        kernel: Callable[..., None],
        rows: Tensor,
        cost: int,
        *arguments: Tensor | int,
        wait: bool = True,
        **constants: Any,
    ) -> None:
        """Append `kernel(part, *arguments, **constants)`, compiled for these types and constants.

        `rows` holds the first row and the row count, and may change between runs. `cost` is the
        work for one row. Without `wait`, the call may overlap those since the last that waited.
        """
        fields: list[int] = []
        types: list[tuple[torch.dtype, int] | None] = []
        for argument in arguments:
            if isinstance(argument, Tensor):
                is_strided = argument.shape[-1] > 1 and argument.stride(-1) != 1
                if is_strided or not argument.is_cpu:
                    raise ValueError("a kernel takes only contiguous rows in the CPU's memory")
                fields += [argument.data_ptr(), *argument.stride()[:-1]]
                types.append((argument.dtype, argument.ndim))
                self._tensors.append(argument)
            else:
                fields.append(argument)
                types.append(None)
        if 4 + len(fields) > _FIELDS:
            raise ValueError(f"{kernel.__name__} has more arguments than a call has room for")
        self._tensors.append(rows)
        call = [_compile(kernel, *types, **constants), rows.data_ptr(), cost, wait, *fields]
        self._calls.append(call + [0] * (_FIELDS - len(call)))

    def run(self) -> None:
        """The GIL is released meanwhile."""
        if len(self._table) != len(self._calls):
            self._table = np.array(self._calls, np.int64)
        threads = torch.get_num_threads()
        state = np.zeros(4 + len(self._calls), np.int64)
        state[:3] = self._table.ctypes.data, len(self._calls), threads
        _start_team(ctypes.c_void_p(_worker()), ctypes.c_void_p(state.ctypes.data), threads, 0)


@cache
def _compile(
    kernel: Callable[..., None], *types: tuple[torch.dtype, int] | None, **constants: Any
) -> int:
    def body(address: Value, first: Value, rows: Value, number: Value, parts: Value) -> None:
        fields = (Array(address, torch.int64)[at] for at in range(4, _FIELDS))
        arguments = [
            Array.of(next(fields), type[0], *[next(fields) for _ in range(type[1] - 1)])
            if type
            else next(fields)
            for type in types
        ]
        kernel(Part(first, rows, number, parts), *arguments, **constants)

    return jit.compile_function(body, "ptr", "i64", "i64", "i64", "i64")


@cache
def _worker() -> int:
    return jit.compile_function(_work, "ptr")


def _work(address: Value) -> None:
    """What each thread runs.

    The state holds the table, its length and the thread count. Then come two kinds of counter: of
    all parts that are done, and for each call of its parts that have been taken.
    """
    state = Array(address, torch.int64)
    table, threads, done = Array.of(state[0], torch.int64, _FIELDS), state[2], state.element(3)
    issued, needed = Variable(integer(0)), Variable(integer(0))
    for index in loop(0, state[1]):
        call = table.at(index)
        first, rows = Array.of(call[1])[0], Array.of(call[1])[1]
        with when(call[3] > 0):
            needed.value = issued.value
        with when(rows > 0):
            work = rows * call[2]
            each = jit.minimum(work // (threads * _PART) + 1, _MOST_PARTS)
            parts = jit.where(work < _WORTH_SHARING, 1, threads * each)
            _wait_for(done, needed.value)
            number = Variable(_increment(taken := state.element(index + 4)))
            with while_(lambda: number.value < parts):  # noqa: B023
                arguments = f"{call.address}, {first}, {rows}, {number.value}, {parts}"
                emit(f"call void {Array.of(call[0]).address.name}({arguments})")
                _increment(done)
                number.value = _increment(taken)
            issued.value += parts


def _increment(counter: Value) -> Value:
    return emit(f"atomicrmw add {counter}, i64 1 acq_rel", "i64")


def _wait_for(counter: Value, target: Value) -> None:
    spins = Variable(integer(0))
    with while_(lambda: emit(f"load atomic i64, {counter} acquire, align 8", "i64") < target):
        spins.value += 1
        emit(f"call void @llvm.{'aarch64.isb(i32 15)' if jit.ARM else 'x86.sse2.pause()'}")
        with when(spins.value > _SPINS):
            emit(f"call i32 @usleep(i32 {_NAP_MICROSECONDS})", "i32")
