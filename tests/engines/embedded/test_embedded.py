"""The embedded engine on tiny random models of many architectures and tokenizers."""

import shutil
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from completiond import CompletionError, StartupError
from completiond.engines.embedded.loading.model import LoadedModel
from completiond.engines.embedded.scheduling.tasks import Generation
from tests.support.adapters import save_adapter
from tests.support.architectures import ARCHITECTURES, save_architecture
from tests.support.plans import TOKENIZERS, stock_tokenizer
from tests.support.reference import Reference
from tests.support.tiny import save_tiny_model
from tests.support.wire import assert_close

pytestmark = [pytest.mark.embedded, pytest.mark.slow]
SMALL_STEPS = {"max_num_batched_tokens": 16}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures_equal_their_stock_pass(open_model, tmp_path, name):
    folder = save_architecture(tmp_path, name)
    right = Reference(folder)
    prompts = [list(range(20, 90)), list(range(20, 70)) + list(range(200, 215)), [9]]
    with open_model(folder, SMALL_STEPS) as model:
        assert model._service.model.engine.info.deterministic
        fields = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
        choices = model.complete(prompts, echo=True, logprobs=0, **fields).choices
    for ids, choice in zip(prompts, choices, strict=True):
        assert_close(choice.logprobs.token_logprobs, [None, *right.scores(ids + choice.token_ids)])


@pytest.mark.parametrize("name", TOKENIZERS[1:])
def test_tokenizers(open_model, tmp_path, name):
    folder = save_tiny_model(tmp_path, stock_tokenizer(name))
    right, text = Reference(folder), "Tea 🍵 in 東京, please."
    with open_model(folder) as model:
        (choice,) = model.score(text, return_token_ids=True).choices
    listed = choice.logprobs.token_logprobs
    assert choice.text == text
    assert choice.prompt_token_ids == right.encode(text)[: len(choice.prompt_token_ids)]
    assert_close(listed, [None, *right.scores(choice.prompt_token_ids)[1 - len(listed) :]])


def test_a_long_prompt_never_holds_all_its_logits(open_model, tmp_path, monkeypatch):
    folder = save_tiny_model(
        tmp_path, stock_tokenizer("byte-fallback"), max_position_embeddings=8192
    )
    rows, forward = [], LoadedModel.forward
    with open_model(folder) as model:
        monkeypatch.setattr(
            LoadedModel, "forward", lambda *a: rows.append(len(a[3])) or forward(*a)
        )
        reply = model.score([5, 6, 7, 8] * 2000, logprobs=1)
    assert len(reply.choices[0].logprobs.tokens) == sum(rows) == 8000
    assert max(rows) <= 512


def test_a_failed_step_fails_its_sequences_only(open_model, tiny_model, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    with open_model(tiny_model) as model:
        with monkeypatch.context() as patch:
            patch.setattr(LoadedModel, "forward", out_of_memory)
            with pytest.raises(CompletionError) as caught:
                model.complete("hello")
        assert caught.value.status == 500
        assert model.complete("hello", max_tokens=3, ignore_eos=True).usage.completion_tokens == 3


@pytest.mark.parametrize("part", ["forward", "take"])
def test_any_fault_of_one_sequence_fails_it_alone(open_model, tiny_model, monkeypatch, part):
    forward, take = LoadedModel.forward, Generation.take

    def faulty_forward(model, ids, *rest):
        return [][0] if 13 in ids else forward(model, ids, *rest)

    def faulty_take(task, chunk, logits):
        return [][0] if 13 in chunk.sequence.ids else take(task, chunk, logits)

    fields = {"max_tokens": 200, "seed": 1, "ignore_eos": True, "logit_bias": {13: -100}}
    with open_model(tiny_model) as model:
        alone = model.complete([300], **fields).choices[0].text
        if part == "forward":
            monkeypatch.setattr(LoadedModel, "forward", faulty_forward)
        else:
            monkeypatch.setattr(Generation, "take", faulty_take)
        first = next(beside := model.stream([300], **fields))
        with pytest.raises(CompletionError, match="The engine failed"):
            model.complete([13])
        assert "".join(chunk.choices[0].text for chunk in (first, *beside)) == alone


def test_an_eos_beyond_the_vocabulary(open_model, tmp_path):
    with open_model(save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"), eos=9999)) as model:
        assert model.complete("a", min_tokens=1, max_tokens=1).usage.completion_tokens == 1
        assert model.complete("a", guided_choice=["b"]).choices[0].text == "b"


def test_an_adapter_left_beside_merged_weights_is_not_applied_again(
    open_model, tiny_model, tmp_path
):
    merged, ids = save_adapter(tiny_model, tmp_path), [1, 300, 310, 320]
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    save_file(merged.model.state_dict(), tmp_path / "model.safetensors", {"format": "pt"})
    with open_model(str(tmp_path)) as model:
        assert_close(model.score(ids).choices[0].logprobs.token_logprobs[1:], merged.scores(ids))


def test_an_overflow_fails_its_own_request_and_no_other(open_model, tmp_path):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"))
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][100] = torch.inf
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    fields = {"max_tokens": 300, "ignore_eos": True, "logit_bias": {30: 100}, "logprobs": 0}
    expected = Reference(folder).scores([1, 8, 9] + [30] * 300)[2:]
    with open_model(folder) as model:
        with pytest.raises(CompletionError, match="not numbers"):
            model.complete([1, 5, 6, 100, 7])
        running = model.stream([1, 8, 9], **fields)
        chunks = [next(running)]
        with pytest.raises(CompletionError, match="not numbers"):
            model.complete([1, 100, 7])
        chunks += running
    assert_close([chunk.choices[0].logprobs.token_logprobs[0] for chunk in chunks], expected)


def test_a_tokenizer_that_is_refused_leaves_no_thread(open_model, tmp_path):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"))
    before = set(threading.enumerate())
    with pytest.raises(StartupError, match="<no such>"):
        open_model(folder, fim_tokens=["<no such>", "<s>", "</s>"])
    assert not any("_work" in thread.name for thread in set(threading.enumerate()) - before)


def test_an_interrupted_load_lets_the_interpreter_exit(tiny_model):
    script = f"""
import os, signal, time, torch, completiond
from completiond.engines.embedded.loading.model import LoadedModel

def load(*_, **__):
    os.kill(os.getpid(), signal.SIGINT)
    until = time.monotonic() + 1
    while time.monotonic() < until:
        torch.ones(10**6).sum()
    print("loaded")
    raise ValueError

LoadedModel.__init__ = load
try:
    completiond.Model({tiny_model!r}, engine="embedded")
except KeyboardInterrupt:
    print("interrupted")
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (ended.returncode, ended.stdout.split()) == (0, [b"interrupted", b"loaded"])


def test_a_tokenizer_is_refused_before_weights_are_fetched(open_model, tmp_path, monkeypatch):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"))
    (tmp_path / "model.safetensors").unlink()
    loads = []
    monkeypatch.setattr(LoadedModel, "__init__", lambda *_, **__: loads.append(1))
    with pytest.raises(StartupError, match="<no such>"):
        open_model(folder, fim_tokens=["<no such>", "<s>", "</s>"])
    assert not loads


def test_missing_weights_are_not_made_up(open_model, tmp_path):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"))
    weights = load_file(tmp_path / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match="no weights for lm_head"):
        open_model(folder)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model.safetensors", "a pointer from git-lfs", "header"),
        ("tokenizer.json", "{}", "Cannot load"),
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("config.json", '{"model_type": "llama", "hidden_size": "big"}', "hidden_size.*int"),
    ],
)
def test_broken_files_are_a_startup_error(open_model, tmp_path, name, content, words):
    folder = save_tiny_model(tmp_path, stock_tokenizer("byte-fallback"))
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(StartupError, match=words):
        open_model(folder)


def test_a_chat_template_with_bad_syntax_is_refused(open_model, tiny_model, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("Hello\n{% for m in messages %}")
    with pytest.raises(StartupError, match="`chat_template`, line 2"):
        open_model(tiny_model, chat_template=template)


def test_bfloat16(tiny_model):
    import completiond

    with completiond.Model(tiny_model, engine="embedded", dtype="bfloat16") as model:
        got = model.score([5, 6, 7, 8]).choices[0].logprobs.token_logprobs
    assert_close(got, [None, *Reference(tiny_model).scores([5, 6, 7, 8])], tolerance=0.2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine_args": {"kv_cache_mb": 1}}, "kv_cache_mib"),
        ({"engine_args": {"max_num_seqs": 0}}, "max_num_seqs"),
        ({"max_model_len": 5000}, "allows 1024"),
    ],
)
def test_bad_arguments(open_model, tiny_model, options, words):
    with pytest.raises(StartupError, match=words):
        open_model(tiny_model, **options)


def test_a_clone_without_its_large_files_says_what_to_run(open_model, tiny_model, tmp_path):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(StartupError, match="git lfs pull"):
        open_model(str(tmp_path))
