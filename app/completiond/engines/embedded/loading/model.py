"""A transformers model with the fastest decoder that is known to compute it rightly."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from completiond.core.errors import StartupError, first_line
from completiond.engines.embedded.cpu import program
from completiond.engines.embedded.cpu.architectures import ARCHITECTURES
from completiond.engines.embedded.cpu.decoder import FusedDecoder
from completiond.engines.embedded.forward.layout import Span
from completiond.engines.embedded.forward.modules import ModuleDecoder, probe_attention
from completiond.engines.embedded.forward.stock import StockDecoder
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.loading.options import Options
from completiond.engines.embedded.loading.weights import load_weights, return_freed_memory
from completiond.engines.embedded.scheduling.prefix_cache import MAX_PREFIXES

log = logging.getLogger(__name__)
PACKED = (
    *ARCHITECTURES,
    *("gemma", "granite", "mixtral", "olmo2", "phi", "qwen3_moe", "smollm3"),
)
"""The families whose packed pass is tested. It is wrong for some others without raising, and for
some only late in a text, so no check at load could stand in for this list."""
_POSITION_LIMITS = (
    *("max_position_embeddings", "max_seq_len", "max_target_positions", "n_positions"),
    *("max_sequence_length", "max_seq_length", "seq_length", "model_max_length"),
)
_LEAST_SLOTS = 64
_NO_KERNELS = "the kernels need a CPU with AVX2 or arm64, on Linux or macOS"
_FAILURES = (TypeError, ValueError, RuntimeError, AttributeError, LookupError, FloatingPointError)


class LoadedModel:
    decoder: FusedDecoder | ModuleDecoder | StockDecoder
    slots: int

    def __init__(
        self,
        options: Options,
        config: PreTrainedConfig,
        kind: Any = None,
        gguf: GgufFile | None = None,
    ) -> None:
        """`kind` is the class that the first weights had, if these are a trainer's later ones."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = torch.device(options.device or accelerator or "cpu")
        self._options, self._name = options, options.model
        self._model, self.dtype = load_weights(options, config, kind, self.device, gguf)
        self.kind = type(self._model)
        self._has_kernels = self.device.type == "cpu" and program.AVAILABLE
        self.window, self.short_window = self._window(options.max_model_len)

        # Ordinary tokens: the lowest ids are often untrained, and rounding errors grow on them.
        size = self._model.get_input_embeddings().num_embeddings
        self._sample = [token % size for token in range(1000, 1008)]
        expected = self._model(self._row(self._sample), use_cache=False).logits[0]
        self.vocab_size: int = expected.shape[-1]
        if why_unpacked := self._pack(expected):
            self._use_stock_pass(expected, why_unpacked)
        self.deterministic = isinstance(self.decoder, FusedDecoder)
        in_torch = f"{torch.backends.cpu.get_cpu_capability()} packed={self._has_kernels}"
        if why_unpacked:
            in_torch += " stock"
        self.arithmetic = "fused" if self.deterministic else in_torch
        """Which code does the sums, since each rounds in its own way."""
        if self.device.type == "cpu":
            return_freed_memory()
        if self.slots < self.window:
            self.window = self.slots
            self.short_window = "The server's `kv_cache_mib` has no room for a longer text."
        if self.short_window:
            log.warning("The window is %d tokens. %s", self.window, self.short_window)

    @property
    def packs(self) -> bool:
        """Whether a pass may hold several sequences, and they may share the slots of a prefix."""
        return not isinstance(self.decoder, StockDecoder)

    def forward(self, ids: list[int], spans: Sequence[Span], rows: list[int]) -> Tensor:
        """Compute the spans, whose tokens are `ids`.

        The spans of one adapter must be next to each other, and there is only one span unless
        the model `packs`. Return float32 logits for `rows` only, which ascend. They last until the
        next call. Raise `FloatingPointError` unless all new keys and values are finite.
        """
        return self.decoder.forward(ids, spans, rows)

    def check_device(self) -> None:
        """Raise if the device is unusable. After some errors, every later CUDA call fails."""
        self._row([0]).add(1).item()

    def _pack(self, expected: Tensor) -> str | None:
        """Take a decoder that packs sequences into one pass, or say why not."""
        family = self._model.config.model_type
        if family not in PACKED or not self.kind.__module__.startswith("transformers."):
            return f"the batched pass is not known to be right for {self.kind.__name__}"
        try:
            probe = probe_attention(self._model)
            if len(set(probe.shapes)) != 1:
                raise ValueError("its attention differs between layers")
            layers, (heads, size) = len(probe.shapes) // 2, probe.shapes[0]
            self.slots = self._count_slots(layers * 2 * heads * size * self.dtype.itemsize)
            shape = (layers, self.slots, 2, heads, size)
            pool = torch.empty(shape, dtype=self.dtype, device=self.device)
            if why_unfused := self._fuse(pool, probe.windows, expected):
                self.decoder = ModuleDecoder(self._model, pool)
                self._compare(expected)
                log.warning("Logprobs of %s will vary with the batch: %s", self._name, why_unfused)
        except _FAILURES as error:
            self._model.set_attn_implementation("eager")
            return f"it cannot be batched ({first_line(error)})"
        return None

    def _fuse(self, pool: Tensor, windows: list[int | None], expected: Tensor) -> str | None:
        """Take the fused decoder if it is right and the same in two schedules, or say why not."""
        if not self._has_kernels:
            return _NO_KERNELS
        try:
            self.decoder = FusedDecoder(self._model, pool, windows)
            in_pieces, size = self._compare(expected), len(self._sample)
            span = Span(np.arange(size), 0, size)
            whole = self.forward(self._sample, [span], list(range(size)))
        except _FAILURES as error:
            return first_line(error)
        if not torch.equal(whole.log_softmax(-1), in_pieces):
            return "they were not the same alone as beside another sequence"
        return None

    def _use_stock_pass(self, expected: Tensor, why: str) -> None:
        try:
            self.decoder = StockDecoder(self._model, cached=True)
            self._compare(expected)
        except _FAILURES as cache_error:
            why += f". Its cache is of no use ({first_line(cache_error)}), so steps start afresh"
            self.decoder = StockDecoder(self._model, cached=False)
            try:
                self._compare(expected)
            except _FAILURES as error:
                raise StartupError(
                    f"{self._name} does not run as a causal model: given a text in pieces, "
                    f"{first_line(error)}."
                ) from None
        self.slots = self._count_slots(max(self.decoder.bytes_per_token(), 1))
        log.warning(
            "%s runs one sequence at a time and without a prefix cache, which is slower: %s.",
            self._name,
            why,
        )

    def _row(self, values: list[int]) -> Tensor:
        return torch.tensor([values], device=self.device)

    def _count_slots(self, bytes_per_token: int) -> int:
        options = self._options
        slots = int(options.kv_cache_mib * 2**20 / bytes_per_token)
        if slots < max(options.max_model_len or 0, _LEAST_SLOTS):
            raise StartupError(
                f"`kv_cache_mib` of {options.kv_cache_mib:g} holds only {slots} tokens of "
                f"{self._name}. Raise it with --engine-arg, or lower `max_model_len`."
            )
        return min(slots, self.window * (options.max_num_seqs + MAX_PREFIXES))

    def _compare(self, expected: Tensor) -> Tensor:
        """Run the sample in pieces beside a second sequence, and return its logprobs."""
        sample, logprobs = self._sample, []
        own, other = (Span(s, 0, 0, state={}) for s in np.arange(2 * len(sample)).reshape(2, -1))
        for start, end in ((0, 4), (4, 7), (7, 8)):
            size, ids = end - start, sample[::-1][start:end] + sample[start:end]
            spans = [span._replace(start=start, end=end) for span in (other, own)]
            if self.packs:
                logits = self.forward(ids, spans, list(range(size, 2 * size)))
            else:
                self.forward(ids[:size], spans[:1], [])
                logits = self.forward(ids[size:], spans[1:], list(range(size)))
            logprobs.append(logits.log_softmax(-1))
        gap = (torch.cat(logprobs) - expected.float().log_softmax(-1)).abs().mean()
        if not gap < (1e-3 if self.dtype == torch.float32 else 0.25):
            raise ValueError(f"logprobs differ from the stock ones by {gap:.2g}")
        return torch.cat(logprobs)

    def _window(self, asked: int | None) -> tuple[int, str]:
        """Its size, and why if that is less than the model's."""
        config = self._model.config.get_text_config()
        longest, reason = _count_positions(self._model), ""
        rope = getattr(config, "rope_parameters", None) or {}
        # Past this length the frequencies change, and every key in a cache would be stale.
        short = rope.get("original_max_position_embeddings")
        if rope.get("rope_type") == "longrope" and short and short < longest:
            longest = short
            reason = "The model's longrope acts past that, which only the vllm engine computes."
        if asked and longest and asked > longest:
            problem = f"`max_model_len` is {asked}, but {self._name} allows {longest}. {reason}"
            raise StartupError(problem.rstrip())
        return (asked, "") if asked else (longest or 2048, reason)


def _count_positions(model: Any) -> int:
    """The longest text that it takes, or 0 if its config states no limit."""
    config = model.config.get_text_config()
    kind = type(config)
    # A config.json may keep names from older code, which transformers' own classes do not read.
    names = [name for name in _POSITION_LIMITS if hasattr(kind, name)]
    if not kind.__module__.startswith("transformers."):
        names = list(_POSITION_LIMITS)
    stated = (getattr(config, name, None) for name in [*names, "max_position_embeddings"])
    longest = max(next(filter(None, stated), 0), 0)
    # RoBERTa and its relatives number their positions from after the padding token's id.
    embeddings: Any = getattr(model.base_model, "embeddings", None)
    if hasattr(embeddings, "create_position_ids_from_input_ids"):
        longest -= embeddings.padding_idx + 1
    return int(longest)
