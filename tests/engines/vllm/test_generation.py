"""Seeds, sampling fields, stops, constraints and aborts on the GPU's runner."""

import json
import re
import signal
import time

import pytest
import torch
import transformers

from tests.support.servers import wait_for
from tests.support.wire import assert_close, events, fold, open_request

PROMPT = [1, 290, 280, 310, 330]
IDS = {"return_token_ids": True, "ignore_eos": True}


def test_it_is_the_gpus_runner(runner):
    assert "V1 model runner" not in runner.log()
    assert runner.http.get("/v1/models").json()["data"][0]["deterministic"] is False


def test_each_seed_replays_alone(runner):
    fields = {"max_tokens": 3, "temperature": 2, "top_p": 0.95, **IDS}
    choices = runner.complete(PROMPT, n=3, seed=2**63 - 1, **fields)["choices"]
    assert len({tuple(choice["token_ids"]) for choice in choices}) == 3
    for choice in choices[:2]:
        assert runner.choice(PROMPT, seed=choice["seed"], **fields) == choice | {"index": 0}


@pytest.mark.parametrize(
    ("fields", "warper"),
    [
        ({"top_k": 2}, transformers.TopKLogitsWarper(2)),
        ({"top_p": 0.1}, transformers.TopPLogitsWarper(0.1)),
        ({"min_p": 0.6}, transformers.MinPLogitsWarper(0.6)),
    ],
)
def test_filters_keep_what_transformers_keeps(runner, right, fields, warper):
    logits = right.logits(PROMPT)[-1:]
    kept = set(warper(None, logits / 2)[0].isfinite().nonzero()[:, 0].tolist())
    fields |= {"n": 8, "max_tokens": 1, "temperature": 2, "seed": 1, "logprobs": 0, **IDS}
    choices = runner.complete(PROMPT, **fields)["choices"]
    drawn = [choice["token_ids"][0] for choice in choices]
    assert 1 < len(set(drawn)) <= len(kept) < 20
    assert set(drawn) <= kept
    raw = logits.log_softmax(-1)[0, drawn].tolist()
    assert_close([choice["logprobs"]["token_logprobs"][0] for choice in choices], raw)


@pytest.mark.parametrize(
    "penalty", [{"presence_penalty": 2}, {"frequency_penalty": 1.5}, {"repetition_penalty": 3}]
)
def test_bias_and_penalties(runner, right, penalty):
    # The bias leaves two tokens in play, the first just ahead, and a penalty then acts on it.
    ids, second = list(PROMPT), right.logits([*PROMPT, 300])[-1]
    first = right.logits(PROMPT)[-1]
    rival = int(((first[300] - first) - (second[300] - second)).nan_to_num(0, 0, 0).argmax())
    bias = {300: 30.0, rival: 29.5 + float(second[300] - second[rival])}

    def greedy(presence_penalty=0, frequency_penalty=0, repetition_penalty=1):
        generated = []
        for _ in range(3):
            logits = right.logits(ids + generated)[-1].clone()
            logits[list(bias)] += torch.tensor(list(bias.values()))
            for token in {*ids, *generated}:
                logits[token] *= repetition_penalty ** (-1 if logits[token] > 0 else 1)
            for token in set(generated):
                logits[token] -= presence_penalty + frequency_penalty * generated.count(token)
            generated.append(int(logits.argmax()))
        return generated

    choice = runner.choice(ids, max_tokens=3, temperature=0, logit_bias=bias, **penalty, **IDS)
    assert choice["token_ids"] == greedy(**penalty) != greedy()


def test_best_of_takes_the_likeliest(runner):
    fields = {"max_tokens": 2, "seed": 4, "logprobs": 0, **IDS}
    candidates = runner.complete(PROMPT, n=3, **fields)["choices"]
    best = max(candidates, key=lambda choice: sum(choice["logprobs"]["token_logprobs"]))
    assert runner.choice(PROMPT, best_of=3, **fields)["token_ids"] == best["token_ids"]


def test_an_eos_that_only_the_models_config_names_waits_for_min_tokens(runner):
    choice = runner.choice(PROMPT, logit_bias={3: 100}, min_tokens=2, return_token_ids=True)
    assert (choice["finish_reason"], choice["stop_reason"]) == ("stop", None)
    assert (len(choice["token_ids"]), choice["token_ids"][-1]) == (3, 3)


def test_constraints_hold_from_the_first_token_beside_a_reasoning_parser(runner, right):
    choice = runner.choice(PROMPT, guided_regex="[xy]{2}", logprobs=1, return_token_ids=True)
    assert re.fullmatch("[xy]{2}", choice["text"])
    raw = right.scores(PROMPT + choice["token_ids"])[len(PROMPT) - 1 : -1]
    assert_close(choice["logprobs"]["token_logprobs"], raw)
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 1, "maxItems": 1}
    assert json.loads(runner.choice(PROMPT, guided_json=schema)["text"]) in ([1], [2])


def test_a_client_that_leaves_aborts_its_sequence(runner):
    before = runner.metric("vllm:generation_tokens_total")
    with open_request(runner, {"prompt": PROMPT, "max_tokens": 250, "stream": True, **IDS}):
        wait_for(lambda: runner.metric("vllm:generation_tokens_total") > before, 120)
        until_leaving = runner.metric("vllm:generation_tokens_total")
    runner.wait_until_idle()
    runner.complete(PROMPT, max_tokens=2)
    wait_for(lambda: not runner.metric("vllm:num_requests_running"))
    assert runner.metric("vllm:generation_tokens_total") < until_leaving + 20


def test_rows_are_the_same_when_steps_outrun_the_reader(runner):
    """A stopped API process stands in for a fast GPU."""
    fields = {"max_tokens": 6, "temperature": 0, "logprobs": 3, **IDS}
    began = time.monotonic()
    expected = runner.choice(PROMPT, **fields)
    duration = time.monotonic() - began
    before = runner.metric("vllm:generation_tokens_total")
    with runner.http.stream(
        "POST", "/v1/completions", json={"prompt": PROMPT, "stream": True, **fields}
    ) as reply:
        wait_for(lambda: runner.metric("vllm:generation_tokens_total") > before, 120)
        runner.process.send_signal(signal.SIGSTOP)
        time.sleep(duration)
        runner.process.send_signal(signal.SIGCONT)
        reply.read()
    (streamed,) = fold(events(reply))
    for choice in (expected, streamed):
        del choice["seed"]
    assert_close(streamed, expected)
    assert {len(top) for top in streamed["logprobs"]["top_logprobs"]} == {3}
