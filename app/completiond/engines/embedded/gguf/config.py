"""The transformers config that a header's keys describe."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, StrictInt
from transformers import AutoConfig, PreTrainedConfig

from completiond.core.errors import StartupError, shown
from completiond.engines.embedded.gguf.file import GgufFile
from completiond.engines.embedded.gguf.keys import UNKNOWN, Keys

FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
"""transformers' names by llama.cpp's. A file leaves much to its family, so each needs a test."""
_HARMLESS_GROUPS = ("GGUF", "general", "split", "quantize", "imatrix", "training")
"""These say where a file came from, and how it is laid out."""
_HARMLESS = (
    *("vocab_size", "tensor_data_layout", "pooling_type", "rope.scaling.finetuned"),
    # Converters have written these for families that have no such layers.
    *("attention.layer_norm_epsilon", "use_parallel_residual"),
)
_NEUTRAL = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "attn_logit_softcapping": 0,
    "rope.freq_scale": 1,
    # For other values of these, llama.cpp, transformers and vLLM do not agree. Converters write
    # `yarn_attn_factor` with two meanings, so no value of that one is safe.
    "rope.scaling.attn_factor": 1,
    **dict.fromkeys(["rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor"], 1),
    **dict.fromkeys(["rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast"], 32),
    **dict.fromkeys(["rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow"], 1),
    "rope.scaling.yarn_truncate": True,
}
_INSTEAD = "Name the model's original checkpoint instead"
_GEMMA3_LAYERS = {"4B": 34, "12B": 48, "27B": 62}
_GEMMA2_CAP = 30
_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


def read_config(file: GgufFile) -> PreTrainedConfig:
    family = Keys(file, "general").read("architecture", str)
    if family not in FAMILIES:
        raise StartupError(
            f"{file.path} holds a model of the family {shown(family)}. GGUF files are served for "
            f"{', '.join(FAMILIES)}. {_INSTEAD}."
        )
    _refuse_other_groups(file, family)
    keys = Keys(file, family)
    values = _sizes(keys)
    window = values["max_position_embeddings"]
    if family == "gemma3":
        values |= _gemma3(keys, values)
    else:
        values["rms_norm_eps"] = keys.read("attention.layer_norm_rms_epsilon", _Positive)
        values["rope_parameters"] = _rope(keys, window, base=1e4)
        if 0 < keys.read("attention.sliding_window", NonNegativeInt, 0) < window:
            raise keys.refusal("attention.sliding_window", f"That is not served. {_INSTEAD}")
    for name, value in _NEUTRAL.items():
        keys.expect(name, value, _INSTEAD)
    keys.skip(*_HARMLESS)
    keys.refuse_unread(_INSTEAD)
    config: PreTrainedConfig = AutoConfig.for_model(FAMILIES[family], **values)
    return config


def _refuse_other_groups(file: GgufFile, family: str) -> None:
    """Some ways to quantize state in a group of their own how the weights were transformed."""
    for name in [*file.metadata, *file.arrays]:
        is_known = name.partition(".")[0] in (family, "tokenizer", *_HARMLESS_GROUPS)
        # Publishers sign their files with texts, under their own names.
        if not is_known and not isinstance(file.metadata.get(name), str):
            raise StartupError(f"{file.path} has the key {shown(name)}. {UNKNOWN}. {_INSTEAD}.")


def _sizes(keys: Keys) -> dict[str, Any]:
    tensors = keys.file.tensors
    width = keys.read("embedding_length", PositiveInt)
    heads = keys.read("attention.head_count", Annotated[int, Field(gt=0, le=width)])
    if heads % (kv_heads := keys.read("attention.head_count_kv", PositiveInt, heads)):
        raise keys.refusal("attention.head_count_kv", f"It should divide the {heads} heads")
    head_size = keys.read("attention.key_length", PositiveInt, width // heads)
    for name in ("attention.value_length", "attention.head_dim", "rope.dimension_count"):
        keys.expect(name, head_size, _INSTEAD)
    if (layers := keys.read("block_count", PositiveInt)) > len(tensors):
        raise keys.refusal("block_count", "It has no weights for so many layers")
    if "token_embd.weight" not in tensors:
        raise StartupError(f"{keys.file.path} has no weights for token_embd.weight.")
    return {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": keys.read("feed_forward_length", PositiveInt),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": keys.read("context_length", PositiveInt),
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "tie_word_embeddings": "output.weight" not in tensors,
        "pad_token_id": None,
    }


def _rope(keys: Keys, window: int, *, base: float, factor: float = 1.0) -> dict[str, Any]:
    """`base` and `factor` hold where the file states none."""
    rope = {"rope_type": "default", "rope_theta": keys.read("rope.freq_base", _Positive, base)}
    kind = keys.read("rope.scaling.type", Literal["none", "linear", "yarn"], "linear")
    factor = keys.read("rope.scale_linear", _NonNegative, factor)
    factor = keys.read("rope.scaling.factor", _NonNegative, factor) or 1.0
    trained = keys.read("rope.scaling.original_context_length", NonNegativeInt, 0) or window
    if kind == "yarn":
        rope["original_max_position_embeddings"] = trained
    is_scaled = kind == "yarn" or (kind == "linear" and factor != 1)
    return rope | {"rope_type": kind, "factor": factor} if is_scaled else rope


def _gemma3(keys: Keys, sizes: dict[str, Any]) -> dict[str, Any]:
    """Ollama's converter has names of its own, and leaves out what its engine takes for granted."""
    layers, has_vision = sizes["num_hidden_layers"], "vision.block_count" in keys
    keys.skip("vision.*", "mm.tokens_per_image", "mm_tokens_per_image")
    # Every Gemma 3 from 4B up stretches its positions eightfold, which Ollama does not write.
    is_large = has_vision or ("rope.local.freq_base" in keys and layers in _GEMMA3_LAYERS.values())
    if has_vision or "rope.global.freq_base" in keys:
        base = keys.read("rope.global.freq_base", _Positive, 1e6)
    else:
        base = keys.read("rope.freq_base", _Positive)
    rope = _rope(keys, sizes["max_position_embeddings"], base=base, factor=8.0 if is_large else 1.0)
    local_base = keys.read("rope.local.freq_base", _Positive, 1e4)
    local_base = keys.read("rope.freq_base_swa", _Positive, local_base)
    cap = keys.read("final_logit_softcapping", _NonNegative, 0)
    if cap and "rope.global.freq_base" in keys:
        # The converter that used that name wrote Gemma 2's cap for a model that has none.
        keys.expect("final_logit_softcapping", _GEMMA2_CAP, _INSTEAD)
        cap = 0
    period = Annotated[StrictInt, Field(gt=0)]
    each_layer = Annotated[list[bool], Field(min_length=layers, max_length=layers)]
    slides = keys.read("attention.sliding_window_pattern", period | each_layer, 6)
    if isinstance(slides, int):
        slides = [(layer + 1) % slides for layer in range(layers)]
    head_share = sizes["hidden_size"] // sizes["num_attention_heads"]
    is_27b = layers == _GEMMA3_LAYERS["27B"]
    return {
        "rms_norm_eps": keys.read("attention.layer_norm_rms_epsilon", _Positive, 1e-6),
        "rope_parameters": {
            "full_attention": rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
        "sliding_window": keys.read("attention.sliding_window", PositiveInt),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "final_logit_softcapping": cap or None,
        "query_pre_attn_scalar": head_share if is_27b else sizes["head_dim"],
    }
