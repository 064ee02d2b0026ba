"""Each key of a GGUF header is served, refused, or known not to matter."""

import numpy as np
import pytest

from completiond import StartupError
from completiond.service.loading.source import locate_model
from completiond.settings import Settings
from tests.support.gguf_files import save_gguf
from tests.support.plans import stock_tokenizer
from tests.support.reference import Reference
from tests.support.tiny import save_tiny_model
from tests.support.wire import assert_close

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
IDS = list(range(20, 90))
GEMMA = {"num_hidden_layers": 6, "sliding_window": 30, "query_pre_attn_scalar": 32}
LINEAR = {"rope_type": "linear", "factor": 8.0}
NO_SCALING = {"rope.scaling.type": None, "rope.scaling.factor": None}
YARN = {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 4.0}


def gemma_rope(local, **full):
    return {
        "sliding_attention": {"rope_type": "default", "rope_theta": local},
        "full_attention": {"rope_type": "default", "rope_theta": 1e6} | full,
    }


SPELLINGS = {
    "the old name of linear scaling": (
        "llama",
        {"rope_parameters": LINEAR | {"rope_theta": 1e4}},
        NO_SCALING | {"rope.scale_linear": 8.0},
    ),
    "a factor with no type": (
        "llama",
        {"rope_parameters": LINEAR | {"rope_theta": 1e4}},
        {"rope.scaling.type": None},
    ),
    "Ollama's Gemma 3 1B": (
        "gemma3_text",
        GEMMA | {"rope_parameters": gemma_rope(500.0, rope_theta=3e5)},
        {
            "rope.freq_base": None,
            "rope.global.freq_base": 3e5,
            "rope.local.freq_base": 500.0,
            "final_logit_softcapping": 30.0,
        },
    ),
    "Ollama's Gemma 3 4B": (
        "gemma3_text",
        GEMMA | {"rope_parameters": gemma_rope(1e4, **LINEAR)},
        NO_SCALING
        | dict.fromkeys(["rope.freq_base", "attention.layer_norm_rms_epsilon"])
        | {"vision.block_count": 1, "mm.tokens_per_image": 256},
    ),
    "a cap and a pattern of its own": (
        "gemma3_text",
        GEMMA
        | {"layer_types": ["sliding_attention", "full_attention"] * 3}
        | {"final_logit_softcapping": 3.0},
        {"attention.sliding_window_pattern": [True, False] * 3, "final_logit_softcapping": 3.0},
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_equals_its_checkpoint(open_model, tmp_path, name):
    family, options, keys = SPELLINGS[name]
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"), family, **options)
    tower = {"v.patch_embd.weight": np.ones((2, 2), np.float32)} if "4B" in name else {}
    keys = {f"{family.removesuffix('_text')}.{key}": value for key, value in keys.items()}
    path = save_gguf(folder, tmp_path / "m.gguf", keys=keys, change=lambda t: t.update(tower))
    with open_model(path) as model:
        scores = model.score(IDS).choices[0].logprobs.token_logprobs[1:]
    assert_close(scores, Reference(folder).scores(IDS))


@pytest.mark.parametrize(
    "keys",
    [
        {"llama.unheard_of": 1},
        {"llama.unheard_of": "text"},
        {"llama.rope.dimension_sections": [8, 4, 4, 0]},
        {"llama.attention.scale": 0.5},
        {"llama.attention.sliding_window": 30},
        {"llama.attention.causal": False},
        {"llama.expert_count": 8},
        {"llama.rope.dimension_count": 16},
        {"llama.rope.scaling.type": "longrope"},
        YARN | {"llama.rope.scaling.attn_factor": 0.5},
        YARN | {"llama.rope.scaling.yarn_attn_factor": 1.0},
        YARN | {"llama.rope.scaling.yarn_beta_fast": 8.0},
        {"llama.rope.freq_base": float("nan")},
        {"llama.attention.head_count": 0},
        {"llama.attention.head_count": None},
        {"llama.attention.head_count": [2, 1]},
        {"llama.attention.head_count_kv": 0},
        {"llama.attention.head_count_kv": 3},
        {"llama.block_count": 2**31},
        {"llama.context_length": "long"},
        {"someone.rotation.block_size": 128},
        {"tokenizer.ggml.unheard_of": True},
        {"tokenizer.ggml.normalizer.lowercase": True},
        {"tokenizer.ggml.bos_token_id": 10**6},
        {"tokenizer.ggml.scores": [0.0]},
    ],
    ids=str,
)
def test_a_refusal_names_the_key(tiny_model, tmp_path, keys):
    path = save_gguf(tiny_model, tmp_path / "m.gguf", keys=keys)
    with pytest.raises(StartupError, match=[*keys][-1]):
        locate_model(Settings(model=path))


def test_keys_that_change_nothing(tiny_model, tmp_path):
    keys = YARN | {"llama.rope.scaling.type": "none", "llama.rope.scaling.yarn_beta_fast": 32.0}
    keys |= {"general.tags": ["a"], "quantize.imatrix.entries_count": 7, "someone.built_on": "x"}
    keys |= {"llama.vocab_size": 400, "llama.expert_count": 0, "tokenizer.ggml.clean_spaces": True}
    plain, marked = (
        locate_model(Settings(model=save_gguf(tiny_model, tmp_path / name, keys=each)))
        for name, each in (("plain.gguf", {}), ("marked.gguf", keys))
    )
    assert marked.config.read_text() == plain.config.read_text()
