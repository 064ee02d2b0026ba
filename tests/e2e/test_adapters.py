"""Adapters that PEFT made, on a real engine, against the merged model."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file, save_file

import completiond
from tests.support.adapters import (
    PATTERNED,
    assert_logprobs,
    check,
    check_together,
    load,
    loaded,
    save_adapter,
)
from tests.support.reference import reference
from tests.support.servers import COMMAND, ROOT, wait_for
from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model

IDS = [1, *range(270, 340)]
"""More than two of vLLM's blocks, so that stale keys and values would be found."""


@pytest.fixture(scope="module")
def trained(tiny_model, adapter_dir):
    """More than vLLM has room for in a batch."""
    kinds = {
        "plain": {},
        "patterned": PATTERNED,
        "attention": {"target_modules": ["q_proj", "v_proj"], "r": 16},
        "one_layer": {"target_modules": ["up_proj"], "layers_to_transform": 1, "r": 1},
        "negative": {"lora_alpha": -4},
    }
    return {
        name: save_adapter(tiny_model, adapter_dir / name, seed, **options)
        for seed, (name, options) in enumerate(kinds.items())
    }


def test_several_adapters_share_steps_with_the_base(tiny_server, tiny_model, trained):
    references = {"tiny": reference(tiny_model)} | trained
    scores = [sum(right.scores(IDS)) for right in references.values()]
    assert len({round(score, 1) for score in scores}) == len(references)
    with loaded(tiny_server, **{name: name for name in trained}):
        replies = check_together(tiny_server, references, IDS, max_tokens=24)
        for name, right in references.items():
            reply = tiny_server.post(
                "/v1/loglikelihood", model=name, context=IDS[:-1], continuations=IDS[-1:]
            ).json()
            assert_logprobs([reply["data"][0]["logprob"]], right, IDS)
    assert [reply["model"] for reply in replies] == list(references)
    assert len({reply["system_fingerprint"] for reply in replies}) == len(references)


def test_new_weights_under_the_same_name_and_path(tiny_server, tiny_model, adapter_dir):
    folder = adapter_dir / "policy"
    old = save_adapter(tiny_model, folder, 10)
    fields = {"logprobs": 0, "return_token_ids": True, "ignore_eos": True, "stream": True}
    # More sequences than the engine takes at once, so that some start late.
    body = {"model": "policy", "prompt": IDS, "max_tokens": 4, "n": 150} | fields
    with loaded(tiny_server, policy=folder):
        before = check(tiny_server, "policy", old, IDS)
        new = save_adapter(tiny_model, folder, 11)
        check(tiny_server, "policy", old, IDS[::-1])
        with tiny_server.http.stream("POST", "/v1/completions", json=body) as stream:
            load(tiny_server, "policy", folder, load_inplace=True)
            after = check(tiny_server, "policy", new, IDS)
            chunks = [json.loads(line[6:]) for line in stream.iter_lines() if "{" in line]
    assert after["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    assert after["system_fingerprint"] != before["system_fingerprint"]
    assert {chunk["system_fingerprint"] for chunk in chunks} == {before["system_fingerprint"]}
    for index in (0, 149):
        parts = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        logprobs = [score for part in parts for score in part["logprobs"]["token_logprobs"]]
        assert_logprobs(logprobs, old, IDS + [n for part in parts for n in part["token_ids"]])


def test_the_same_weights_under_another_name_share_caches(tiny_server, trained):
    ids = [1, *range(280, 350)]
    with loaded(tiny_server, first="plain", second="plain"):
        first, second = (check(tiny_server, n, trained["plain"], ids) for n in ("first", "second"))
    assert first["system_fingerprint"] == second["system_fingerprint"]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


def test_aborts_while_weights_are_unloaded_harm_nothing(tiny_server, tiny_model, trained):
    body = {"model": "brief", "prompt": IDS, "max_tokens": 500, "n": 8, "ignore_eos": True}
    for name in trained:
        load(tiny_server, "brief", name)
        with tiny_server.http.stream(
            "POST", "/v1/completions", json=body | {"stream": True}
        ) as sent:
            next(lines := sent.iter_lines())
            tiny_server.post("/v1/unload_lora_adapter", lora_name="brief").raise_for_status()
            next(lines)
    tiny_server.wait_until_idle()
    check(tiny_server, None, reference(tiny_model), IDS)


@pytest.mark.slow
@pytest.mark.lengthy
def test_many_loads_leave_memory_and_disk_flat(tiny_server, tiny_model, adapter_dir):
    save_adapter(tiny_model, folder := adapter_dir / "churn", r=16)
    file = folder / "adapter_model.safetensors"
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    family = [psutil.Process(tiny_server.process.pid), *tiny_server.children()]

    def cycle(count):
        for number in range(count):
            next(iter(weights.values())).add_(1e-4)
            save_file(weights, file)
            with loaded(tiny_server, churn="churn"):
                if number % 10 == 0:
                    tiny_server.complete([1, 300], model="churn", max_tokens=2)
        return sum(process.memory_info().rss for process in family)

    start, series = cycle(50), len(tiny_server.http.get("/metrics").text.splitlines())
    # Each adapter has 128 KiB of weights, so keeping them would take 37 MiB.
    assert cycle(300) - start < 15 * 2**20
    assert len(tiny_server.http.get("/metrics").text.splitlines()) < series + 10
    (copies,) = Path(family[0].environ()["TMPDIR"]).glob("completiond-adapters-*")
    wait_for(lambda: not any(copies.glob("*/")))


@pytest.mark.slow
@pytest.mark.embedded
def test_the_manuals_recipe(tiny_server, tiny_model, adapter_dir):
    text = (ROOT / "docs/guides/train.md").read_text()
    code = re.search(r"Your own loop\n.*?```python\n(.*?)```", text, re.DOTALL)[1]
    env = {"URL": tiny_server.url, "MODEL": tiny_model, "ADAPTER_DIR": str(adapter_dir)}
    try:
        printed = subprocess.check_output(
            [sys.executable, "-c", code], env=os.environ | env, text=True, timeout=300
        )
    finally:
        tiny_server.post("/v1/unload_lora_adapter", lora_name="policy")
    fingerprints, gaps = zip(*map(str.split, printed.splitlines()), strict=True)
    assert len(set(fingerprints)) == 3
    assert max(map(float, gaps)) < 1e-3


@pytest.mark.embedded
def test_the_python_api_on_an_adapter_given_as_the_model(
    open_model, tiny_model, adapter_dir, trained, tmp_path, monkeypatch
):
    def assert_scores(right, **fields):
        reply = model.score(IDS, **fields)
        assert_logprobs(reply.choices[0].logprobs.token_logprobs[1:], right, IDS)
        return reply.model

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    plain, others = str(adapter_dir / "plain"), {"other": adapter_dir / "patterned"}
    with open_model(plain, adapters=others, adapter_dir=adapter_dir) as model:
        assert assert_scores(trained["plain"]) == plain
        assert assert_scores(reference(tiny_model), model=tiny_model) == tiny_model
        assert assert_scores(trained["patterned"], model="other") == "other"
        model.load_adapter("other", adapter_dir / "negative", load_inplace=True)
        assert_scores(trained["negative"], model="other")
        model.unload_adapter("other")
        with pytest.raises(completiond.CompletionError, match="has only"):
            model.score(IDS, model="other")
        with pytest.raises(completiond.CompletionError, match="served model"):
            model.unload_adapter(plain)
    assert not list(tmp_path.glob("completiond-*"))


@pytest.mark.embedded
@pytest.mark.slow
def test_gpt2s_kind_of_linear_layer(open_model, tmp_path):
    model = save_tiny_model(tmp_path / "gpt2", byte_fallback_tokenizer(), "gpt2")
    right = save_adapter(model, tmp_path / "adapter", fan_in_fan_out=True)
    shutil.copy(Path(model, "config.json"), tmp_path / "adapter")  # As some trainers do.
    with open_model(str(tmp_path / "adapter")) as opened:
        assert_logprobs(opened.score(IDS).choices[0].logprobs.token_logprobs[1:], right, IDS)


@pytest.mark.slow
def test_run_gives_its_model_to_lines_that_name_none(tiny_server, trained, tmp_path):
    line = {"context": IDS[:-1], "continuations": IDS[-1:]}
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(f"{json.dumps(line)}\n{json.dumps(line | {'model': 'negative'})}\n")
    command = [*COMMAND, "run", source, "plain", "-o", output, "--url", tiny_server.url]
    with loaded(tiny_server, plain="plain", negative="negative"):
        subprocess.run(command, check=True, timeout=120)
    lines = sorted(map(json.loads, output.read_text().splitlines()), key=lambda x: x["custom_id"])
    for done, name in zip(lines, ("plain", "negative"), strict=True):
        assert_logprobs([done["response"]["body"]["data"][0]["logprob"]], trained[name], IDS)
