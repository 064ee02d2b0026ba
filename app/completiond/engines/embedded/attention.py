"""Attention over many sequences packed into one row, each with keys and values of its own.

A sequence's memory has the shape [layers, 2, key-value heads, positions, head size].
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "completiond_packed"


class Span(NamedTuple):
    """The positions of one sequence that a step computes."""

    memory: Tensor
    start: int
    end: int


class Probe:
    """Stands in for a `Packing` to learn what a model's layers ask of attention."""

    def __init__(self) -> None:
        self.shapes: list[tuple[int, int]] = []
        self.options: dict[str, Any] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        self.shapes += [(tensor.shape[1], tensor.shape[3]) for tensor in (key, value)]
        self.options |= {name: value for name, value in options.items() if value is not None}
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3])


class Packing:
    """One forward pass. Spans of a single token come first."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = spans
        self._sizes = [span.end - span.start for span in spans]
        self._singles = self._sizes.count(1)
        self._masks: dict[tuple[int, int | None], Tensor] = {}
        # Making the views for all layers at once costs a fraction of slicing in each.
        views = [
            (memory[:, :, :, start:end], memory[:, :1, :, :end], memory[:, 1:, :, :end])
            for memory, start, end in spans
        ]
        targets, keys, values = (
            zip(*(view.unbind() for view in kind), strict=True) for kind in zip(*views, strict=True)
        )
        self._layers = zip(targets, keys, values, strict=True)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        targets, keys, values = next(self._layers)
        torch._foreach_copy_(targets, torch.cat((key, value)).split_with_sizes(self._sizes, 2))
        scale, window = options.get("scaling"), options.get("sliding_window")
        _, heads, _, size = query.shape
        singles = self._singles
        outputs = []
        if singles:
            # The heads that share a key-value head pass as that head's several queries.
            queries = (
                query[0, :, :singles].transpose(0, 1).reshape(singles, 1, key.shape[1], -1, size)
            )
            for q, k, v in zip(queries.unbind(), keys, values, strict=False):
                seen = (k[:, :, -window:], v[:, :, -window:]) if window else (k, v)
                outputs.append(scaled_dot_product_attention(q, *seen, scale=scale))
            outputs = [torch.cat(outputs).reshape(1, singles, heads, size)]
        at = singles
        for number in range(singles, len(self._spans)):
            q = query[:, :, at : at + self._sizes[number]]
            mask = self._mask(number, window, q)
            output = scaled_dot_product_attention(
                q, keys[number], values[number], mask, scale=scale, enable_gqa=True
            )
            outputs.append(output.transpose(1, 2))
            at += self._sizes[number]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)

    def _mask(self, number: int, window: int | None, like: Tensor) -> Tensor:
        """Explicit, because `is_causal` lines up wrongly once a prefix is in memory."""
        if (number, window) not in self._masks:
            _, start, end = self._spans[number]
            forbidden = like.new_full((end - start, end), -torch.inf)
            mask = forbidden.triu(start + 1)
            self._masks[number, window] = mask + forbidden.tril(start - window) if window else mask
        return self._masks[number, window]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    packing: Packing | Probe,
    **options: Any,
) -> tuple[Tensor, None]:
    return packing.attend(query, key, value, options), None


AttentionInterface.register(NAME, _attend)
