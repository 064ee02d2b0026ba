"""Build a transformers model from a GGUF file, a tensor at a time."""

import logging
from typing import Any

import numpy as np
import torch
from gguf import MODEL_ARCH_NAMES, dequantize, get_tensor_name_map
from numpy.typing import NDArray
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

from completiond.core.errors import StartupError, shown
from completiond.engines.embedded.cpu.layers import install
from completiond.engines.embedded.cpu.products.formats import FORMATS
from completiond.engines.embedded.cpu.products.matmul import FloatMatrix, Matrix
from completiond.engines.embedded.cpu.products.quantized import QuantizedMatrix
from completiond.engines.embedded.gguf.file import GgufFile

log = logging.getLogger(__name__)
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_ROPE_DIVISORS = "rope_freqs.weight"
"""How a file states Llama 3's scaling of positions."""
_VISION = ("v.", "mm.")
"""Ollama keeps Gemma 3's tower for images in the same file, and no text passes through it."""


def load_gguf(file: GgufFile, config: PreTrainedConfig, dtype: torch.dtype, *, pack: bool) -> Any:
    """Unless `pack`, which needs the kernels, every weight is widened to `dtype`."""
    kind: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    names, state, later = _match(file, kind, config), {}, {}
    for name, stored in names.items():
        if pack and len(shape := file.tensors[stored].shape) == 2:
            state[name] = torch.zeros(1, dtype=dtype).expand(shape)  # This takes no memory.
            later[name.removesuffix(".weight")] = stored
        else:
            state[name] = _floats(file, stored, config).to(dtype)
    model = kind.from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, attn_implementation="eager"
    )
    for name, stored in later.items():
        install(model, name, matrix := _matrix(file, stored, config), dtype)
        if stored == "token_embd.weight" and config.tie_word_embeddings:
            install(model, "lm_head", matrix, dtype)
    if _ROPE_DIVISORS in file.tensors:
        model.model.rotary_emb.inv_freq /= _floats(file, _ROPE_DIVISORS, config)
    kept = {*_FLOATS, *FORMATS} if pack else set(_FLOATS)
    if widened := sorted({file.tensors[name].type.name for name in names.values()} - kept):
        log.warning(
            "The %s weights of %s have no kernel here. They are widened, and take more memory.",
            ", ".join(widened),
            file.path,
        )
    return model


def _match(file: GgufFile, kind: Any, config: PreTrainedConfig) -> dict[str, str]:
    """The file's name for each of the model's weights. Neither may have one to spare."""
    family = {name: key for key, name in MODEL_ARCH_NAMES.items()}[_family(file)]
    table, names = get_tensor_name_map(family, config.num_hidden_layers), {}
    with torch.device("meta"):
        model = kind(config)
    for name, weight in model.named_parameters():
        stored = table.get_name(name, (".weight", ".bias")) or name
        if stored not in file.tensors:
            raise StartupError(f"{file.path} has no weights for {stored}.")
        if (shape := file.tensors[stored].shape) != weight.shape:
            raise StartupError(
                f"{file.path} has the shape {shape} for {stored}, and its header describes "
                f"{tuple(weight.shape)}."
            )
        names[name] = stored
    used = {*names.values(), *[_ROPE_DIVISORS] * (_family(file) == "llama")}
    if spare := [name for name in file.tensors.keys() - used if not name.startswith(_VISION)]:
        raise StartupError(f"{file.path} has weights that are not served: {shown(min(spare))}.")
    return names


def _matrix(file: GgufFile, name: str, config: PreTrainedConfig) -> Matrix:
    if format := FORMATS.get(file.tensors[name].type.name):
        return QuantizedMatrix(format, _bytes(file, name, config))
    return FloatMatrix(_floats(file, name, config))


def _floats(file: GgufFile, name: str, config: PreTrainedConfig) -> Tensor:
    kind, shape, *_ = file.tensors[name]
    data = _bytes(file, name, config)
    if kind.name in _FLOATS:
        values = torch.from_numpy(data).view(_FLOATS[kind.name])
    else:
        values = torch.from_numpy(dequantize(data, kind))
    if _family(file) == "gemma3" and name.endswith("norm.weight"):
        values = values.float() - 1  # The file has added the one that Gemma's norms add.
    return values.view(shape)


def _bytes(file: GgufFile, name: str, config: PreTrainedConfig) -> NDArray[np.uint8]:
    """llama.cpp rotates neighbouring outputs of Llama's heads, and transformers their halves."""
    data = file.read(name)
    if _family(file) == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
        pairs = data.reshape(
            file.tensors[name].shape[0] // config.head_dim, config.head_dim // 2, 2, -1
        )
        return pairs.swapaxes(1, 2).reshape(data.shape)
    return data


def _family(file: GgufFile) -> str:
    return str(file.metadata["general.architecture"])
