"""Pauses and full weights from a folder, against transformers on the same weights."""

import json
import math
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support import weights
from tests.support.adapters import loaded, save_adapter
from tests.support.reference import reference
from tests.support.servers import run_server, wait_for
from tests.support.weights import GENERATE, assert_serves, generate, ok, save_checkpoint, update
from tests.support.wire import assert_close, events, refusal

pytestmark = pytest.mark.slow
IDS = list(range(260, 330))


@pytest.fixture
def learner(trainer, tiny_model, weights_dir):
    """The shared server, with its first weights given back afterwards."""
    reference(tiny_model).model.save_pretrained(weights_dir / "first")
    yield trainer
    ok(trainer.post("/resume"))
    update(trainer, "first")


def test_tokens_in_and_out_streamed_or_not(trainer, tiny_model):
    params = {"max_tokens": 9, "min_tokens": 3, "logprobs": 2, "seed": 5, "logit_bias": {2: 100}}
    (whole,) = generate(trainer, IDS, **params)["choices"]
    assert (whole["token_ids"][3:], whole["finish_reason"]) == ([2], "stop")
    for token, entry in zip(whole["token_ids"], whole["logprobs"]["content"], strict=True):
        assert (entry["token_id"], entry["token"]) == (token, f"token_id:{token}")
        assert entry["top_logprobs"][0] == {n: v for n, v in entry.items() if n != "top_logprobs"}
        assert {1, 2} <= {each["rank"] for each in entry["top_logprobs"]}
    *chunks, done = events(
        trainer.post(GENERATE, token_ids=IDS, sampling_params=params, stream=True)
    )
    pieces = [chunk["choices"][0] for chunk in chunks]
    assert [token for piece in pieces for token in piece["token_ids"]] == whole["token_ids"]
    streamed = [value for piece in pieces for value in weights.logprobs(piece)]
    assert_close(streamed, weights.logprobs(whole))
    assert (pieces[-1]["weight_versions"], done) == (whole["weight_versions"], "[DONE]")

    scored = generate(trainer, IDS, max_tokens=1, prompt_logprobs=1, prompt_logprob_start=67)
    *skipped, one, two = scored["prompt_logprobs"]
    assert skipped == [None] * 68
    got = [one[str(IDS[-2])]["logprob"], two[str(IDS[-1])]["logprob"]]
    assert_close(got, reference(tiny_model).scores(IDS)[-2:])


@pytest.mark.lengthy
def test_fifty_updates_under_load(learner, tiny_model, weights_dir):
    """Each reply is that of one set of weights, the one that its fingerprint names."""
    stop, replies, by_fingerprint, sizes = threading.Event(), [], {}, []

    def load():
        while not stop.wait(0.05):
            replies.append(generate(learner, IDS[:40], max_tokens=4, temperature=0, logprobs=0))

    def memory():
        family = [psutil.Process(learner.process.pid), *learner.children()]
        return sum(process.memory_info().rss for process in family)

    first = reference(tiny_model)
    by_fingerprint[assert_serves(learner, first, IDS)] = first
    with ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(load) for _ in range(2)]
        try:
            for step in range(50):
                right = save_checkpoint(tiny_model, weights_dir / "policy", step)
                update(learner, "policy")
                by_fingerprint[assert_serves(learner, right, IDS)] = right
                sizes.append(memory())
        finally:
            stop.set()
        assert [client.result() for client in clients] == [None, None]
    assert len(by_fingerprint) == 51
    assert len({reply["system_fingerprint"] for reply in replies}) > 10
    for reply in replies[:: len(replies) // 50 + 1]:
        right, (choice,) = by_fingerprint[reply["system_fingerprint"]], reply["choices"]
        expected = weights.greedy_logprobs(learner, right, IDS[:40], choice["token_ids"])
        assert_close(weights.logprobs(choice), expected)
    print("MiB", [size >> 20 for size in sizes[::7]])
    assert min(sizes[-5:]) - max(sizes[5:10]) < 8 * 2**20


def test_a_frozen_rollout_goes_on_with_the_new_weights(learner, tiny_model, weights_dir):
    new = save_checkpoint(tiny_model, weights_dir / "sharded", 1, max_shard_size="100kB")

    def meanwhile():
        assert (ok(learner.http.get("/is_paused")), learner.health()) == (
            {"is_paused": True},
            "ready",
        )
        update(learner, "sharded")

    choice = weights.frozen_rollout(learner, IDS[:4], 120, meanwhile)
    weights.assert_spans(learner, choice, IDS[:4], reference(tiny_model), new)


def test_an_abort_returns_what_was_sampled(learner, tiny_model):
    params = {"max_tokens": 120, "ignore_eos": True, "logprobs": 0, "temperature": 0, "n": 300}
    with ThreadPoolExecutor(1) as pool:
        rollouts = pool.submit(generate, learner, IDS[:4], **params)
        wait_for(lambda: learner.metric("completiond_active_sequences"))
        ok(learner.post("/pause"))
        reply = rollouts.result(30)
    longest = max(reply["choices"], key=lambda choice: len(choice["token_ids"]))
    assert {choice["finish_reason"] for choice in reply["choices"]} == {"abort"}
    assert reply["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in reply["choices"])
    expected = weights.greedy_logprobs(
        learner, reference(tiny_model), IDS[:4], longest["token_ids"]
    )
    assert_close(weights.logprobs(longest), expected)


def test_a_reset_empties_both_caches(trainer):
    def cached(**params):
        usage = generate(trainer, IDS[::-1], max_tokens=1, **params)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    for params in ({}, {"prompt_logprobs": 1}):
        ok(trainer.post("/reset_prefix_cache"))
        assert [cached(**params), cached(**params)] == [False, True]


def edited(change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return damage


def configured(**values):
    def damage(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | values))

    return damage


def cut(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])


def linked_out(folder):
    (folder / "model.safetensors").rename(outside := folder.parents[1] / "outside.safetensors")
    (folder / "model.safetensors").symlink_to(outside)


NORM = "model.norm.weight"


@pytest.mark.embedded
@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (cut, "cut or broken"),
        (linked_out, "inside `weights_dir`"),
        (lambda folder: (folder / "model.safetensors").unlink(), 'no "model.safetensors"'),
        (lambda folder: (folder / "adapter_model.safetensors").touch(), "adapter_model"),
        (lambda folder: (folder / "config.json").write_text("["), "cut or broken"),
        (edited(lambda tensors: tensors[NORM][3:4].fill_(math.nan)), "not a finite number"),
        (edited(lambda tensors: tensors[NORM][3:4].fill_(-math.inf)), "not a finite number"),
        (edited(lambda tensors: tensors.pop(NORM)), "no weights for norm.weight"),
        (edited(lambda tensors: tensors.update(extra=tensors[NORM] + 1)), '"extra"'),
        (edited(lambda tensors: tensors.update({NORM: tensors[NORM][1:] + 1})), "shape [63]"),
        (edited(lambda tensors: tensors[NORM].fill_(3e38)), "nothing changed"),
        (edited(lambda tensors: tensors.update({NORM: tensors[NORM].char()})), "kind of number"),
        (lambda folder: (folder / "config.json").write_text("[" * 10**5), "cut or broken"),
        (configured(model_type="mistral"), '"mistral"'),
        (configured(hidden_act="gelu"), "hidden_act"),
    ],
)
def test_bad_weights_change_nothing(trainer, tiny_model, weights_dir, tmp_path, damage, named):
    before = assert_serves(trainer, reference(tiny_model), IDS)
    save_checkpoint(tiny_model, folder := weights_dir / tmp_path.name, 1)
    damage(folder)
    error = refusal(trainer.post("/update_weights", weight_dir=folder.name))
    assert (named in error["message"], error["param"]) == (True, "weight_dir"), error
    assert assert_serves(trainer, reference(tiny_model), IDS) == before


@pytest.mark.embedded
@pytest.mark.parametrize("place", ["..", "/", "a/../../b", "missing", "a\0"])
def test_a_path_that_is_no_folder_inside_is_refused(trainer, place):
    assert refusal(trainer.post("/update_weights", weight_dir=place))["param"] == "weight_dir"


@pytest.mark.embedded
def test_masks_named_ids_and_adapters_on_new_weights(engine, tiny_model, weights_dir):
    settings = {"training": True, "weights_dir": weights_dir, "adapter_dir": weights_dir}
    settings |= {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
    new = save_checkpoint(tiny_model, weights_dir / "next", 1)
    merged = save_adapter(weights_dir / "next", weights_dir / "adapter")
    folder = shutil.copytree(weights_dir / "next", weights_dir / "overwritten")
    with (
        run_server(
            engine, tiny_model, aliases="next", max_logprob_entries=999, **settings
        ) as server,
        loaded(server, policy="adapter"),
    ):
        update(server, folder)
        (folder / "model.safetensors").write_bytes(b"")
        assert_serves(server, merged, IDS, "policy")
        weights.assert_masks(server, new, IDS)
        weights.assert_named_ids(server, new, IDS[:3:-1])
        wide = {"top_p": 0.9999, "max_tokens": 50, "ignore_eos": True}
        reply = server.post(GENERATE, token_ids=IDS, sampling_params=wide)
        assert "max_logprob_entries" in refusal(reply)["message"]
