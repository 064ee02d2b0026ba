"""A transformers model that computes packed steps, checked against its own stock forward pass."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from completiond.core.errors import StartupError, first_line
from completiond.engines.embedded import attention
from completiond.engines.embedded.attention import Packing, Probe
from completiond.engines.embedded.layout import Span
from completiond.engines.embedded.linear import pack_linear_layers
from completiond.engines.embedded.lora import Adapters
from completiond.engines.embedded.prefix_cache import MAX_PREFIXES

_LEAST_SLOTS = 64
_DTYPES = ("auto", "float32", "float", "bfloat16", "float16", "half")


class Options(BaseModel):
    """The engine's arguments. Those that vLLM also has go by its names."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str
    dtype: str = "auto"
    max_model_len: int | None = None
    revision: str | None = None
    tokenizer: str | None = None
    tokenizer_revision: str | None = None
    trust_remote_code: bool = False
    device: str | None = None
    kv_cache_mib: float = Field(2048, gt=0)
    max_num_seqs: int = Field(64, ge=1)
    max_num_batched_tokens: int = Field(512, ge=2)


def load_config(options: Options) -> PreTrainedConfig:
    config: PreTrainedConfig = AutoConfig.from_pretrained(
        options.model, revision=options.revision, trust_remote_code=options.trust_remote_code
    )
    return config


class Model:
    def __init__(self, options: Options, config: PreTrainedConfig) -> None:
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = torch.device(options.device or accelerator or "cpu")
        if options.dtype not in _DTYPES:
            raise StartupError(f"`dtype` should be one of {', '.join(_DTYPES)}.")
        on_cpu = self.device.type == "cpu"
        self._name = options.model
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            options.model,
            config=config,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            dtype="float32" if on_cpu and options.dtype == "auto" else options.dtype,
            attn_implementation="eager",
            output_loading_info=True,
        )
        self._model, report = loaded
        if missing := report["missing_keys"]:  # transformers fills them with random numbers.
            raise StartupError(f"{self._name} has no weights for {min(missing)}.")
        self._model.to(self.device).requires_grad_(False)
        self.dtype: torch.dtype = self._model.dtype

        # Ordinary tokens: the lowest ids are often untrained, and rounding errors grow on them.
        tokens: Any = self._model.get_input_embeddings().num_embeddings
        sample = [token % tokens for token in range(1000, 1024)]
        expected = self._model(self._row(sample), use_cache=False).logits[0]
        self.vocab_size: int = expected.shape[-1]
        if on_cpu and self.dtype == torch.float32:
            pack_linear_layers(self._model)
        self.adapters = Adapters(self._model)
        try:
            probe = self._probe()
            window = self._window(options.max_model_len, probe)
            self._pool = self._new_pool(options, probe, window)
            self._compare(sample, expected)
        except (TypeError, ValueError, RuntimeError, AttributeError, FloatingPointError) as error:
            self._refuse(f"it cannot be batched ({first_line(error)})")
        self.slots = self._pool.shape[1]
        self.window = min(window, self.slots)

    def forward(
        self, ids: list[int], spans: Sequence[Span], rows: list[int], adapters: Sequence[str | None]
    ) -> Tensor:
        """Compute the spans, whose tokens are `ids`. Each token has an entry in `adapters`.

        Return float32 logits for `rows` only. They last until the next call. Raise
        `FloatingPointError` unless all new keys and values are finite.
        """
        positions = [position for span in spans for position in range(span.start, span.end)]
        packing = Packing(self._pool, spans)
        ids, positions = np.array([ids, positions])[:, packing.order].tolist()
        rows = packing.order.argsort()[rows].tolist()
        self.adapters.select([adapters[token] for token in packing.order], rows)
        logits = self._call(ids, positions, rows, packing)
        if not packing.wrote_numbers:
            raise FloatingPointError("its keys and values overflow")
        return logits

    def check_device(self) -> None:
        """Raise if the device is unusable. After some errors, every later CUDA call fails."""
        self._row([0]).add(1).item()

    def _call(
        self, ids: list[int], positions: list[int], rows: list[int], packing: Packing | Probe
    ) -> Tensor:
        attention.CURRENT.set(packing)
        with sdpa_kernel(attention.KERNELS):
            output = self._model(
                input_ids=self._row(ids),
                position_ids=self._row(positions),
                logits_to_keep=self._row(rows or [0])[0],
                use_cache=False,
            )
        logits: Tensor = output.logits[0, : len(rows)].float()
        return logits

    def _row(self, values: list[int]) -> Tensor:
        return torch.tensor([values], device=self.device)

    def _probe(self) -> Probe:
        self._model.set_attn_implementation(attention.NAME)
        probe = Probe()
        self._call([5, 6], [0, 1], [1], probe)
        if len(set(probe.shapes)) != 1:
            self._refuse("its attention cannot be replaced, or differs between layers")
        if unsupported := probe.options.keys() & {"softcap", "s_aux", "position_bias"}:
            self._refuse(f"its attention needs {min(unsupported)}")
        return probe

    def _new_pool(self, options: Options, probe: Probe, window: int) -> Tensor:
        layers, (heads, size) = len(probe.shapes) // 2, probe.shapes[0]
        slots = int(
            options.kv_cache_mib * 2**20 / (layers * 2 * heads * size * self.dtype.itemsize)
        )
        if slots < max(options.max_model_len or 0, _LEAST_SLOTS):
            raise StartupError(
                f"`kv_cache_mib` of {options.kv_cache_mib:g} holds only {slots} tokens of "
                f"{self._name}. Raise it with --engine-arg, or lower `max_model_len`."
            )
        slots = min(slots, window * (options.max_num_seqs + MAX_PREFIXES))
        return torch.empty(layers, slots, 2, heads, size, dtype=self.dtype, device=self.device)

    def _compare(self, sample: list[int], expected: Tensor) -> None:
        """Some architectures go wrong without raising, so run one beside a second sequence."""
        own, other = np.arange(2 * len(sample)).reshape(2, -1)
        logprobs = []
        for start, end in ((0, 14), (14, 23), (23, 24)):
            size = end - start
            spans = [Span(other, start, end), Span(own, start, end)]
            ids = sample[::-1][start:end] + sample[start:end]
            logits = self.forward(ids, spans, list(range(size, 2 * size)), [None] * len(ids))
            logprobs.append(logits.log_softmax(-1))
        gap = (torch.cat(logprobs) - expected.float().log_softmax(-1)).abs().mean()
        if not gap < (1e-3 if self.dtype == torch.float32 else 0.25):
            self._refuse(f"batched logprobs differ from the stock ones by {gap:.2g}")

    def _window(self, asked: int | None, probe: Probe) -> int:
        config = self._model.config.get_text_config()
        limits = [
            getattr(config, name, None)
            for name in ("max_position_embeddings", "attention_chunk_size")
        ]
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            # Past this length its frequencies depend on the longest sequence in the batch.
            limits.append(rope.get("original_max_position_embeddings"))
        kinds = getattr(config, "layer_types", None)
        if (not kinds or "sliding_attention" in kinds) and "sliding_window" not in probe.options:
            # The model would apply its sliding window through a mask, which we never see.
            limits.append(getattr(config, "sliding_window", None))
        longest: int | None = min(filter(None, limits), default=None)
        if asked and longest and asked > longest:
            raise StartupError(f"`max_model_len` is {asked}, but {self._name} allows {longest}.")
        return asked or longest or 2048

    def _refuse(self, reason: str) -> NoReturn:
        raise StartupError(
            f"The embedded engine cannot run {self._name}: {reason}. Use the vllm engine."
        )
