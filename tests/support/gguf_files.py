"""Write a checkpoint as a GGUF file, by the conventions of llama.cpp's converter."""

import json

import gguf
import numpy as np
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

Type = gguf.GGMLQuantizationType
_FACTORS = {"Q2_K": slice(80, 84), "Q4_K": slice(4), "Q5_K": slice(4), "Q6_K": slice(208, 210)}


def quantize(weight, name):
    """The package cannot write the K formats, so those get random blocks with small factors."""
    if name not in _FACTORS:
        return gguf.quantize(weight, Type[name])
    draws, (block, size) = np.random.default_rng(0), gguf.GGML_QUANT_SIZES[Type[name]]
    blocks = draws.integers(0, 256, (weight.size // block, size), np.uint8)
    factors = blocks[:, _FACTORS[name]].view(np.float16)
    factors[:] = draws.uniform(-1e-4, 1e-4, factors.shape)
    return blocks.reshape(len(weight), -1)


def save_header(path, keys, family="llama"):
    """A file with no tensors."""
    return _finish(gguf.GGUFWriter(path, family), keys)


def save_gguf(folder, path, types=("F32",), *, family=None, split="smollm", change=None, keys=None):
    """The matrices take `types` in turn. `change` may edit the tensors, by their names.

    `keys` are added to the header or replace its own, and one that is None is left out.
    """
    model = AutoModelForCausalLM.from_pretrained(folder)
    config, own = model.config, model.config.model_type.removesuffix("_text")
    writer = gguf.GGUFWriter(path, family or own)
    head_size = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if own == "gemma3":
        writer.add_sliding_window(config.sliding_window)
    _add_tokenizer(
        writer, PreTrainedTokenizerFast.from_pretrained(folder), config.vocab_size, split
    )

    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH[own.upper()], config.num_hidden_layers)
    tensors = {}
    for name, parameter in model.named_parameters():
        weight = parameter.detach().float().numpy()
        if own == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = weight.reshape(len(weight) // head_size, 2, head_size // 2, -1)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        if own == "gemma3" and name.endswith("norm.weight"):
            weight = weight + 1
        tensors[table.get_name(name, (".weight", ".bias"))] = weight
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(np.arange(0, head_size, 2) / head_size)
        tensors["rope_freqs.weight"] = np.float32(plain / model.model.rotary_emb.inv_freq.numpy())
    if change:
        change(tensors)
    for number, (name, weight) in enumerate(tensors.items()):
        kind = types[number % len(types)] if weight.ndim == 2 else "F32"
        writer.add_tensor(name, quantize(weight, kind), raw_dtype=Type[kind])
    return _finish(writer, keys or {})


def _finish(writer, keys):
    for name, value in keys.items():
        writer.kv_data[0].pop(name, None)
        if type(value) is int:
            writer.add_uint32(name, value)
        elif value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    path = writer.path
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def _add_tokenizer(writer, tokenizer, size, split):
    described = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens = [tokenizer.convert_ids_to_tokens(id) or f"[PAD{id}]" for id in range(size)]
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer)
    kinds += [gguf.TokenType.UNUSED] * (size - len(kinds))
    for id in tokenizer.added_tokens_decoder:
        kinds[id] = gguf.TokenType.CONTROL
    if described["byte_fallback"]:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(id) for id in range(size)])
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(split)
        writer.add_token_merges([" ".join(pair) for pair in described["merges"]])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
