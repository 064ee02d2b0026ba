"""Each adapter that cannot be served exactly gets a 400 that names the cause, and harms nothing."""

import json
import os
import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import huggingface_hub
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from completiond import StartupError
from completiond.service.adapters.scratch import Scratch
from completiond.service.loading import start as loading
from completiond.settings import Settings
from tests.support.adapters import load, save_adapter
from tests.support.scripted_adapters import adapter_server, copies_for
from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
A, B = (f"base_model.model.model.layers.0.mlp.up_proj.lora_{half}.weight" for half in "AB")


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("inside")
    save_adapter(tiny_model, root / "good")
    return root


@pytest.fixture(scope="module")
def server(tiny_model, root):
    with adapter_server(tiny_model, adapter_dir=root, aliases=["mirror/Other-Name"]) as server:
        load(server, "x", "good")
        yield server


@pytest.fixture
def folder(root, tmp_path):
    return shutil.copytree(root / "good", root / tmp_path.name)


@pytest.fixture
def refusal(server):
    def refused(path):
        before = dict(server.engine.adapters)
        response = server.post(
            "/v1/load_lora_adapter", lora_name="x", lora_path=str(path), load_inplace=True
        )
        assert response.status_code == 400, response.text
        assert server.engine.adapters == before
        (kept,) = before.values()
        assert list(kept.folder.parent.glob("*/")) == [kept.folder]
        return response.json()["error"]["message"]

    return refused


def configure(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_weights(folder, change):
    weights = {key: tensor.clone() for key, tensor in load_file(folder / WEIGHTS).items()}
    save_file(change(weights), folder / WEIGHTS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_dora": True}, '"use_dora" set to true'),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"bias": "all"}, '"bias" set to "all"'),
        ({"lora_bias": True}, "lora_bias"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "layer_replication"),
        ({"init_lora_weights": "pissa"}, "changes the base model too"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"r": 65}, "rank 65, and the setting `max_adapter_rank` is 64"),
        ({"rank_pattern": {"v_proj": 128}}, "rank 128"),
        (peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX_TUNING"),
        (peft.IA3Config(task_type="CAUSAL_LM"), "IA3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_that_peft_makes(refusal, tiny_model, folder, options, words):
    if isinstance(options, dict):
        options = peft.LoraConfig(**{"task_type": "CAUSAL_LM"} | options)
    model = AutoModelForCausalLM.from_pretrained(tiny_model)
    peft.get_peft_model(model, options).save_pretrained(folder)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("sizes", "words"),
    [
        ({"intermediate_size": 128}, "shape [4, 128], where this model"),
        ({"num_hidden_layers": 3}, "layers.2"),
    ],
)
def test_another_base(refusal, folder, tmp_path, sizes, words):
    save_adapter(save_tiny_model(tmp_path / "big", byte_fallback_tokenizer(), **sizes), folder)
    assert '/big", which is not the served model' in refusal(folder)
    configure(folder, base_model_name_or_path=None)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    "base", ["someone/other-name", "C:\\tiny\\", "/hub/models--a--Other-Name/snapshots/0f3/"]
)
def test_the_base_under_another_name(server, folder, base):
    configure(folder, base_model_name_or_path=base)
    load(server, "x", folder, load_inplace=True)
    assert len(server.engine.adapters) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"r": 8}, "need [8, 96]"),
        ({"r": 0}, "`r` should be greater than 0"),
        ({"lora_alpha": None}, "`lora_alpha` is required"),
        ({"lora_alpha": float("nan")}, "finite"),
        ({"lora_alpha": 1e30}, "is over 65504"),
        ({"task_type": "SEQ_CLS"}, "SEQ_CLS"),
        ({"use_a_later_invention": True}, "use_a_later_invention"),
        ({"later_config": {"scale": 2}}, "later_config"),
        ({"alpha_pattern": {"(": 1}}, "pattern that cannot be read"),
        ({"alpha_pattern": dict.fromkeys(map(str, range(2049)), 1)}, "at most 2048"),
        ({"alpha_pattern": {"(.*)*(.*)*x": 1}, "r": 8}, "need [8, 96]"),
        ({"notes": "x" * 2**20}, "bytes in adapter_config.json"),
    ],
)
def test_wrong_configs(refusal, folder, changes, words):
    configure(folder, **changes)
    assert words in refusal(folder)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda w: w | {A: w[A].index_fill(0, torch.tensor(1), torch.nan)}, "not a number"),
        (lambda w: w | {B: w[B] / 0}, "not a number"),
        (lambda w: w | {B: w[B].T.contiguous()}, "shape [4, 96]"),
        (lambda w: w | {A: w[A].int()}, "torch.int32"),
        (lambda w: {A: w[A]}, f"lacks {B}"),
        (lambda w: {A.replace("layers", "blocks"): w[A]}, "not LoRA for a linear layer"),
        (lambda w: w | {"large": torch.zeros(2**19)}, f"bytes in {WEIGHTS}"),
        (lambda w: {}, "has no weights"),
    ],
)
def test_wrong_weights(refusal, folder, change, words):
    edit_weights(folder, change)
    assert words in refusal(folder)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_broken_files(refusal, folder, name):
    whole = (folder / name).read_bytes()
    for content in (b"", whole[:-9], b"[1]", b"\xff" * 64):
        (folder / name).write_bytes(content)
        assert f"has a broken {name}" in refusal(folder)
    (folder / name).unlink()
    assert f"has no {name}" in refusal(folder)
    os.mkfifo(folder / name)
    assert f"has no {name}" in refusal(folder)


def test_paths_and_links_that_leave_adapter_dir(server, refusal, root, folder, tmp_path):
    outside = shutil.copytree(folder, tmp_path / "outside")
    sibling = shutil.copytree(folder, f"{root}-sibling")
    (folder / "link").symlink_to(outside)
    paths = [outside, os.path.relpath(outside, root), folder / "link", sibling, tmp_path / "none"]
    for path in paths:
        assert "inside `adapter_dir`" in refusal(path)
    for name in (CONFIG, WEIGHTS):
        (folder / name).unlink()
        (folder / name).symlink_to(outside / name)
        assert "inside `adapter_dir`" in refusal(folder)
        (folder / name).unlink()
        (folder / name).symlink_to(root / "good" / name)
    load(server, "x", folder, load_inplace=True)
    (folder / "loop").symlink_to(folder / "loop")
    for path in (folder / "loop", "a\0b", "x" * 4000, "someone/on-the-hub"):
        assert refusal(path).startswith("The adapter")


def test_sixteen_bit_weights_are_the_same_as_their_values(tiny_model, root, folder):
    copies = copies_for(Settings(model=tiny_model, adapter_dir=root))
    digests = [copies.add(str(folder)).digest]
    for dtype in (torch.bfloat16, torch.float32):
        edit_weights(folder, lambda w, to=dtype: {key: value.to(to) for key, value in w.items()})
        digests.append(copies.add(str(folder)).digest)
    configure(folder, lora_alpha=9)
    assert digests[0] != digests[1] == digests[2] != copies.add(str(folder)).digest
    copies.close()


def test_settings_that_cannot_start(tiny_model, root, folder):
    configure(folder, use_dora=True)
    good = str(root / "good")
    for given, words in (
        ({"adapters": {"x": str(folder)}}, "Cannot load .*use_dora"),
        ({"adapters": {"x": tiny_model}}, "has no adapter_config.json"),
        ({"adapters": {"x": good}, "aliases": ["x"]}, "a name of the served model"),
        ({"adapters": {"x": good, "y": good}, "max_adapters": 1}, "`max_adapters`"),
        ({"adapter_dir": root / "none"}, "`adapter_dir` names no folder"),
    ):
        settings = Settings(model=tiny_model, **given)
        with pytest.raises(StartupError, match=words):
            copies_for(settings)


def test_an_adapter_by_its_hub_name(tiny_model, root, tmp_path, monkeypatch):
    repo, commit = tmp_path / "models--someone--lora", "0" * 40
    shutil.copytree(root / "good", repo / "snapshots" / commit)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    settings = Settings(model="someone/lora", served_name="x", adapters={"y": str(root / "good")})
    settings, source = loading._locate(settings)
    assert (settings.model, settings.aliases) == (tiny_model, ["someone/lora"])
    with closing(copies_for(settings, source)) as copies:
        assert copies.configured["x"] == copies.configured["y"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (".weight", ".default.weight"),
        ("base_model.", "_orig_mod.base_model."),
        ("model.l", "model._orig_mod.l"),
    ],
)
def test_keys_as_trainers_leave_them(server, root, folder, old, new):
    edit_weights(folder, lambda w: {key.replace(old, new): value for key, value in w.items()})
    load(server, "x", folder, load_inplace=True)
    assert list(server.engine.adapters) == [server.copies.add("good").digest]


def test_embeddings_saved_beside_it_load_only_if_they_are_the_bases(
    server, refusal, tiny_model, folder
):
    base = load_file(f"{tiny_model}/model.safetensors")
    ends = ("model.embed_tokens.weight", "lm_head.weight")
    saved = {f"base_model.model.{name}": base[name].bfloat16() for name in ends}
    edit_weights(folder, lambda weights: weights | saved)
    load(server, "x", folder, load_inplace=True)
    assert list(server.engine.adapters) == [server.copies.add("good").digest]
    saved["base_model.model.lm_head.weight"][5, 5] += 0.1
    edit_weights(folder, lambda weights: weights | saved)
    assert "differs from the base" in refusal(folder)


def test_a_load_says_which_of_its_own_settings_are_not_used(server, tiny_model, folder):
    tokenizer = byte_fallback_tokenizer()
    tokenizer.save_pretrained(folder)
    assert load(server, "x", folder, load_inplace=True).text.endswith("successfully.")
    tokenizer.chat_template, tokenizer.eos_token = "{{ messages }}", "<end>"
    tokenizer.save_pretrained(folder)
    assert "base model's EOS and chat template" in load(server, "x", folder, load_inplace=True).text


def test_a_git_lfs_pointer(refusal, folder):
    (folder / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(folder)


def test_a_start_removes_the_copies_of_a_killed_process_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with closing(Scratch()) as running:
        (running.path / "copy").mkdir()
        killed = shutil.copytree(running.path, f"{str(running.path)[:-8]}12345678")
        Scratch().close()
        assert ((running.path / "copy").exists(), Path(killed).exists()) == (True, False)
