"""Signals and dead or frozen engines, on real processes."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.servers import COMMAND, gone, run_process, run_server, wait_for
from tests.support.wire import events, refusal

pytestmark = pytest.mark.slow
ENDLESS = {"prompt": "Hello", "max_tokens": 2000, "ignore_eos": True}
FAULTY_SERVER = """
import time
from completiond import cli
from completiond.engines.embedded.scheduling.scheduler import Scheduler

def record(self, chunk, token, record=Scheduler.record):
    time.sleep(0.05)
    return 1 / 0 if chunk.sequence.ids[0] == 13 else record(self, chunk, token)

Scheduler.record = record
cli.main()
"""


def endless_requests(server, pool):
    streamed = pool.submit(server.post, **ENDLESS, stream=True)
    whole = pool.submit(server.post, **ENDLESS)
    wait_for(lambda: server.metric("completiond_active_sequences") == 2)
    return streamed, whole


def assert_ended_with(code, streamed, whole):
    payloads = events(streamed.result())
    assert payloads[-1]["error"]["code"] == code
    assert "[DONE]" not in payloads
    assert refusal(whole.result(), 503)["code"] == code


def test_sigterm_finishes_what_it_can_and_ends_the_rest(engine):
    grace, tokens = (6, 20) if engine == "embedded" else (15, 8)
    with (
        run_server(engine, max_model_len=2048, shutdown_grace=grace) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        ours = [line for line in server.log().splitlines() if "pid=" not in line]
        assert f"curl {server.url}/v1/completions" in ours[-1]
        assert f"Ready: {engine} engine on cpu, float32, window of 2048 tokens." in ours[-2]
        children = server.children()
        server.complete("Warm up", max_tokens=2)
        requests = endless_requests(server, pool)
        short = pool.submit(
            server.post, prompt="Hello", max_tokens=tokens, ignore_eos=True, stream=True
        )
        wait_for(lambda: server.metric("completiond_active_sequences") == 3)
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.health() == "draining")
        assert refusal(server.post(prompt="a"), 503)["code"] == "shutting_down"
        assert events(short.result())[-1] == "[DONE]"
        assert_ended_with("shutting_down", *requests)
        assert server.process.wait(60) == 0
        assert gone(children)
        assert '"/v1/completions"' in server.log()
        assert '"/health"' not in server.log()


@pytest.mark.embedded
def test_sigterm_while_loading(engine):
    with run_server(engine, ready=False) as server:
        assert (server.health(), server.http.get("/ping").status_code) == ("loading", 204)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_the_embedded_engines_thread_dies(tiny_model):
    command = [sys.executable, "-c", FAULTY_SERVER, "serve", "--model", tiny_model, "--port", "0"]
    with run_process(command) as server, ThreadPoolExecutor(2) as pool:
        streamed = pool.submit(server.post, prompt="a", max_tokens=-1, ignore_eos=True, stream=True)
        wait_for(lambda: server.metric("completiond_active_sequences"))
        whole = pool.submit(server.post, prompt=[13])
        assert_ended_with("engine_dead", streamed, whole)
        assert server.process.wait(30) == 1


@pytest.mark.vllm
def test_a_long_prefill_a_frozen_worker_and_a_killed_one():
    options = {
        "max_model_len": 2048,
        "stall_timeout": 3,
        "engine_args": {"max_num_batched_tokens": 32, "max_num_seqs": 8},
    }
    with run_server("vllm", **options) as server, ThreadPoolExecutor(2) as pool:
        children = server.children()
        (worker,) = [child for child in children if "Worker" in child.name()]
        server.complete("Warm up", max_tokens=2)

        prefill = pool.submit(server.complete, list(range(100, 2100)), max_tokens=1)
        assert wait_for(lambda: server.health() != "ready" or prefill.done(), 300)
        assert prefill.done()

        requests = endless_requests(server, pool)
        worker.suspend()
        wait_for(lambda: server.health() == "stalled")
        worker.resume()
        wait_for(lambda: server.health() == "ready")

        worker.kill()
        assert_ended_with("engine_dead", *requests)
        assert server.process.wait(60) == 1
        assert gone(children)


@pytest.mark.vllm
@pytest.mark.lengthy
def test_a_killed_core_leaves_no_frozen_worker_behind(tiny_model):
    with run_server("vllm", tiny_model, program=COMMAND) as server:
        children = server.children()
        for name, act in (("Worker", psutil.Process.suspend), ("EngineCor", psutil.Process.kill)):
            act(next(child for child in children if name in child.name()))
        assert server.process.wait(60) == 1
        assert gone(children)
