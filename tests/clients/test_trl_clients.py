"""The clients inside TRL, driven by themselves. They want vLLM and NCCL, which get stand-ins."""

from pathlib import Path

import pytest
import torch
from accelerate import PartialState
from trl.experimental.async_distillation import vllm_client as distillation_client
from trl.experimental.async_distillation import weight_transfer as distillation_transfer
from trl.generation import async_vllm_client, vllm_client, weight_transfer

from tests.support.reference import reference
from tests.support.servers import COMMAND, run_process, run_server
from tests.support.wire import assert_close

IDS = [1, 300, 301, 302]
CHAT = [{"role": "user", "content": "tea?"}]
WEIGHTS = {"names": ["weight"], "dtype_names": ["float32"], "shapes": [[2, 2]]}


@pytest.fixture(autouse=True)
def broadcast(monkeypatch):
    """The names of the tensors that would have gone through NCCL."""
    sent = []
    stand_ins = {
        "is_vllm_available": lambda **_: True,
        "get_ip": lambda: "127.0.0.1",
        "get_open_port": lambda: 0,
        "open_trainer_endpoint": lambda _: "a group",
        "packed_nccl_broadcast_producer": lambda iterator, **_: sent.extend(dict(iterator)),
        "_HAS_STATEFUL_TRAINER_ENGINE": True,
        "_HAS_GENERATE_LOGPROBS": True,
        "_HAS_RESET_PREFIX_CACHE_SUCCESS": True,
    }
    for module in (vllm_client, weight_transfer, distillation_transfer):
        for name, value in stand_ins.items():
            monkeypatch.setattr(module, name, value, raising=False)
    PartialState(cpu=True)  # TRL's loggers need one.
    return sent


@pytest.fixture(scope="module")
def sampler(tiny_model):
    settings = {"logprobs_mode": "processed_logprobs", "max_logprobs": 100}
    with run_server(
        "embedded", tiny_model, training=True, return_sampling_mask=True, **settings
    ) as server:
        yield server
        assert "was ignored" not in server.log()


@pytest.fixture(scope="module")
def receiver():
    """Only vLLM takes a transfer, so here the engine is a scripted one."""
    command = [Path(COMMAND[0]).with_name("python"), "-m", "tests.support.scripted", "0"]
    with run_process(command, {"COMPLETIOND_TRAINING": "1"}) as server:
        yield server


@pytest.mark.parametrize("mode", ["ids", "text", "chat", "masks"])
def test_rollouts(sampler, tiny_model, mode):
    client, right = vllm_client.VLLMClient(sampler.url), reference(tiny_model)
    if mode == "chat":
        reply = client.chat([CHAT], n=2, max_tokens=4)
    else:
        prompt = "the fox" if mode == "text" else IDS
        reply = client.generate([prompt], n=2, max_tokens=4, return_sampling_mask=mode == "masks")
    (prompt,) = reply["prompt_ids"]
    assert len(reply["completion_ids"]) == 2
    for ids, logprobs in zip(reply["completion_ids"], reply["logprobs"], strict=True):
        assert_close([row[0] for row in logprobs], right.scores(prompt + ids)[len(prompt) - 1 :])


def test_a_teachers_logprobs(sampler, tiny_model):
    reply = vllm_client.VLLMClient(sampler.url).get_sequence_logprobs([IDS], [2])
    rows = reference(tiny_model).logits(IDS)[1:3].log_softmax(-1)
    assert_close(reply["logprobs"][0], rows.topk(100).values.tolist())


def test_a_constrained_rollout(sampler, tiny_model):
    reply = vllm_client.VLLMClient(sampler.url).generate([IDS], structured_outputs_regex="[0-9]{3}")
    text = reference(tiny_model).tokenizer.decode(reply["completion_ids"], skip_special_tokens=True)
    assert len(str(*text)) == 3
    assert str(*text).isdigit()


def version(server):
    choice = server.choice("a", max_tokens=1, return_weight_versions=True)
    return choice["weight_versions"][0]["version"]


def test_full_weights_from_grpo(receiver, broadcast):
    client, before = vllm_client.VLLMClient(receiver.url), version(receiver)
    client.init_communicator("cuda")
    client.communicator = None  # There is no group to close at exit.
    client.update_model_params(torch.nn.Linear(2, 2, bias=False))
    client.reset_prefix_cache()
    client.reset_encoder_cache()
    assert (broadcast, version(receiver) != before) == (["weight"], True)


@pytest.mark.parametrize(
    ("transfer", "client"),
    [
        (weight_transfer, async_vllm_client.AsyncVLLMClient),
        (distillation_transfer, distillation_client.VLLMClient),
    ],
    ids=["grpo", "distillation"],
)
def test_full_weights_from_an_async_trainer(receiver, broadcast, transfer, client):
    sender, before = transfer.WeightTransferClient(client(receiver.url), WEIGHTS), version(receiver)
    sender.init_weight_transfer()
    sender.pause()
    sender.send_weights(iter([("weight", torch.ones(2, 2))]))
    sender.resume()
    assert (broadcast, version(receiver) != before) == (["weight"], True)
