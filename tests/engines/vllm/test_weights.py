"""New weights, sampling masks and a teacher's named ids, on the GPU's runner."""

import json

import pytest
from safetensors.torch import load_file

from tests.engines.vllm.conftest import SMALL_ENGINE
from tests.support import weights
from tests.support.adapters import loaded, save_adapter
from tests.support.reference import reference
from tests.support.servers import run_server
from tests.support.tiny import byte_fallback_tokenizer, save_tiny_model
from tests.support.weights import assert_serves, ok, save_checkpoint
from tests.support.wire import refusal


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Its output layer is tied, so no file has weights for it."""
    folder = tmp_path_factory.mktemp("tied")
    return save_tiny_model(folder, byte_fallback_tokenizer(), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def right(tiny_model):
    return reference(tiny_model)


@pytest.fixture(scope="module")
def learner(engine, tiny_model, weights_dir):
    """Its tests change it for good, so they run in order."""
    arguments = SMALL_ENGINE | {
        "weight_transfer_config": json.dumps({"backend": "files"}),
        "worker_cls": "tests.support.transfer.Worker",
    }
    settings = {"training": True, "weights_dir": weights_dir, "max_model_len": 256}
    settings |= {"return_sampling_mask": True, "logprobs_mode": "processed_logprobs"}
    settings |= {"adapter_dir": weights_dir, "max_adapter_rank": 8, "aliases": "next"}
    with run_server(engine, tiny_model, engine_args=arguments, **settings) as server:
        yield server


def test_server_info_has_what_trl_reads_before_a_transfer(learner):
    model = ok(learner.http.get("/server_info?config_format=json"))["vllm_config"]["model_config"]
    assert (model["quantization"], model["sleep_preserve_parameter_names"]) == (None, [])


def test_sampling_masks(learner, right, tokens):
    weights.assert_masks(learner, right, tokens(8), 2)


def test_a_teachers_named_ids(learner, right, tokens):
    weights.assert_named_ids(learner, right, tokens(66))


def test_the_old_weights_serve_on_after_a_refusal(learner, tiny_model, right, weights_dir, tokens):
    save_checkpoint(tiny_model, weights_dir / "too-large", 3)
    reply = learner.post("/update_weights", weight_dir="too-large")
    assert "old weights serve on: Updating" in refusal(reply, 409)["message"]
    assert_serves(learner, right, tokens(8))


def test_a_rollout_goes_on_with_weights_that_were_transferred(
    learner, tiny_model, right, weights_dir, tokens
):
    ids, file = tokens(40), weights_dir / "sent/model.safetensors"
    old = assert_serves(learner, right, ids)
    new, names = save_checkpoint(tiny_model, file.parent, 2), sorted(load_file(file))

    def transfer():
        ok(learner.post("/start_weight_update"))
        for part in (names[:5], names[5:]):
            ok(learner.post("/update_weights", update_info={"names": part}))
        refusal(learner.post("/resume"), 409)
        ok(learner.post("/finish_weight_update", weight_version="step 7"))

    refusal(learner.post("/init_weight_transfer_engine", init_info={"port": 1}))
    ok(learner.post("/init_weight_transfer_engine", init_info={"file": str(file)}))
    choice = weights.frozen_rollout(learner, ids, 200, transfer)
    weights.assert_spans(learner, choice, ids, right, new)
    assert [span["version"] for span in choice["weight_versions"]] == ["default", "step 7"]
    assert assert_serves(learner, new, ids) != old


def test_an_adapter_outlasts_new_weights_from_a_folder(learner, tiny_model, weights_dir, tokens):
    new = save_checkpoint(tiny_model, weights_dir / "next", 1)
    merged, ids = save_adapter(weights_dir / "next", weights_dir / "adapter"), tokens(8)
    with loaded(learner, policy="adapter"):
        weights.update(learner, "next")
        assert_serves(learner, merged, ids, "policy")
    assert_serves(learner, new, ids)


def test_a_part_is_checked_as_nccl_would_read_it():
    from completiond.engines.vllm.compat.transfers import check_part

    part = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1]]}
    check_part("nccl", part)
    for bad in (part | {"shapes": []}, part | {"name": "a"}):
        with pytest.raises((TypeError, ValueError)):
            check_part("nccl", bad)


def test_an_update_that_fails_half_way_stops_the_server(learner):
    ok(learner.post("/start_weight_update"))
    assert "each worker" in refusal(learner.post("/update_weights", update_info=[]))["message"]
    reply = learner.post("/update_weights", update_info={"names": ["no.such.weight"]})
    assert "half way" in refusal(reply, 503)["message"]
    assert learner.process.wait(60) == 1
    assert "failed half way" in learner.log()
