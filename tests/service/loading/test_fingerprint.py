"""Whatever can change a result changes `system_fingerprint`, and a copy of a model does not."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from completiond.service.loading import revision
from completiond.service.loading.fingerprint import model_fingerprint
from completiond.service.loading.model_files import load_model_files
from completiond.service.loading.source import locate_model
from completiond.settings import Settings
from tests.support.scripted import ScriptedEngine

ENGINE = ScriptedEngine().info


@pytest.fixture
def folder(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(revision.constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def fingerprint(model, while_loading=lambda: None, engine=ENGINE, **settings):
    settings = Settings(model=str(model), **settings)
    files = load_model_files(settings, locate_model(settings))
    while_loading()
    return model_fingerprint(settings, files, engine)


def flip_a_bit(file, at=-20_001):
    """The size and the time of modification stay."""
    before, data = file.stat(), bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_with_notes_and_outputs_beside_it_agrees(folder, tiny_model):
    for name in ("README.md", ".gitattributes", "optimizer.pt", "out.csv", "out.csv.progress"):
        (folder / name).write_text("a")
    assert fingerprint(folder) == fingerprint(tiny_model)


@pytest.mark.parametrize("name", ["model.safetensors", "modeling.py", "weights.new", "sub/a.bin"])
def test_any_byte_of_any_file_counts(folder, name):
    (folder / "sub").mkdir()
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "sub/a.bin"}}')
    (folder / name).write_bytes(bytes(2**22))
    before = fingerprint(folder)
    flip_a_bit(folder / name)
    assert fingerprint(folder) != before


def test_a_digest_is_remembered_until_its_file_changes(folder, monkeypatch):
    monkeypatch.setattr(revision, "_WORTH_REMEMBERING", 0)
    monkeypatch.setattr(revision, "_CLOCK_TICK_NS", 0)
    before, read, digest = fingerprint(folder), [], revision.file_digest
    monkeypatch.setattr(revision, "file_digest", lambda *a: read.append(a[0].name) or digest(*a))
    assert (fingerprint(folder), read) == (before, [])
    flip_a_bit(weights := folder / "model.safetensors")
    assert (fingerprint(folder) != before, read) == (True, [str(weights)])


def test_files_that_change_during_the_load_match_no_other_start(folder):
    before = fingerprint(folder)
    during = fingerprint(folder, lambda: flip_a_bit(folder / "model.safetensors"))
    assert during not in (before, fingerprint(folder))


def test_a_tokenizer_and_a_template_from_elsewhere_count_by_their_contents(folder, tiny_model):
    elsewhere = {"engine_args": {"tokenizer": str(folder)}}
    assert (before := fingerprint(tiny_model)) == fingerprint(tiny_model, **elsewhere)
    described = json.loads((folder / "tokenizer.json").read_text())
    del described["model"]["merges"][-1]
    (folder / "tokenizer.json").write_text(json.dumps(described))
    (template := folder / "own.jinja").write_text("{{ messages }}")
    assert before != fingerprint(tiny_model, **elsewhere)
    assert before != fingerprint(tiny_model, chat_template=template)


def test_a_setting_counts_unless_it_is_known_to_be_harmless(tiny_model):
    arguments = {"gpu_memory_utilization": 0.5, "hf_token": "a", "max_num_seqs": 3}
    harmless = {"port": 1, "api_key": ["a"], "max_pending": 2, "engine_args": arguments}
    assert fingerprint(tiny_model, **harmless) == fingerprint(tiny_model)
    others = [
        {},
        {"defaults": {"temperature": 0.5}},
        {"default_max_tokens": 5},
        {"logprobs_mode": "processed_logprobs"},
        {"engine_args": {"kv_cache_dtype": "fp8"}},
        {"engine_args": {"hf_overrides": {"rope_theta": 1}}},
        {"engine_args": {"hf_overrides": {"rope_theta": 2}}},
        {"engine_args": {"a_later_invention": True}},
    ]
    assert len({fingerprint(tiny_model, **each) for each in others}) == len(others)


def test_vllms_device_and_variables_count(tiny_model, monkeypatch):
    engine = replace(ENGINE, limits=replace(ENGINE.limits, name="vllm"))
    before = fingerprint(tiny_model, engine=engine)
    assert fingerprint(tiny_model, engine=replace(engine, device="cuda")) != before
    for name in ("VLLM_API_KEY", "VLLM_LOGGING_LEVEL", "VLLM_PORT_80_TCP", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.setenv(name, "1")
    assert fingerprint(tiny_model, engine=engine) == before
    monkeypatch.setenv("VLLM_USE_DEEP_GEMM", "0")
    assert fingerprint(tiny_model, engine=engine) != before
