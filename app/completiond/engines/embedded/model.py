"""A transformers model that computes packed steps, checked against its own stock forward pass."""

import ctypes
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import numpy as np
import torch
from huggingface_hub import snapshot_download
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.utils.peft_utils import find_adapter_config_file

from completiond.core.errors import StartupError, first_line
from completiond.engines.embedded.attention import Probe
from completiond.engines.embedded.cpu import program
from completiond.engines.embedded.cpu.decoder import FusedDecoder
from completiond.engines.embedded.cpu.matmul import pack_linear_layers
from completiond.engines.embedded.layout import Span
from completiond.engines.embedded.modules import ModuleDecoder, probe_attention
from completiond.engines.embedded.prefix_cache import MAX_PREFIXES

log = logging.getLogger(__name__)
_LEAST_SLOTS = 64
_DTYPES = ("auto", "float32", "float", "bfloat16", "float16", "half")
_NO_KERNELS = "the kernels need a CPU with AVX2 or arm64, on Linux or macOS"
_FAILURES = (TypeError, ValueError, RuntimeError, AttributeError, FloatingPointError)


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


class LoadedModel:
    def __init__(self, options: Options, config: PreTrainedConfig, kind: Any = None) -> None:
        """`kind` is the class that the first weights had, if these are a trainer's later ones."""
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        self.device = torch.device(options.device or accelerator or "cpu")
        if options.dtype not in _DTYPES:
            raise StartupError(f"`dtype` should be one of {', '.join(_DTYPES)}.")
        on_cpu = self.device.type == "cpu"
        self._name = options.model
        with _without_adapter(options) as place:
            loaded: Any = (kind or AutoModelForCausalLM).from_pretrained(
                place,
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
        self.kind = type(self._model)
        for module in self._model.modules():
            # Llama 4 would take a token's place in a packed step for its position. Within the
            # window that we allow it, this option changes nothing.
            if hasattr(module, "attn_temperature_tuning"):
                module.attn_temperature_tuning = False
        self.dtype: torch.dtype = self._model.dtype

        # Ordinary tokens: the lowest ids are often untrained, and rounding errors grow on them.
        embedding = self._model.get_input_embeddings()
        sample = [token % embedding.num_embeddings for token in range(1000, 1024)]
        expected = self._model(self._row(sample), use_cache=False).logits[0]
        self.vocab_size: int = expected.shape[-1]
        tied = self._model.get_output_embeddings().weight is embedding.weight
        if has_kernels := on_cpu and program.AVAILABLE:
            pack_linear_layers(self._model)
        self.decoder: FusedDecoder | ModuleDecoder
        try:
            probe = self._probe()
            window, self.short_window = self._window(options.max_model_len, probe)
            self._pool = self._new_pool(options, probe, window)
            why_unfused = self._fuse(probe, tied, sample, expected) if has_kernels else _NO_KERNELS
            if why_unfused:
                if kind:
                    self._copy_weights()  # The trainer may overwrite the files that they map.
                self.decoder = ModuleDecoder(self._model, self._pool)
                self._compare(sample, expected)
                log.warning("Logprobs of %s will vary with the batch: %s", self._name, why_unfused)
        except _FAILURES as error:
            self._refuse(f"it cannot be batched ({first_line(error)})")
        self.deterministic = not why_unfused
        in_torch = f"{torch.backends.cpu.get_cpu_capability()} packed={has_kernels}"
        self.arithmetic = in_torch if why_unfused else "fused"
        """Which code does the sums, since each rounds in its own way."""
        if on_cpu:
            return_freed_memory()
        self.slots = self._pool.shape[1]
        self.window = min(window, self.slots)
        if self.window < window:
            self.short_window = "The server's `kv_cache_mib` has no room for a longer text."
        if self.short_window:
            log.warning("The window is %d tokens. %s", self.window, self.short_window)

    def forward(self, ids: list[int], spans: Sequence[Span], rows: list[int]) -> Tensor:
        """Compute the spans, whose tokens are `ids`.

        The spans of one adapter must be next to each other. Return float32 logits for `rows`
        only, which ascend. They last until the next call. Raise `FloatingPointError` unless all
        new keys and values are finite.
        """
        return self.decoder.forward(ids, spans, rows)

    def check_device(self) -> None:
        """Raise if the device is unusable. After some errors, every later CUDA call fails."""
        self._row([0]).add(1).item()

    def _fuse(self, probe: Probe, tied: bool, sample: list[int], expected: Tensor) -> str | None:
        """Take the fused decoder if it is right and the same in two schedules, or say why not."""
        try:
            self.decoder = FusedDecoder(self._model, self._pool, probe.windows, tied=tied)
            in_pieces, size = self._compare(sample, expected), len(sample)
            span = Span(np.arange(size), 0, size)
            whole = self.forward(sample, [span], list(range(size)))
        except _FAILURES as error:
            return first_line(error)
        if not torch.equal(whole.log_softmax(-1), in_pieces):
            return "they were not the same alone as beside another sequence"
        # The decoder has its own embedding, and other weights would keep the checkpoint mapped.
        self._model.get_input_embeddings().weight.data = torch.empty(0)
        self._copy_weights()
        return None

    def _copy_weights(self) -> None:
        for weight in self._model.parameters():
            weight.data = weight.data.clone()

    def _row(self, values: list[int]) -> Tensor:
        return torch.tensor([values], device=self.device)

    def _probe(self) -> Probe:
        probe = probe_attention(self._model)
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

    def _compare(self, sample: list[int], expected: Tensor) -> Tensor:
        """Some architectures go wrong without raising, so run one beside a second sequence.

        Return its logprobs.
        """
        own, other = np.arange(2 * len(sample)).reshape(2, -1)
        logprobs = []
        for start, end in ((0, 14), (14, 23), (23, 24)):
            size = end - start
            spans = [Span(other, start, end), Span(own, start, end)]
            ids = sample[::-1][start:end] + sample[start:end]
            logprobs.append(self.forward(ids, spans, list(range(size, 2 * size))).log_softmax(-1))
        gap = (torch.cat(logprobs) - expected.float().log_softmax(-1)).abs().mean()
        if not gap < (1e-3 if self.dtype == torch.float32 else 0.25):
            raise ValueError(f"logprobs differ from the stock ones by {gap:.2g}")
        return torch.cat(logprobs)

    def _window(self, asked: int | None, probe: Probe) -> tuple[int, str]:
        """Its size, and why if that is less than the model's."""
        config = self._model.config.get_text_config()
        own = getattr(config, "max_position_embeddings", None)
        late = {name: size for name, size in _late_options(config, probe).items() if size}
        name = min(late, key=late.__getitem__, default=None)
        longest, reason = own, ""
        if name and not (own and own <= late[name]):
            longest = late[name]
            reason = f"The model's {name} acts past that, which only the vllm engine computes."
        if asked and longest and asked > longest:
            problem = f"`max_model_len` is {asked}, but {self._name} allows {longest}. {reason}"
            raise StartupError(problem.rstrip())
        return (asked, "") if asked else (longest or 2048, reason)

    def _refuse(self, reason: str) -> NoReturn:
        raise StartupError(
            f"The embedded engine cannot run {self._name}: {reason}. Use the vllm engine."
        )


@contextmanager
def _without_adapter(options: Options) -> Iterator[str]:
    """transformers would apply an adapter again that was left beside its merged weights."""
    folder = options.model
    if not find_adapter_config_file(folder, revision=options.revision):
        yield folder
        return
    if not Path(folder).is_dir():
        unused = ["adapter_*", "*/*"]
        folder = snapshot_download(folder, revision=options.revision, ignore_patterns=unused)
    with TemporaryDirectory() as view:
        for path in Path(folder).iterdir():
            if not path.name.startswith("adapter_"):
                Path(view, path.name).symlink_to(path.resolve())
        yield view


def _late_options(config: PreTrainedConfig, probe: Probe) -> dict[str, int | None]:
    """Options that we would get wrong past some length, which the check at load never reaches."""
    found = {name: getattr(config, name, None) for name in ("attention_chunk_size", "index_topk")}
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length its frequencies depend on the longest sequence in the batch.
        found["longrope"] = rope.get("original_max_position_embeddings")
    if getattr(config, "attn_temperature_tuning", False):
        found["floor_scale"] = config.floor_scale - 1
    kinds = getattr(config, "layer_types", None)
    if (not kinds or "sliding_attention" in kinds) and "sliding_window" not in probe.options:
        # The model would apply its sliding window through a mask, which we never see.
        found["sliding_window"] = getattr(config, "sliding_window", None)
    return found


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, which is most of the model's size, unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
