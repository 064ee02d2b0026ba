"""Mistral's layouts of files, with the tokenizers that mistral_common ships. vLLM installs it."""

import json
import re
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
import transformers

from completiond.engines.vllm.startup.environment import prepare_environment
from tests.support.scripted import model_files
from tests.support.servers import run_server
from tests.support.wire import assert_close

pytestmark = [pytest.mark.vllm, pytest.mark.lengthy]
TEXTS = ["Hello, wORLD'S 12345!\n\n/a  b", "Tea 🍵 in 東京.", " 'The' cat\r\n"]
PARAMS = {
    "dim": 64,
    "n_layers": 1,
    "head_dim": 32,
    "hidden_dim": 96,
    "n_heads": 2,
    "n_kv_heads": 1,
    "norm_eps": 1e-5,
    "rope_theta": 1e4,
    "max_position_embeddings": 128,
}
WEIGHTS = {
    "tok_embeddings": (None, 64),
    "output": (None, 64),
    "norm": (64,),
    "layers.0.attention_norm": (64,),
    "layers.0.ffn_norm": (64,),
    **{f"layers.0.attention.w{name}": (32 if name in "kv" else 64, 64) for name in "qkvo"},
    **{f"layers.0.feed_forward.w{name}": (96, 64) for name in "13"},
    "layers.0.feed_forward.w2": (64, 96),
}


def shipped(name):
    return files("mistral_common") / "data" / name


def save_native(folder, vocab_size):
    from safetensors.torch import save_file

    torch.manual_seed(0)
    weights = {
        f"{name}.weight": torch.randn([size or vocab_size for size in shape]) / 4
        for name, shape in WEIGHTS.items()
    }
    save_file(weights, folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(PARAMS | {"vocab_size": vocab_size}))


def accepts_constraints(folder):
    prepare_environment({}, seeded=True, deterministic=False)
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams
    from vllm.tokenizers import cached_tokenizer_from_config

    from completiond.engines.vllm.startup.arguments import parse_arguments

    arguments = parse_arguments({"model": str(folder)})
    model = arguments.create_model_config()
    tokenizer = cached_tokenizer_from_config(model)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))
    params.verify(model, None, arguments.structured_outputs_config, tokenizer)
    return tokenizer.eos_token_id == 2


@pytest.fixture(scope="module")
def tekken():
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    return Tekkenizer.from_file(Path(shipped("tekken_240911.json")))


def test_the_transformers_layout_with_or_without_tokenizer_json(tmp_path, tekken):
    alone, both = tmp_path / "alone", tmp_path / "both"
    config = transformers.MistralConfig(vocab_size=131072, architectures=["MistralForCausalLM"])
    for folder in (alone, both):
        config.save_pretrained(folder)
        shutil.copy(shipped("tekken_240911.json"), folder / "tekken.json")
        loaded = model_files(str(folder))
        for text in TEXTS:
            ids = loaded.tokenizer.bos + loaded.tokenizer.encode(text).ids
            assert ids == tekken.encode(text, bos=True, eos=False)
        assert loaded.tokenizer.eos_ids == (2,)
        assert accepts_constraints(folder)
        loaded.reference.save_pretrained(both)


def test_the_older_layout_takes_constraints(tmp_path):
    save_native(tmp_path, 32768)
    transformers.MistralConfig(vocab_size=32768).save_pretrained(tmp_path)
    for name in ("tokenizer.model", "tokenizer.model.v3"):
        shutil.copy(shipped("mistral_instruct_tokenizer_240323.model.v3"), tmp_path / name)
    transformers.LlamaTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert accepts_constraints(tmp_path)


def test_a_model_with_only_params_json_serves(tmp_path, tekken):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    save_native(tmp_path, 131072)
    shutil.copy(shipped("tekken_240911.json"), tmp_path / "tekken.json")
    with run_server("vllm", tmp_path) as server:
        fields = {"return_token_ids": True, "logprobs": 0}
        choice = server.choice(TEXTS[1], max_tokens=4, **fields)
        assert choice["prompt_token_ids"] == tekken.encode(TEXTS[1], bos=True, eos=False)
        ids = choice["prompt_token_ids"] + choice["token_ids"]
        scored = server.choice(ids, echo=True, max_tokens=0, **fields)["logprobs"]
        assert_close(scored["token_logprobs"][-4:], choice["logprobs"]["token_logprobs"])

        constrained = server.choice("a", guided_regex="[xy]{3}")
        assert re.fullmatch("[xy]{3}", constrained["text"])
        assert constrained["finish_reason"] == "stop"

        messages = [{"role": "user", "content": "Hello"}]
        chat = server.post("/v1/chat/completions", messages=messages, max_tokens=1, **fields)
        own = MistralTokenizer.from_file(tmp_path / "tekken.json")
        expected = own.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
        assert chat.json()["choices"][0]["prompt_token_ids"] == expected
