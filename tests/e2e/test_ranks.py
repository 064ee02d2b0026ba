"""Two real vLLM ranks."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.reference import reference
from tests.support.servers import run_server
from tests.support.weights import assert_serves, save_checkpoint, update
from tests.support.wire import assert_close

pytestmark = pytest.mark.vllm
MODEL = "distilbert/distilgpt2"
SHARED = random.Random(0).choices(range(100, 40000), k=100)


@pytest.fixture(scope="module")
def trained(weights_dir):
    return save_checkpoint(MODEL, weights_dir / "gpt2", 0)


def two_ranks(kind, weights_dir):
    settings = {"training": True, "weights_dir": weights_dir, "vllm_replies": False}
    return run_server("vllm", MODEL, engine_args={f"{kind}_parallel_size": 2}, **settings)


def check_answers(server):
    right, cached = reference(MODEL), []
    for end in range(200, 206):
        ids = [*SHARED, end]
        reply = server.complete(ids, echo=True, logprobs=0, temperature=0, max_tokens=4)
        expected = right.scores(ids + right.greedy(ids, 4))
        assert_close(reply["choices"][0]["logprobs"]["token_logprobs"], [None, *expected])
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, *[96] * 5]


@pytest.mark.lengthy
def test_tensor_parallel(weights_dir, trained):
    with two_ranks("tensor", weights_dir) as server:
        assert sum("Worker" in child.name() for child in server.children()) == 2
        check_answers(server)
        update(server, "gpt2")
        assert_serves(server, trained, SHARED)


def test_data_parallel(weights_dir, trained):
    def generated():
        return [server.metric(f'vllm:generation_tokens_total{{engine="{rank}"') for rank in "01"]

    with two_ranks("data", weights_dir) as server:
        at_the_start = generated()
        check_answers(server)
        assert sum(new > old for new, old in zip(generated(), at_the_start, strict=True)) == 1
        with ThreadPoolExecutor(24) as pool:
            list(
                pool.map(
                    lambda end: server.complete([*SHARED, end], max_tokens=10, ignore_eos=True),
                    range(24),
                )
            )
        assert min(generated()) >= 6 * 10
        assert server.http.get("/get_world_size").json() == {"world_size": 2}
        update(server, "gpt2")
        before = generated()
        for first in range(6):  # The start of a prompt picks its rank.
            assert_serves(server, trained, [first, *SHARED[:40]])
        assert all(new > old for new, old in zip(generated(), before, strict=True))
