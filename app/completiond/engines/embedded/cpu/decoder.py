"""A whole step as one program of kernels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from completiond.engines.base import Adapter
from completiond.engines.embedded.cpu import attention
from completiond.engines.embedded.cpu.architectures import ARCHITECTURES
from completiond.engines.embedded.cpu.graph import Graph, Updates
from completiond.engines.embedded.cpu.products.matmul import FloatMatrix, Matrix
from completiond.engines.embedded.forward.layout import Span, token_adapters
from completiond.engines.embedded.forward.lora import read_updates


class FusedDecoder:
    """Activations are float32 whatever the model's dtype, which is that of weights and the pool."""

    def __init__(self, model: Any, pool: Tensor, windows: Sequence[int | None]) -> None:
        """The model's linear layers and embeddings are packed."""
        kind = model.config.model_type
        if kind not in ARCHITECTURES:
            raise NotImplementedError(f"there are no kernels for {type(model).__name__}")
        self._model, self._pool, self._windows = model, pool, windows
        self.adapters: dict[str, Updates] = {}
        embedding = model.get_input_embeddings()
        self._embedding_scale = getattr(embedding, "embed_scale", 1)
        self._embedding: Matrix = embedding.weight.matrix
        self._record(64)

    def add_adapter(self, adapter: Adapter) -> None:
        updates = read_updates(adapter).items()
        self.adapters[adapter.digest] = {
            name: (FloatMatrix(a), FloatMatrix(b)) for name, (a, b) in updates
        }
        self._record(self._graph.capacity)

    def remove_adapter(self, digest: str) -> None:
        self.adapters.pop(digest, None)
        self._record(self._graph.capacity)

    def forward(self, ids: list[int], spans: Sequence[Span], rows: list[int]) -> Tensor:
        count, adapters = len(ids), token_adapters(spans)
        if count > self._graph.capacity:
            self._record(max(count, 2 * self._graph.capacity))
        graph = self._graph
        spans = [span._replace(slots=np.ascontiguousarray(span.slots, np.int64)) for span in spans]
        self._check(ids, spans, rows)
        positions = np.concatenate([np.arange(start, end) for _, start, end, *_ in spans])
        tokens = torch.tensor(ids), torch.from_numpy(positions)
        for buffer, make in graph.inputs:
            buffer[:count] = make(*tokens)
        graph.slots.numpy()[:count] = np.concatenate([s[start:end] for s, start, end, *_ in spans])
        graph.wanted.numpy()[: len(rows)] = rows
        tiles = attention.tiles(spans, graph.group)
        graph.tiles.numpy()[: len(tiles)] = tiles
        graph.tile_range.numpy()[1] = len(tiles)
        graph.ranges.numpy()[:] = self._ranges(adapters)
        graph.wanted_range.numpy()[1] = len(rows)
        graph.overflowed.zero_()
        graph.program.run()
        if graph.overflowed:
            raise FloatingPointError("its keys and values overflow")
        return self._logits[: len(rows)]

    def _check(self, ids: list[int], spans: Sequence[Span], rows: list[int]) -> None:
        """The kernels check no bounds, so a slip here would corrupt memory."""
        for slots, start, end, *_ in spans:
            if not 0 <= start < end <= len(slots):
                raise ValueError(f"{len(slots)} slots do not hold positions {start} to {end}")
            # Without a sign, a negative slot is a very large one.
            if slots[:end].view(np.uint64).max() >= self._pool.shape[1]:
                raise ValueError("a slot is outside the pool")
        if len(ids) != sum(span.end - span.start for span in spans):
            raise ValueError("the spans do not have one position for each token")
        if min(ids) < 0 or max(ids) >= self._embedding.outputs:
            raise ValueError("a token is outside the embedding")
        if rows and (min(rows) < 0 or max(rows) >= len(ids)):
            raise ValueError("a wanted row is outside the step")

    def _ranges(self, digests: Sequence[str | None]) -> list[tuple[int, int]]:
        return [(0, len(digests))] + [
            (digests.index(digest), digests.count(digest)) if digest in digests else (0, 0)
            for digest in self.adapters
        ]

    def _record(self, capacity: int) -> None:
        model, embedding, scale = self._model, self._embedding, self._embedding_scale
        graph = Graph(model, self._pool, self._windows, self.adapters, capacity)
        x = graph.input(embedding.inputs, lambda ids, _: embedding.rows(ids) * scale)
        hidden = ARCHITECTURES[model.config.model_type](graph, model.base_model, x)
        self._logits = graph.linear(graph.keep_wanted(hidden), model.get_output_embeddings())
        self._graph = graph
