"""The operations of a decoder, recorded as a program for steps of up to some number of tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from completiond.engines.embedded.cpu import attention, elementwise
from completiond.engines.embedded.cpu.elementwise import COST
from completiond.engines.embedded.cpu.jit import LANES
from completiond.engines.embedded.cpu.products.matmul import Matrix
from completiond.engines.embedded.cpu.program import Program

Updates = Mapping[str, tuple[Matrix, Matrix]]
"""An adapter's two matrices for each layer that it changes."""
_ONE_PLUS_WEIGHT = ("Gemma3RMSNorm", "NemotronLayerNorm1P")
_USUAL_KEYS = 1024
"""What a query is taken to see when work is shared out."""


class Graph:
    """Its tensors are buffers with a row for each token, which hold nothing until it runs.

    A module's result lasts until the same module of the next layer runs.
    """

    def __init__(
        self,
        model: Any,
        pool: Tensor,
        windows: Sequence[int | None],
        adapters: Mapping[str, Updates],
        capacity: int,
    ) -> None:
        self.program, self.capacity = Program(), capacity
        self._names = {module: name for name, module in model.named_modules()}
        self._layers, self._adapters = zip(pool.unbind(), windows, strict=True), adapters
        self._buffers: dict[tuple[str, int], Tensor] = {}
        _, _, _, self.kv_heads, self.head_size = pool.shape
        self.group: int = model.config.get_text_config().num_attention_heads // self.kv_heads

        # What each step fills in.
        self.ranges = torch.zeros(1 + len(adapters), 2, dtype=torch.int64)
        """The start and count of all tokens, and then of each adapter's."""
        self.wanted, self.slots = torch.zeros(2, capacity, dtype=torch.int64)
        self.tiles = torch.zeros(capacity * -(-self.group // LANES), 4, dtype=torch.int64)
        self.wanted_range, self.tile_range = torch.zeros(2, 2, dtype=torch.int64)
        self.overflowed = torch.zeros(1, dtype=torch.int64)
        self.inputs: list[tuple[Tensor, Callable[[Tensor, Tensor], Tensor]]] = []
        """Buffers, and what makes their contents of the ids and positions."""
        self._rows, *self._adapter_rows = self.ranges

    def input(self, width: int, make: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        self.inputs.append((buffer := self._buffer(f"input {len(self.inputs)}", width), make))
        return buffer

    def angles(self, frequencies: Tensor, scale: float) -> Tensor:
        """The cosines and sines of a rotary embedding."""

        def make(ids: Tensor, positions: Tensor) -> Tensor:
            angles = (positions[:, None].float() * frequencies.float()).double()
            return torch.cat((angles.cos(), angles.sin()), 1).float() * scale

        return self.input(2 * len(frequencies), make)

    def linear(self, x: Tensor, layer: Any) -> Tensor:
        return self.linears(x, layer)[0]

    def linears(self, x: Tensor, *layers: Any) -> list[Tensor]:
        """Layers with one input, which are computed side by side."""
        outputs = [self._output(layer, layer.matrix.outputs) for layer in layers]
        later = []
        for layer, out in zip(layers, outputs, strict=True):
            layer.matrix.multiply(
                self.program, self._rows, x, out, layer.bias, wait=layer is layers[0]
            )
            for updates, rows in zip(self._adapters.values(), self._adapter_rows, strict=True):
                if self._names[layer] in updates:
                    a, b = updates[self._names[layer]]
                    narrow = self._buffer(f"adapter {layers.index(layer)}", a.outputs)
                    a.multiply(self.program, rows, x, narrow, wait=False)
                    later.append((b, rows, narrow, out))
        for number, (b, rows, narrow, out) in enumerate(later):
            b.multiply(self.program, rows, narrow, out, out, wait=not number)
        return outputs

    def norm(self, x: Tensor, module: Any) -> Tensor:
        """Of each row, or of each head if the module is as wide as one or has a norm for each."""
        norms = getattr(module, "norms", [module])
        first, width = norms[0], len(norms[0].weight)
        weight = torch.stack([norm.weight for norm in norms]).float()
        weight += type(first).__name__ in _ONE_PLUS_WEIGHT
        bias = torch.zeros_like(weight)
        if getattr(first, "bias", None) is not None:
            bias = torch.stack([norm.bias for norm in norms]).float()
        _require(x.shape[1] % width == 0, f"a norm of {width}", x)
        out, heads = self._output(module, x.shape[1]), x.shape[1] // width
        self.program.add(
            elementwise.normalize,
            self._rows,
            2 * COST * x.shape[1],
            *(tensor.unflatten(1, (heads, width)) for tensor in (out, x)),
            *(tensor.expand(heads, -1) for tensor in (weight, bias)),
            heads,
            width=width,
            epsilon=first.eps if hasattr(first, "eps") else first.variance_epsilon,
            centered=isinstance(first, nn.LayerNorm),
        )
        return out

    def add(self, x: Tensor, other: Tensor) -> None:
        """To `x`, in place."""
        _require(x.shape == other.shape, "a sum", x, other)
        width = x.shape[1]
        self.program.add(elementwise.add, self._rows, COST * width, x, other, width=width)

    def activate(self, name: str, x: Tensor, *factors: Tensor) -> Tensor:
        if name not in elementwise.ACTIVATIONS:
            raise NotImplementedError(f"there is no kernel for the activation {name}")
        _require(all(factor.shape == x.shape for factor in factors), name, x, *factors)
        kernel, width = elementwise.activate, x.shape[1]
        self.program.add(kernel, self._rows, 2 * COST * width, x, *factors, width=width, name=name)
        return x

    def attend(self, qkv: list[Tensor], scale: float, angles: Tensor | None) -> Tensor:
        """The next layer's attention. Each of `qkv` is [rows, width] or [rows, heads, size]."""
        heads, size, (pool, window) = self.kv_heads, self.head_size, next(self._layers)
        q, k, v = (x.unflatten(1, (-1, size)) if x.ndim == 2 else x for x in qkv)
        fits = q.shape[1:] == (self.group * heads, size) and k.shape[1:] == v.shape[1:] == (
            heads,
            size,
        )
        _require(fits, f"attention with {heads} heads of {size} in the pool", q, k, v)
        if angles is not None:
            _require(angles.shape[1] <= size, f"a rotation of heads of {size}", angles)
            cos, sin = angles.chunk(2, 1)
            for x in (q, k):
                call = (self._rows, COST * x[0].numel(), x, cos, sin, x.shape[1])
                self.program.add(elementwise.rotate, *call, wait=x is q, half=cos.shape[1])
        stored = (pool, k, v, self.slots, self.overflowed)
        cost = 2 * COST * heads * size
        self.program.add(attention.store, self._rows, cost, *stored, heads=heads, size=size)
        out = self._buffer("attention", q[0].numel())
        self.program.add(
            attention.attend,
            self.tile_range,
            2 * _USUAL_KEYS * LANES * heads * size,
            *(out.unflatten(1, (-1, size)), q, pool, self.tiles),
            torch.tensor([scale], dtype=torch.float32),
            window or 2**31,
            heads=heads,
            group=self.group,
            size=size,
        )
        return out

    def keep_wanted(self, x: Tensor) -> Tensor:
        """From here on, only the rows whose logits are wanted are computed."""
        self._rows = self.wanted_range
        out, width = self._buffer("wanted", x.shape[1]), x.shape[1]
        kernel = elementwise.gather
        self.program.add(kernel, self._rows, COST * width, out, x, self.wanted, width=width)
        return out

    def _output(self, module: nn.Module, width: int) -> Tensor:
        return self._buffer(re.sub(r"\.\d+\.", ".", self._names[module]), width)

    def _buffer(self, name: str, width: int) -> Tensor:
        if (name, width) not in self._buffers:
            # Rows a multiple of 1 KiB apart would compete for a few sets of the cache.
            stride = width + 16 * (width % 256 == 0 and name != "lm_head")
            self._buffers[name, width] = torch.empty(self.capacity, stride)[:, :width]
        return self._buffers[name, width]


def _require(fits: bool, operation: str, *tensors: Tensor) -> None:
    """The kernels check no bounds, so shapes are checked as a program is built."""
    if not fits:
        shapes = " and ".join(str(list(tensor.shape[1:])) for tensor in tensors)
        raise ValueError(f"{operation} cannot take rows of {shapes}")
