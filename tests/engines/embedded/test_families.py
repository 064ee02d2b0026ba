"""Families that have no fused decoder, and multimodal checkpoints, against plain transformers."""

import asyncio

import pytest
import torch

from completiond import CompletionError, StartupError
from completiond.engines.base import Adapter
from completiond.engines.embedded.loading.model import PACKED
from tests.support.architectures import ARCHITECTURES, BATCHED_IN_TORCH, STOCK, save_architecture
from tests.support.multimodal import save_multimodal_model
from tests.support.plans import stock_tokenizer
from tests.support.reference import Reference
from tests.support.tiny import save_tiny_model
from tests.support.weights import save_checkpoint
from tests.support.wire import assert_close

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
SMALL_STEPS = {"max_num_batched_tokens": 16}
PROMPTS = [list(range(20, 90)), list(range(20, 70)) + list(range(200, 215)), [9]]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}


def engine_of(model):
    return model._service.model.engine


def assert_equals_transformers(model, right, **fields):
    choices = model.complete(PROMPTS, echo=True, logprobs=0, **GREEDY | fields).choices
    for ids, choice in zip(PROMPTS, choices, strict=True):
        assert_close(choice.logprobs.token_logprobs, [None, *right.scores(ids + choice.token_ids)])


def test_every_family_that_is_packed_has_a_test():
    assert set(PACKED) == {name.split()[0] for name in ARCHITECTURES} | {
        *BATCHED_IN_TORCH,
        "gemma3",
    }


@pytest.mark.parametrize("name", BATCHED_IN_TORCH | STOCK)
def test_texts_longer_than_any_sliding_window(open_model, tmp_path, caplog, name):
    folder = save_architecture(tmp_path, name)
    right = Reference(folder)
    right.model.set_attn_implementation("eager")  # The default one leaves out Gemma 2's soft cap.
    with open_model(folder, SMALL_STEPS) as model:
        assert_equals_transformers(model, right)
    assert ("one sequence at a time" in caplog.text) == (name in STOCK)
    assert ("steps start afresh" in caplog.text) == (name == "openai-gpt")


@pytest.mark.parametrize("name", ["gemma3", "mistral3", "qwen3_5"])
def test_multimodal_checkpoints(open_model, tmp_path, name):
    folder = save_multimodal_model(tmp_path, name)
    with open_model(folder, SMALL_STEPS) as model:
        assert engine_of(model).info.deterministic == (name == "gemma3")
        assert_equals_transformers(model, Reference(folder))


def test_preempted_sequences_compute_their_state_again(open_model, tmp_path):
    """Its one layer of attention takes 256 bytes a token, so this memory holds 128 tokens."""
    folder = save_architecture(tmp_path, "lfm2")
    with open_model(folder, SMALL_STEPS | {"kv_cache_mib": 1 / 32}) as model:
        assert engine_of(model).info.limits.window == 128
        assert_equals_transformers(model, Reference(folder), max_tokens=50)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("mpt", {"max_seq_len": 64}),
        ("roberta", {"max_position_embeddings": 66, "pad_token_id": 1, "is_decoder": True}),
        ("llama", {"max_position_embeddings": 64, "max_sequence_length": 32}),
        ("whisper", {"max_target_positions": 64, "decoder_attention_heads": 2, "pad_token_id": 0}),
    ],
)
def test_the_window_is_as_long_as_the_model_can_run(open_model, tmp_path, name, options):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"), name, **options)
    with open_model(folder) as model:
        assert len(model.score(PROMPTS[0][:64]).choices[0].logprobs.tokens) == 64
        with pytest.raises(CompletionError) as refusal:
            model.score(PROMPTS[0][:65])
    assert (refusal.value.status, refusal.value.code) == (400, "context_length_exceeded")


def test_fields_that_restart_or_share_a_sequence(open_model, tmp_path):
    folder = save_architecture(tmp_path, "mamba")
    right, ids = Reference(folder), PROMPTS[0]
    with open_model(folder, SMALL_STEPS) as model:
        fields = GREEDY | {"temperature": 1, "seed": 1, "logprobs": 2}
        for more in ({"n": 2, "best_of": 3}, {"bad_words": ["e", "th"], "presence_penalty": 1}):
            for choice in model.complete(ids, **fields | more).choices:
                expected = right.scores(ids + choice.token_ids)[len(ids) - 1 :]
                assert_close(choice.logprobs.token_logprobs, expected)
        assert model.complete("a", guided_choice=["tea"]).choices[0].text == "tea"
        healed = model.complete("the qui", token_healing=True, echo=True).choices[0]
        assert healed.text.startswith("the qui")


def test_a_paused_sequence_goes_on_with_new_weights(open_model, tmp_path):
    folder = save_architecture(tmp_path / "old", "lfm2")
    new, ids = save_checkpoint(folder, tmp_path / "new", 1), PROMPTS[0]
    with open_model(folder) as model:
        engine = engine_of(model)

        def call(work):
            asyncio.run_coroutine_threadsafe(work, engine._loop).result(30)

        stream = model.stream(ids, logprobs=0, **GREEDY | {"max_tokens": 200})
        chunks = [next(stream)]
        call(engine.control.pause(clear_cache=True))
        call(engine.control.load(tmp_path / "new"))
        call(engine.control.resume())
        choices = [chunk.choices[0] for chunk in (*chunks, *stream)]
    ids = ids + [token for choice in choices for token in choice.token_ids]
    got = [value for choice in choices for value in choice.logprobs.token_logprobs]
    assert_close(got[:1], Reference(folder).scores(ids)[-200:-199])
    assert_close(got[-5:], new.scores(ids)[-5:])


def test_an_adapter_on_a_layer_that_is_never_called_is_refused(open_model, tmp_path):
    adapter = Adapter("a", tmp_path, ["backbone.layers.0.mixer.dt_proj"])
    with (
        open_model(save_architecture(tmp_path, "mamba")) as model,
        pytest.raises(CompletionError, match="dt_proj, which this model does not run as a layer"),
    ):
        asyncio.run(engine_of(model).add_adapter(adapter))


def test_a_model_that_looks_ahead_is_refused(open_model, tmp_path):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"), "bert")
    with pytest.raises(StartupError, match="does not run as a causal model"):
        open_model(folder)


@pytest.mark.parametrize("name", ["gemma3_text", "gptj", "mixtral"])
def test_a_file_of_16_bits_gives_the_floats_of_one_of_32(open_model, tmp_path, name):
    """Its norms keep 32 bits, and the root of its width is no 16-bit number."""
    options = (ARCHITECTURES | BATCHED_IN_TORCH | STOCK)[name] | {"hidden_size": 96}
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"), name, **options)
    right, scores = Reference(folder).model.requires_grad_(False), []
    for weight in right.parameters():
        if weight.ndim == 1:
            weight += torch.randn_like(weight) / 5
    for dtype in (torch.float32, torch.bfloat16):
        for weight in right.parameters():
            weight.data = weight.to(dtype, copy=True) if weight.ndim > 1 else weight.clone()
        right.save_pretrained(folder)
        with open_model(folder) as model:
            scores.append(model.score(PROMPTS[0]).choices[0].logprobs.token_logprobs)
    assert scores[0] == scores[1]
