"""A trainer's checkpoints, and the checks of the trainers' routes that every engine must pass."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tests.support.reference import Reference
from tests.support.servers import wait_for
from tests.support.wire import assert_close

GENERATE = "/inference/v1/generate"


def save_checkpoint(model, folder, seed, **options):
    """Save the model with every weight moved a little. Returns its `Reference`."""
    trained = Reference(str(model))
    torch.manual_seed(seed)
    with torch.no_grad():
        for weight in trained.model.parameters():
            weight += 0.1 * weight.std().nan_to_num() * torch.randn_like(weight)
    trained.model.save_pretrained(folder, **options)
    trained.tokenizer.save_pretrained(folder)
    return trained


def ok(response):
    assert response.status_code == 200, response.text
    return response.json()


def update(server, folder):
    ok(server.post("/update_weights", weight_dir=str(folder)))


def generate(server, ids, model=None, **params):
    return ok(server.post(GENERATE, model=model, token_ids=ids, sampling_params=params))


def logprobs(choice):
    return [entry["logprob"] for entry in choice["logprobs"]["content"]]


def greedy_logprobs(server, right, ids, sampled):
    """A server's own logits processor may ban a token, which processed logprobs then show."""
    rows = right.logits(ids + sampled[:-1])[len(ids) - 1 :].clone()
    rows[:, getattr(server, "banned", [])] = -torch.inf
    return rows.log_softmax(-1)[range(len(sampled)), sampled].tolist()


def assert_serves(server, right, ids, model=None):
    """Scores and greedy logprobs are the reference's. Returns the fingerprint."""
    greedy = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}
    reply = generate(server, ids, model, logprobs=0, prompt_logprobs=0, **greedy)
    (choice,) = reply["choices"]
    rows = zip(reply["prompt_logprobs"][1:], ids[1:], strict=True)
    assert_close([row[str(token)]["logprob"] for row, token in rows], right.scores(ids))
    assert_close(logprobs(choice), greedy_logprobs(server, right, ids, choice["token_ids"]))
    return reply["system_fingerprint"]


def frozen_rollout(server, ids, length, meanwhile):
    """A rollout that `mode=keep` freezes part of the way, while `meanwhile` is called."""
    params = {"max_tokens": length, "ignore_eos": True, "logprobs": 0, "temperature": 0}
    started = "completiond_time_to_first_token_seconds_count"
    with ThreadPoolExecutor(1) as pool:
        before = server.metric(started)
        rollout = pool.submit(generate, server, ids, **params)
        wait_for(lambda: server.metric(started) > before, 120)
        ok(server.post("/pause?mode=keep"))
        meanwhile()
        assert not rollout.done()
        ok(server.post("/resume"))
        return rollout.result()["choices"][0]


def assert_spans(server, choice, ids, old, new):
    """Each token's logprob is that of the weights which `weight_versions` names for it."""
    first, second = choice["weight_versions"]
    border, sampled = first["end"], choice["token_ids"]
    assert (first["start"], second["start"], second["end"]) == (0, border, len(sampled))
    before, after = (greedy_logprobs(server, right, ids, sampled) for right in (old, new))
    assert_close(logprobs(choice), before[:border] + after[border:])


def assert_masks(server, right, ids, count=3):
    for params in ({"top_k": 5}, {"top_p": 0.6, "temperature": 0.7}):
        fields = {"max_tokens": count, "logprobs": 0, "ignore_eos": True, "seed": 3}
        (choice,) = generate(server, ids, **fields, **params)["choices"]
        rows = right.logits(ids + choice["token_ids"][:-1])[len(ids) - 1 :]
        for row, mask, entry in zip(
            rows, choice["sampling_mask"], choice["logprobs"]["content"], strict=True
        ):
            shares, order = (row / params.get("temperature", 1)).softmax(-1).sort(descending=True)
            kept = params.get("top_k") or int((shares.cumsum(0) < params["top_p"]).sum()) + 1
            assert sorted(mask) == sorted(order[:kept].tolist())
            share = shares[order == entry["token_id"]] / shares[:kept].sum()
            assert_close(entry["logprob"], share.log().item())
    (greedy,) = generate(server, ids, max_tokens=1, temperature=0)["choices"]
    assert greedy["sampling_mask"] == [greedy["token_ids"]]
    assert generate(server, ids, max_tokens=1)["choices"][0]["sampling_mask"] is None


def assert_named_ids(server, right, shared):
    """Two rollouts share a prompt of over 64 tokens, which the second finds computed."""
    for own, cached in (([31, 32, 33], 0), ([41, 42, 43], 64)):
        ids, rows = shared + own, [[300, 301], [302], [-1, 303]]
        named = {"prompt_logprob_start": len(shared) - 1, "prompt_logprob_token_ids": rows}
        reply = generate(server, ids, max_tokens=1, temperature=0, **named)
        got = np.load(io.BytesIO(base64.b64decode(reply["prompt_token_id_logprobs"])))
        expected = right.logits(ids).log_softmax(-1)[len(shared) - 1 : -1].numpy()
        padded = np.array([[300, 301], [302, -1], [-1, 303]])
        expected = np.where(padded < 0, -np.inf, np.take_along_axis(expected, padded, 1))
        np.testing.assert_allclose(got, expected, atol=1e-3)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= cached
