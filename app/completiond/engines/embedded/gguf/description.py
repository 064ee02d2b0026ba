"""Write the config and tokenizer that a GGUF file describes, as a folder for transformers."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import pre_tokenizers, processors
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

from completiond.core.errors import StartupError, shown
from completiond.engines.embedded.gguf.file import GgufFile

FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
"""transformers' names by llama.cpp's. A file leaves much to its family, so each needs a test."""
_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|endoftext|>", "<eos>")
"""A file names one EOS, and like llama.cpp we know the others by their spelling."""
_GEMMA3_27B_LAYERS = 62


def describe(file: GgufFile, folder: Path, *, uses_tokenizer: bool) -> Path:
    """Return the tokenizer's folder. Beside a config, transformers might rebuild it by family.

    Where the operator names another tokenizer, only the special tokens of this one matter.
    """
    try:
        config = _config(file)
        tokenizer = _tokenizer(file, must_split=uses_tokenizer)
    except KeyError as error:
        raise StartupError(f"{file.path} has no {error.args[0]}, which a model needs.") from None
    named = [file.metadata.get(f"tokenizer.ggml.{end}_token_id") for end in ("eos", "eot", "eom")]
    ends = [*named, *map(tokenizer.get_added_vocab().get, _ENDS)]
    config.eos_token_id = [token for token in dict.fromkeys(ends) if token is not None]
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder / "tokenizer")
    return folder / "tokenizer"


def _config(file: GgufFile) -> PreTrainedConfig:
    family = file.metadata["general.architecture"]
    if family not in FAMILIES:
        raise StartupError(
            f"{file.path} holds a model of the family {shown(family)}. GGUF files are served for "
            f"{', '.join(FAMILIES)}. Name the model's original checkpoint instead."
        )

    def get(key: str, default: Any = None) -> Any:
        key = f"{family}.{key}"
        return file.metadata[key] if default is None else file.metadata.get(key, default)

    width, heads, layers = map(get, ("embedding_length", "attention.head_count", "block_count"))
    head_size = get("attention.key_length", width // heads)
    rope = {"rope_type": "default", "rope_theta": get("rope.freq_base", 1e4)}
    if (scaling := get("rope.scaling.type", "none")) != "none":
        rope |= {"rope_type": scaling, "factor": get("rope.scaling.factor")}
    if scaling == "yarn":
        rope["original_max_position_embeddings"] = get("rope.scaling.original_context_length")
    rotated = get("rope.dimension_count", head_size)
    if scaling not in ("none", "linear", "yarn") or rotated != head_size:
        raise StartupError(f"{file.path} has a kind of rotary embedding that is not served.")
    values = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": get("feed_forward_length"),
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": get("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": get("context_length"),
        "rms_norm_eps": get("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "pad_token_id": None,
    }
    if family == "gemma3":
        local = {"rope_type": "default", "rope_theta": get("rope.freq_base_swa", 1e4)}
        values |= {
            "rope_parameters": {"full_attention": rope, "sliding_attention": local},
            "sliding_window": get("attention.sliding_window"),
            "final_logit_softcapping": get("final_logit_softcapping", 0.0) or None,
            "query_pre_attn_scalar": width // heads if layers == _GEMMA3_27B_LAYERS else head_size,
        }
    config: PreTrainedConfig = AutoConfig.for_model(FAMILIES[family], **values)
    return config


def _tokenizer(file: GgufFile, *, must_split: bool) -> Any:
    kind, split = file.metadata["tokenizer.ggml.model"], file.metadata.get("tokenizer.ggml.pre")
    # In the file's own folder, transformers would prefer any tokenizer.json that lies there.
    with TemporaryDirectory() as alone:
        Path(alone, "model.gguf").symlink_to(file.path.resolve())
        tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(alone, gguf_file="model.gguf")
    backend, is_llama_3 = tokenizer.backend_tokenizer, split in ("llama3", "llama-v3", "llama-bpe")
    has_no_own_split = isinstance(backend.pre_tokenizer, pre_tokenizers.ByteLevel)
    if split in ("smollm", "starcoder", "refact", "command-r"):
        digits = pre_tokenizers.Digits(individual_digits=True)
        words = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, words])
    elif must_split and has_no_own_split and split != "gpt-2":
        raise StartupError(
            f"{file.path} splits text by the rule {shown(split)}, which is not known here. Name "
            "the original model's tokenizer with --engine-arg tokenizer=NAME."
        )
    if is_llama_3 or split == "tekken":
        backend.model.ignore_merges = True
    if file.metadata.get("tokenizer.ggml.add_bos_token", kind == "llama" or is_llama_3):
        bos = file.metadata["tokenizer.ggml.bos_token_id"]
        template = {"id": "bos", "ids": [bos], "tokens": [backend.id_to_token(bos)]}
        backend.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[template])
    return tokenizer
