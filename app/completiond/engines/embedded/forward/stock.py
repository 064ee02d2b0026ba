"""A step of one sequence, through the model's stock pass and cache. It serves any causal model."""

from collections.abc import Sequence
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from completiond.core.errors import CompletionError
from completiond.engines.base import Adapter
from completiond.engines.embedded.forward.layout import Span
from completiond.engines.embedded.forward.lora import Hooks

_TAKES_PIECES = ("lfm2", "qwen3_5", "qwen3_5_text")
"""Recurrent models that are tested to go on from their state with several tokens at once. Others,
such as Mamba, may silently start from an empty state unless they are given a single token."""


class StockDecoder:
    def __init__(self, model: Any, *, cached: bool) -> None:
        """Unless `cached`, each step computes its sequence from the start."""
        self._model, self._cached = model, cached
        self._parameters = signature(model.forward).parameters
        names = (name for name in ALL_CACHE_NAMES if name in self._parameters)
        self._cache_name = next(names, "past_key_values")
        recurrent = getattr(model, "_is_stateful", False)
        self._takes_pieces = not recurrent or model.config.model_type in _TAKES_PIECES
        self._hooks = Hooks(model)
        self.adapters = self._hooks.adapters

    def add_adapter(self, adapter: Adapter) -> None:
        if skipped := self._never_called(set(adapter.layers)):
            raise CompletionError(
                f"The adapter changes {min(skipped)}, which this model does not run as a layer. "
                "Merge the adapter into the weights instead."
            )
        self._hooks.add(adapter)

    def remove_adapter(self, digest: str) -> None:
        self._hooks.remove(digest)

    def forward(self, ids: list[int], spans: Sequence[Span], rows: list[int]) -> Tensor:
        """`rows` are the last ones of the one span."""
        (span,) = spans
        state = span.state
        assert state is not None
        self._hooks.select_all(span.adapter)
        if not self._cached:
            state["ids"] = state.get("ids", []) + ids
            logits = self._call(state["ids"], len(rows), {})
        elif self._takes_pieces or span.start == 0:
            logits = self._call(ids, len(rows), state)
        else:
            first = len(ids) - len(rows)
            each = [self._call([id], 0 if at < first else 1, state) for at, id in enumerate(ids)]
            logits = torch.cat(each)
        if logits.isnan().any():
            raise FloatingPointError("its logits are not numbers")
        return logits

    def bytes_per_token(self) -> int:
        """How fast a sequence's cache grows. A recurrent state does not grow at all."""
        sizes = []
        for length in (2, 3):
            state: dict[str, Any] = {}
            self._call([5] * length, 0, state)
            sizes.append(_bytes(state, set()))
        return sizes[1] - sizes[0]

    def _call(self, ids: list[int], wanted: int, state: dict[str, Any]) -> Tensor:
        """Return the last `wanted` rows of logits, and leave the new cache in `state`."""
        options = {"use_cache": self._cached, **state}
        if "logits_to_keep" in self._parameters:
            options["logits_to_keep"] = max(wanted, 1)  # Zero would keep them all.
        output = self._model(torch.tensor([ids], device=self._model.device), **options)
        if self._cached:
            state[self._cache_name] = getattr(output, self._cache_name)
        logits: Tensor = output.logits[0]
        return logits[len(logits) - wanted :].float()

    def _never_called(self, names: set[str]) -> set[str]:
        """Some models read a layer's weight and never call it, so a hook there would do nothing."""
        # A token passes through only some experts, so a trial says nothing about them.
        layers = {self._model.get_submodule(n): n for n in names if "experts" not in n}
        left = set(layers.values())
        hooks = [
            layer.register_forward_hook(lambda called, *_: left.discard(layers[called]))
            for layer in layers
        ]
        try:
            self._hooks.select_all(None)
            self._call([5, 6], 1, {})
        finally:
            for hook in hooks:
                hook.remove()
        return left


def _bytes(value: Any, seen: set[int]) -> int:
    """Of all tensors within it. Caches have no common way to tell their size."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_bytes(part, seen) for part in value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes(part, seen) for part in parts.values())
