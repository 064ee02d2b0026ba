"""TRL's trainers and the renderers library, against a server started as the manual says."""

import asyncio
import json
import os
import subprocess
import sys

import openai
import pytest
import renderers
from renderers.client import generate

from tests.support.reference import reference
from tests.support.servers import ROOT, run_server
from tests.support.wire import assert_close

GAP = "sampling/sampling_logp_difference/max"


@pytest.fixture(scope="module")
def learner(tiny_model, adapter_dir):
    settings = {"training": True, "adapter_dir": adapter_dir, "return_sampling_mask": True}
    with run_server(
        "embedded", tiny_model, logprobs_mode="processed_logprobs", **settings
    ) as server:
        yield server


@pytest.fixture
def train(learner, tiny_model, adapter_dir, tmp_path):
    def steps(kind, *fields):
        output = adapter_dir / tmp_path.name
        command = [sys.executable, "-m", "tests.clients.train", kind, tiny_model, learner.url]
        env = os.environ | {"TRL_EXPERIMENTAL_SILENCE": "1"}
        done = subprocess.run(
            [*command, output, *fields],
            capture_output=True,
            text=True,
            cwd=ROOT,
            env=env,
            timeout=300,
        )
        assert done.returncode == 0, done.stderr[-12000:]
        assert "was ignored" not in learner.log()
        return [step for step in json.loads(done.stdout.splitlines()[-1]) if "loss" in step]

    yield steps
    for model in learner.http.get("/v1/models").json()["data"][1:]:
        learner.post("/v1/unload_lora_adapter", lora_name=model["id"])


@pytest.mark.parametrize("fields", [[], ["top_p=0.8", "top_k=64", "temperature=0.7"]])
def test_each_new_policy_of_async_grpo_is_the_one_that_samples(train, fields):
    """The policy moves at every fifth step, and the trainer has the next batches by then."""
    print(gaps := [step[GAP] for step in train("async-grpo", *fields)])
    assert max(gaps[0], gaps[5], gaps[10]) < 1e-3 < 0.1 < min(gaps[1], gaps[6])


def test_every_step_of_grpo_samples_from_its_own_policy(train):
    print(gaps := [step[GAP] for step in train("grpo", "top_p=0.8", "top_k=64")])
    assert (len(gaps), max(gaps) < 1e-3) == (11, True)


def test_distillation(train):
    """The student starts as its teacher, and the teacher's logprobs are those of the base."""
    first, *later = (step["loss"] for step in train("distill"))
    print(first, later)
    assert (abs(first) < 1e-4, min(later) > 1e-3) == (True, True)


def test_a_rollout_through_renderers(learner, tiny_model):
    right = reference(tiny_model)

    async def rollout():
        async with openai.AsyncOpenAI(base_url=f"{learner.url}/v1", api_key="none") as client:
            return await generate(
                client=client,
                renderer=renderers.create_renderer(right.tokenizer),
                messages=[{"role": "user", "content": "Tea?"}],
                model=tiny_model,
                sampling_params={"max_tokens": 12, "seed": 1},
            )

    reply = asyncio.run(rollout())
    prompt, sampled = reply["prompt_ids"], reply["completion_ids"]
    assert_close(reply["completion_logprobs"], right.scores(prompt + sampled)[len(prompt) - 1 :])
