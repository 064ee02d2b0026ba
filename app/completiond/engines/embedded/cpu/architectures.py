"""The forward pass of each architecture, in the operations of a `Graph`.

Each takes transformers' base model, whose linear layers are packed, and the buffer of the tokens'
embeddings. It returns the hidden states for the output layer.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from completiond.engines.embedded.cpu.graph import Graph


def _llama(graph: Graph, model: Any, x: Tensor) -> Tensor:
    """And its relatives, which differ in the modules that they have."""
    config = model.config
    angles = graph.angles(model.rotary_emb.inv_freq, model.rotary_emb.attention_scaling)
    for layer in model.layers:
        normed = graph.norm(x, layer.input_layernorm)
        graph.add(x, _attention(graph, layer.self_attn, normed, angles))
        if not getattr(layer, "use_parallel_residual", False):
            normed = graph.norm(x, layer.post_attention_layernorm)
        graph.add(x, _mlp(graph, layer.mlp, normed, config.hidden_act))
    return graph.norm(x, model.norm)


def _gemma3(graph: Graph, model: Any, x: Tensor) -> Tensor:
    config, rotary = model.config, model.rotary_emb
    if config.final_logit_softcapping:
        raise NotImplementedError("there is no kernel for capped logits")
    angles = {
        kind: graph.angles(
            getattr(rotary, f"{kind}_inv_freq"), getattr(rotary, f"{kind}_attention_scaling")
        )
        for kind in set(config.layer_types)
    }
    for layer, kind in zip(model.layers, config.layer_types, strict=True):
        normed = graph.norm(x, layer.input_layernorm)
        attended = _attention(graph, layer.self_attn, normed, angles[kind])
        graph.add(x, graph.norm(attended, layer.post_attention_layernorm))
        normed = graph.norm(x, layer.pre_feedforward_layernorm)
        fed = _mlp(graph, layer.mlp, normed, config.hidden_activation)
        graph.add(x, graph.norm(fed, layer.post_feedforward_layernorm))
    return graph.norm(x, model.norm)


def _attention(graph: Graph, module: Any, x: Tensor, angles: Tensor) -> Tensor:
    if hasattr(module, "qkv_proj"):
        widths = [count * graph.kv_heads * graph.head_size for count in (graph.group, 1, 1)]
        qkv = list(graph.linear(x, module.qkv_proj).split_with_sizes(widths, 1))
    else:
        qkv = graph.linears(x, module.q_proj, module.k_proj, module.v_proj)
    for number, name in enumerate("qk"):
        if norm := getattr(module, f"{name}_norm", getattr(module, f"{name}_layernorm", None)):
            qkv[number] = graph.norm(qkv[number], norm)
    return graph.linear(graph.attend(qkv, module.scaling, angles), module.o_proj)


def _mlp(graph: Graph, module: Any, x: Tensor, activation: str) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        inner = list(graph.linear(x, module.gate_up_proj).chunk(2, 1))
    elif hasattr(module, "gate_proj"):
        inner = graph.linears(x, module.gate_proj, module.up_proj)
    else:
        inner = graph.linears(x, module.up_proj)
    return graph.linear(graph.activate(activation, *inner), module.down_proj)


def _gpt2(graph: Graph, model: Any, x: Tensor) -> Tensor:
    graph.add(x, graph.input(x.shape[1], lambda _, positions: model.wpe.weight[positions]))
    for block in model.h:
        qkv = list(graph.linear(graph.norm(x, block.ln_1), block.attn.c_attn).chunk(3, 1))
        graph.add(x, graph.linear(graph.attend(qkv, block.attn.scaling, None), block.attn.c_proj))
        inner = graph.linear(graph.norm(x, block.ln_2), block.mlp.c_fc)
        inner = graph.activate(model.config.activation_function, inner)
        graph.add(x, graph.linear(inner, block.mlp.c_proj))
    return graph.norm(x, model.ln_f)


def _gpt_neox(graph: Graph, model: Any, x: Tensor) -> Tensor:
    angles = graph.angles(model.rotary_emb.inv_freq, model.rotary_emb.attention_scaling)
    for layer in model.layers:
        attention, mlp = layer.attention, layer.mlp
        fused = graph.linear(graph.norm(x, layer.input_layernorm), attention.query_key_value)
        qkv = list(fused.unflatten(1, (-1, 3, graph.head_size)).unbind(2))
        attended = graph.linear(graph.attend(qkv, attention.scaling, angles), attention.dense)
        if not layer.use_parallel_residual:
            graph.add(x, attended)
        inner = graph.linear(graph.norm(x, layer.post_attention_layernorm), mlp.dense_h_to_4h)
        if layer.use_parallel_residual:
            graph.add(x, attended)
        inner = graph.activate(model.config.hidden_act, inner)
        graph.add(x, graph.linear(inner, mlp.dense_4h_to_h))
    return graph.norm(x, model.final_layer_norm)


def _opt(graph: Graph, model: Any, x: Tensor) -> Tensor:
    decoder, before = model.decoder, model.config.do_layer_norm_before
    table = decoder.embed_positions
    x = graph.linear(x, decoder.project_in) if decoder.project_in else x
    graph.add(x, graph.input(x.shape[1], lambda _, at: table.weight[at + table.offset]))
    for layer in decoder.layers:
        own = layer.self_attn
        normed = graph.norm(x, layer.self_attn_layer_norm) if before else x
        qkv = graph.linears(normed, own.q_proj, own.k_proj, own.v_proj)
        graph.add(x, graph.linear(graph.attend(qkv, own.scaling, None), own.out_proj))
        x = x if before else graph.norm(x, layer.self_attn_layer_norm)
        inner = graph.linear(graph.norm(x, layer.final_layer_norm) if before else x, layer.fc1)
        inner = graph.activate(model.config.activation_function, inner)
        graph.add(x, graph.linear(inner, layer.fc2))
        x = x if before else graph.norm(x, layer.final_layer_norm)
    x = graph.norm(x, decoder.final_layer_norm) if decoder.final_layer_norm else x
    return graph.linear(x, decoder.project_out) if decoder.project_out else x


ARCHITECTURES: dict[str, Callable[[Graph, Any, Tensor], Tensor]] = {
    **dict.fromkeys(["llama", "mistral", "nemotron", "phi3", "qwen2", "qwen3", "stablelm"], _llama),
    "gemma3": lambda graph, model, x: _gemma3(graph, model.language_model, x),
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
    "gpt_neox": _gpt_neox,
    "opt": _opt,
}
"""By the config's `model_type`."""
