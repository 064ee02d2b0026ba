"""Attention over many sequences packed into one row, with keys and values in a shared pool.

The pool has the shape [layers, slots, 2, key-value heads, head size].
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from completiond.engines.embedded.forward.layout import Cascade, Span, arrange

NAME = "completiond_packed"
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN is left out. It builds a plan for each new number of keys, which is once a step."""


class Probe:
    """Stands in for a `Packing` to learn what a model's layers ask of attention."""

    def __init__(self) -> None:
        self.shapes: list[tuple[int, int]] = []
        self.windows: list[int | None] = []

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        self.shapes += [(tensor.shape[1], tensor.shape[3]) for tensor in (key, value)]
        self.windows.append(options.get("sliding_window"))
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


class Packing:
    """One forward pass."""

    def __init__(self, pool: Tensor, spans: Sequence[Span]) -> None:
        groups = arrange(spans)
        self.order = np.concatenate([cascade.tokens() for group in groups for cascade in group])
        """The spans' tokens, in the order in which the model must be given them."""
        self._layers = iter(pool.unbind())
        written = np.concatenate([slots[start:end] for slots, start, end, *_ in spans])
        self._written = torch.as_tensor(written[self.order], device=pool.device)
        self._groups = [_Group(cascades, pool.device) for cascades in groups]
        self._sums: list[Tensor] = []

    @property
    def wrote_numbers(self) -> bool:
        """Whether all keys and values so far were finite."""
        return bool(torch.stack(self._sums).isfinite().all())

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layer = next(self._layers)
        new = torch.cat((key, value))
        self._sums.append(new.sum(dtype=torch.float32))
        layer.index_copy_(0, self._written, new.permute(2, 0, 1, 3))
        queries = query[0].split_with_sizes([group.tokens for group in self._groups], 1)
        scale, window = options.get("scaling"), options.get("sliding_window")
        outputs = [
            group.attend(own, layer, scale, window)
            for group, own in zip(self._groups, queries, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


class _Group:
    """Cascades of one size, padded to the one with most keys."""

    def __init__(self, cascades: list[Cascade], device: torch.device) -> None:
        self._count, self._size = len(cascades), cascades[0].queries
        self.tokens = self._count * self._size
        width = cascades[-1].keys
        read = np.concatenate([cascade.slots(width) for cascade in cascades])
        self._read = torch.as_tensor(read, device=device)
        distances = np.stack([cascade.distances(width) for cascade in cascades])
        self._distances = torch.as_tensor(distances, device=device)[:, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(
        self, query: Tensor, layer: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        count, size = self._count, self._size
        _, _, kv_heads, width = layer.shape
        sharing = len(query) // kv_heads
        if window not in self._masks:
            hidden = (self._distances < 0) | (self._distances >= (window or 2**31))
            mask = query.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            self._masks[window] = mask.repeat(1, 1, sharing, 1)
        seen = layer.index_select(0, self._read).view(count, -1, 2, kv_heads, width)
        keys, values = seen.permute(2, 0, 3, 1, 4).unbind()
        # The heads that share a key-value head pass as further queries of that one head.
        query = (
            query.view(-1, count, size, width).transpose(0, 1).reshape(count, kv_heads, -1, width)
        )
        output = scaled_dot_product_attention(query, keys, values, self._masks[window], scale=scale)
        return (
            output.reshape(count, -1, size, width)
            .transpose(1, 2)
            .reshape(1, self.tokens, -1, width)
        )


CURRENT = ContextVar[Packing | Probe]("packing")
"""The pass under way. Not all models hand a keyword argument down to their attention."""


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    return CURRENT.get().attend(query, key, value, options), None


AttentionInterface.register(NAME, _attend)
