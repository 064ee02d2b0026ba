"""A byte-fallback tokenizer trained on the spot, and tiny random models."""

import json

import tokenizers
import torch
import transformers
from tokenizers import decoders, normalizers, processors

_CORPUS = [
    "the quick brown fox jumps over the lazy dog and the user said hello to the world",
    "def add(a, b): return a + b # a short piece of code, with 1, 2, 3 in it.",
    "User: once upon a time there was tea in 東 and more tea",
]
CODE_LLAMA = ("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>")
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}bot:"


def byte_fallback_tokenizer(markers=CODE_LLAMA):
    """Built as Llama 2's is: a dummy space, a BOS, and a token for each byte."""
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=120, show_progress=False)
    trained.train_from_iterator(_CORPUS, trainer)
    learnt = json.loads(trained.to_str())["model"]
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        "<end>",
        *(f"<0x{b:02X}>" for b in range(256)),
        *learnt["vocab"],
    ]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(
            {piece: number for number, piece in enumerate(pieces)},
            [tuple(pair) for pair in learnt["merges"]],
            unk_token="<unk>",
            byte_fallback=True,
        )
    )
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([*pieces[:4], *markers])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def tiny_sizes(tokenizer, eos=None):
    return {
        "vocab_size": len(tokenizer) + 5,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": 1024,
        "initializer_range": 0.25,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": eos or tokenizer.eos_token_id,
        "pad_token_id": None,
    }


def save_tiny_model(folder, tokenizer, architecture="llama", eos=None, **options):
    """As in many real models, its embedding is padded and its weights have 16 bits."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **tiny_sizes(tokenizer, eos) | options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.bfloat16().float().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
