"""Load a model's weights a tensor at a time, so that memory holds about one copy of them."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.utils.peft_utils import find_adapter_config_file

from completiond.core.errors import StartupError
from completiond.engines.embedded.cpu import program
from completiond.engines.embedded.cpu.layers import pack_layers
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.gguf.loader import load_gguf
from completiond.engines.embedded.loading.options import Options

_DTYPES = ("auto", "float32", "float", "bfloat16", "float16", "half")
_NARROW = (torch.bfloat16, torch.float16)
_TOWERS = ("vision_tower", "audio_tower", "multi_modal_projector", "visual")
"""The parts of multimodal models that no text passes through."""


def load_weights(
    options: Options,
    config: PreTrainedConfig,
    kind: Any,
    device: torch.device,
    gguf: GgufFile | None,
) -> tuple[Any, torch.dtype]:
    """Return the model, which no longer depends on its files, and the dtype that it computes in."""
    if options.dtype not in _DTYPES:
        raise StartupError(f"`dtype` should be one of {', '.join(_DTYPES)}.")
    on_cpu = device.type == "cpu"
    if gguf:
        default = "float32" if on_cpu else "float16"
        dtype = getattr(torch, default if options.dtype == "auto" else options.dtype)
        model = load_gguf(gguf, config, dtype, pack=on_cpu and program.AVAILABLE)
        return model.to(device).requires_grad_(False), dtype
    widens = on_cpu and options.dtype in ("auto", "float32", "float")
    widens_later = widens and not hasattr(config, "quantization_config")
    # transformers' own threads would not be under a mode that this thread has entered.
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")
    with _without_adapter(options) as place, _StayNarrow() if widens_later else nullcontext():
        model, report = (kind or _auto_class(config)).from_pretrained(
            place,
            config=config,
            revision=options.revision,
            trust_remote_code=options.trust_remote_code,
            dtype="float32" if widens else options.dtype,
            attn_implementation="eager",
            output_loading_info=True,
        )
    if missing := report["missing_keys"]:  # transformers fills them with random numbers.
        raise StartupError(f"{options.model} has no weights for {min(missing)}.")
    dtype = torch.float32 if widens else model.dtype
    for name in _TOWERS:
        if isinstance(getattr(model.base_model, name, None), nn.Module):
            setattr(model.base_model, name, None)
    model.to(device).requires_grad_(False)
    if on_cpu:
        # RWKV rescales its weights in place, which packed ones do not allow.
        if program.AVAILABLE and config.model_type != "rwkv":
            pack_layers(model, dtype, _unmap)
        for tensor in chain(model.parameters(), model.buffers()):
            # A copy lets go of the file, which a trainer may overwrite.
            stored = tensor.data
            wide = widens and stored.dtype in _NARROW
            tensor.data = stored.to(dtype if wide else stored.dtype, copy=True)
            _unmap(stored)
    return model, dtype


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, which is most of the model's size, unless it is asked."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class _StayNarrow(TorchFunctionMode):
    """Leaves 16-bit matrices in their file while transformers builds a float32 model around them.

    Loading it in 16 bits instead would round its buffers, and any weights that have 32.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        widening = func is Tensor.to and kwargs.get("dtype") == torch.float32
        if widening and args[0].dtype in _NARROW and args[0].ndim > 1:
            return args[0]
        return func(*args, **kwargs)


def _unmap(tensor: Tensor) -> None:
    """If it lies in a mapped file, give up its pages. A later read would fetch them again."""
    if sys.platform != "linux" or tensor.nbytes < 2**20:
        return
    start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, _, _, _, inode, *_ = line.split()
        low, high = (int(address, 16) for address in addresses.split(b"-"))
        if low <= start and end <= high and inode != b"0":
            start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
            pages = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED)
            return


def _auto_class(config: PreTrainedConfig) -> Any:
    """Some multimodal models have no class for text alone."""
    kind = type(config)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING and kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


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
