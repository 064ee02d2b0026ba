"""A step through transformers' own modules. It serves any device, for listed families."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from completiond.engines.base import Adapter
from completiond.engines.embedded.forward import attention
from completiond.engines.embedded.forward.attention import Packing, Probe
from completiond.engines.embedded.forward.layout import Span, token_adapters
from completiond.engines.embedded.forward.lora import Hooks


class ModuleDecoder:
    def __init__(self, model: Any, pool: Tensor) -> None:
        self._model, self._pool = model, pool
        self._hooks = Hooks(model)
        self.adapters = self._hooks.adapters

    def add_adapter(self, adapter: Adapter) -> None:
        self._hooks.add(adapter)

    def remove_adapter(self, digest: str) -> None:
        self._hooks.remove(digest)

    def forward(self, ids: list[int], spans: Sequence[Span], rows: list[int]) -> Tensor:
        positions = [position for span in spans for position in range(span.start, span.end)]
        packing, adapters = Packing(self._pool, spans), token_adapters(spans)
        ids, positions = np.array([ids, positions])[:, packing.order].tolist()
        rows = packing.order.argsort()[rows].tolist()
        self._hooks.select([adapters[token] for token in packing.order])
        logits = _call(self._model, ids, positions, rows, packing)
        if not packing.wrote_numbers:
            raise FloatingPointError("its keys and values overflow")
        return logits


def probe_attention(model: Any) -> Probe:
    """Give the model our attention, and learn what its layers ask of it."""
    model.set_attn_implementation(attention.NAME)
    _call(model, [5, 6], [0, 1], [1], probe := Probe())
    return probe


def _call(
    model: Any, ids: list[int], positions: list[int], rows: list[int], packing: Packing | Probe
) -> Tensor:
    attention.CURRENT.set(packing)
    tokens = torch.tensor([[ids], [positions]], device=model.device)
    kept = torch.tensor(rows or [0], device=tokens.device)
    with sdpa_kernel(attention.KERNELS):
        output = model(
            input_ids=tokens[0], position_ids=tokens[1], logits_to_keep=kept, use_cache=False
        )
    logits: Tensor = output.logits[0, : len(rows)].float()
    return logits
