"""The CPU time of the processes that answer HTTP, in front of an engine as fast as a GPU.

A small machine cannot run several at once, so a ceiling is the work over the busiest one's time.
"""

import asyncio
import random
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from benchmarks import labels
from benchmarks.contenders import MODEL, Contender, start
from benchmarks.load import SCORE, Body, send, session, streams, tokens
from benchmarks.results import Results

_ENGINE = {
    "worker-cls": "benchmarks.paced_worker.PacedWorker",
    "distributed-executor-backend": "uni",
    "load-format": "dummy",
    "hf-overrides": '{"num_hidden_layers":1}',
    "max-num-seqs": "512",
    "max-num-batched-tokens": "8192",
    "block-size": "32",
}
_COMMON = [MODEL, "--host", "127.0.0.1", "--dtype", "float32", "--max-model-len", "2048"]
_COMMON += ["--max-logprobs", "64", "--enforce-eager", "--enable-scale-out"]
_COMMON += [f"--{name}={value}" for name, value in _ENGINE.items()]
_THEIRS = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *_COMMON]
_OURS = [sys.executable, "-m", "completiond", "serve", *_COMMON]
_ENV = {
    "OMP_NUM_THREADS": "1",
    # As on one GPU, the worker is in the core's process. One of its own would spin as it waits.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_KVCACHE_SPACE": "1",
}
SERVERS = {
    "peer": (_THEIRS, _ENV),
    "vllm": (_OURS, _ENV),
    "Rust": (_THEIRS, _ENV | {"VLLM_USE_RUST_FRONTEND": "1"}),
    "peer, 4": ([*_THEIRS, "--api-server-count=4"], _ENV),
    "vllm, 4": ([*_OURS, "--api-server-count=4"], _ENV),
}
_SINGLE = ("peer", "vllm", "Rust")


class Cost(NamedTuple):
    busiest: float
    """That process's microseconds of CPU for each token or request."""
    rate: float
    computed: float


class Workload(NamedTuple):
    name: str
    clients: int
    make: Callable[[random.Random], list[Body]]
    unit: str = "token"
    path: str = "/v1/completions"


def _few_shot(draws: random.Random) -> list[Body]:
    shared = tokens(draws, 600)
    return [{"prompt": shared + tokens(draws, 32), **SCORE} for _ in range(512)]


def _teacher(draws: random.Random) -> list[Body]:
    """Each server is told that it may skip the shared prompt."""
    shared = tokens(draws, 600)
    params = {"max_tokens": 1, "temperature": 0, "prompt_logprobs": 64}
    params |= {"prompt_logprob_start": 599, "skip_reading_prefix_cache": False}
    return [
        {"token_ids": shared + tokens(draws, 64), "sampling_params": params} for _ in range(128)
    ]


_ROLLOUT = {"stream": False, "logprobs": 0, "return_token_ids": True}
WORKLOADS = (
    Workload("streams", 256, lambda draws: streams(draws, 512, 256)),
    Workload("with logprobs 5", 256, lambda draws: streams(draws, 512, 128, logprobs=5)),
    Workload("rollouts, unstreamed", 256, lambda draws: streams(draws, 512, 256, **_ROLLOUT)),
    Workload("short requests", 128, lambda draws: streams(draws, 4096, 4, stream=False)),
    Workload("few-shot echo", 32, _few_shot, "request"),
    Workload("teacher, top 64", 32, _teacher, "request", "/inference/v1/generate"),
)


def measure(results: Results, repeats: int = 2) -> None:
    draws = random.Random(0)
    with ExitStack() as stack:
        field = {name: stack.enter_context(start(name, *SERVERS[name])) for name in SERVERS}
        for workload in WORKLOADS:
            bodies = workload.make(draws)[:32]
            for server in field.values():
                run(server, workload, bodies)  # This only warms it up.
            for _ in range(repeats):
                _compare(results, field, workload, workload.make(draws))
        for _ in range(9):
            for name in _SINGLE:
                with field[name].running():
                    first, gap = asyncio.run(lone_stream(field[name].url, *streams(draws, 1, 64)))
                results.add("a lone stream's first token", "ms", name, 1000 * first)
                results.add("between its tokens", "ms", name, 1000 * gap)
        labels.measure(results, {name: field[name] for name in ("peer", "vllm")})
        for name, server in field.items():
            memory = sum(each.memory_full_info().pss for each in server.front_end())
            results.add("memory of the processes before the engine", "MiB", name, memory / 2**20)


def _compare(
    results: Results, field: dict[str, Contender], workload: Workload, bodies: list[Body]
) -> None:
    row, unit = workload.name, workload.unit
    costs = {name: run(server, workload, bodies) for name, server in field.items()}
    for name in _SINGLE:
        results.add(row, f"µs/{unit}", name, costs[name].busiest)
        results.add(row, f"{unit}s/s", name, costs[name].rate)
    for base in ("peer, 4", "vllm"):
        for name in (base, "vllm, 4"):
            results.add(
                f"{row}, ceiling over {base}", f"{unit}s/s", name, 1e6 / costs[name].busiest
            )
    for name in ("vllm", "vllm, 4", "peer, 4") if unit == "request" else ():
        results.add(row, "prompt tokens computed", name, costs[name].computed)


def run(server: Contender, workload: Workload, bodies: list[Body]) -> Cost:
    count = sum(body["max_tokens"] if workload.unit == "token" else 1 for body in bodies)
    with server.running():
        computed, before = server.computed_tokens(), server.cpu_times()
        seconds = send(server.url, bodies, workload.clients, workload.path)
        busiest = max(after - before.get(pid, 0) for pid, after in server.cpu_times().items())
        return Cost(1e6 * busiest / count, count / seconds, server.computed_tokens() - computed)


async def lone_stream(url: str, body: Body) -> tuple[float, float]:
    """Seconds to the first event, and the median of those between events."""
    async with session() as http:
        await asyncio.sleep(0.3)  # The server has only just been resumed.
        arrivals = [time.perf_counter()]
        async with http.post(f"{url}/v1/completions", json=body) as stream:
            arrivals += [time.perf_counter() async for _ in stream.content.iter_any()]
    first, *gaps = (later - earlier for earlier, later in pairwise(arrivals))
    return first, median(gaps)
