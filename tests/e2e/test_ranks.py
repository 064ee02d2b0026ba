"""Two real vLLM ranks."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import reference
from tests.support.servers import run_server
from tests.support.wire import assert_close

pytestmark = pytest.mark.vllm
MODEL = "distilbert/distilgpt2"
SHARED = random.Random(0).choices(range(100, 40000), k=100)


def two_ranks(kind):
    return run_server("vllm", MODEL, engine_args={f"{kind}_parallel_size": 2})


def check_answers(server):
    right, cached = reference(MODEL), []
    for end in range(200, 206):
        ids = [*SHARED, end]
        reply = server.complete(ids, echo=True, logprobs=0, temperature=0, max_tokens=4)
        expected = right.scores(ids + right.greedy(ids, 4))
        assert_close(reply["choices"][0]["logprobs"]["token_logprobs"], [None, *expected])
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, *[96] * 5]


def test_tensor_parallel():
    with two_ranks("tensor") as server:
        assert sum("Worker" in child.name() for child in server.children()) == 2
        check_answers(server)


def test_data_parallel():
    def generated():
        return [server.metric(f'vllm:generation_tokens_total{{engine="{rank}"') for rank in "01"]

    with two_ranks("data") as server:
        check_answers(server)
        assert min(generated()) == 0
        with ThreadPoolExecutor(24) as pool:
            list(
                pool.map(
                    lambda end: server.complete([*SHARED, end], max_tokens=30, ignore_eos=True),
                    range(24),
                )
            )
        assert min(generated()) >= 6 * 30
