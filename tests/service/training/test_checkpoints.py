"""A trainer's config.json against the served one. Both are compared whole."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from completiond import CompletionError
from completiond.service.loading.source import locate_model
from completiond.service.training.checkpoints import Checkpoints
from completiond.settings import Settings
from tests.support.servers import SMOL


@pytest.fixture
def check(tmp_path):
    def compare(served, change):
        for name in ("served", "new"):
            served.save_pretrained(tmp_path / name)
            save_file({"a": torch.ones(1)}, tmp_path / name / "model.safetensors")
        config = json.loads((tmp_path / "new/config.json").read_text())
        config.get("text_config", config).update(change)
        (tmp_path / "new/config.json").write_text(json.dumps(config))
        settings = Settings(model=str(tmp_path / "served"), weights_dir=tmp_path)
        return Checkpoints(settings, locate_model(settings)).check("new", "float32")

    return compare


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("granite", {"logits_scaling": 8.0}),
        ("gemma3_text", {"query_pre_attn_scalar": 1}),
        ("gemma3", {"query_pre_attn_scalar": 1}),
        ("gpt2", {"activation_function": "relu"}),
        ("llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}),
        ("llama", {"a_later_invention": 2}),
    ],
)
def test_any_other_value_is_refused_by_name(check, family, change):
    with pytest.raises(CompletionError, match=next(iter(change))):
        check(AutoConfig.for_model(family), change)


@pytest.mark.parametrize("family", ["gpt2", "gemma3", "qwen3_moe"])
def test_what_trainers_change_is_taken(check, family):
    change = {"use_cache": False, "pad_token_id": 7, "dtype": "bfloat16", "attention_dropout": 0.1}
    assert check(AutoConfig.for_model(family), change | {"transformers_version": "4.0"}).is_dir()


@pytest.mark.parametrize("model", [SMOL, "openai-community/gpt2"])
def test_a_published_config_is_taken_after_transformers_has_saved_it(tmp_path, model):
    AutoConfig.from_pretrained(model).save_pretrained(tmp_path)
    source = locate_model(settings := Settings(model=model, weights_dir=tmp_path))
    (tmp_path / "model.safetensors").hardlink_to(source.model.find("model.safetensors").resolve())
    assert Checkpoints(settings, source).check(".", "float32") == tmp_path
