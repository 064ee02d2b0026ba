"""Two vLLM nodes on loopback: a server, and a worker that is killed in the middle of a stream."""

import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.reference import reference
from tests.support.servers import (
    FORKED,
    VLLM_ARGS,
    engine_flags,
    run_process,
    started,
    wait_for,
)
from tests.support.wire import assert_close, events

pytestmark = [pytest.mark.vllm, pytest.mark.lengthy]
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
ENDLESS = {"prompt": "a", "n": 2, "max_tokens": 1000, "ignore_eos": True, "stream": True}
LAYOUTS = {
    # In eager mode, the CPU build's runner fails under pipeline parallelism.
    "one model": {"tensor_parallel_size": 2, "pipeline_parallel_size": 1},
    "a copy each": {
        "tensor_parallel_size": 1,
        "pipeline_parallel_size": 1,
        "data_parallel_size": 2,
    },
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_nodes_serve_and_losing_one_is_an_error(tiny_model, layout):
    arguments = VLLM_ARGS | LAYOUTS[layout] | {"master_addr": "127.0.0.1"}
    arguments |= {"master_port": free_port(), "data_parallel_rpc_port": free_port()}
    flags = [tiny_model, "--config", "configs/two-nodes.toml", *engine_flags(arguments)]
    flags += ["--dtype", "float32", "--max-model-len", "1024", "--stall-timeout", "15"]
    first = [*FORKED, "completiond", "serve", *flags, "--port", "0"]
    second = [*FORKED, "completiond", "worker", *flags, "--engine-arg", "node_rank=1"]
    with (
        started(second, LOOPBACK) as (worker, _),
        run_process(first, LOOPBACK) as server,
        ThreadPoolExecutor(1) as pool,
    ):
        right, ids = reference(tiny_model), [1, 300, 310, 320]
        choice = server.choice(ids, echo=True, logprobs=0, temperature=0, max_tokens=4)
        expected = right.scores(ids + right.greedy(ids, 4))
        assert_close(choice["logprobs"]["token_logprobs"], [None, *expected])
        samples = server.complete(ids, n=2, seed=1)["choices"]
        assert server.choice(ids, seed=samples[1]["seed"])["text"] == samples[1]["text"]

        node = psutil.Process(worker.pid)
        processes = [node, *node.children(recursive=True)]
        before = server.metric("vllm:generation_tokens_total")
        stream = pool.submit(server.post, **ENDLESS)
        wait_for(lambda: server.metric("vllm:generation_tokens_total") > before + 4)
        for process in processes:
            process.kill()
        payloads = events(stream.result(timeout=120))
        assert payloads[0]["choices"]
        assert payloads[-1]["error"]["code"] == "engine_dead"
        assert server.process.wait(60) == 1
