"""How our own cost grows with a job, and how long a large one holds up others."""

import asyncio
import json
import random
import re
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.contenders import Contender, start
from benchmarks.load import SCORE, Body, send, session, streams, tokens
from benchmarks.results import Results


def measure(results: Results) -> None:
    growth()
    stall()


def growth() -> None:
    draws = random.Random(0)

    def scoring(prompts: int, length: int) -> list[Body]:
        return [{"prompt": [tokens(draws, length) for _ in range(prompts)], **SCORE}]

    jobs = {
        "prompt length, 32 x 800 tokens": lambda times: scoring(32, 800 * times),
        "prompts per request, 200 x 100 tokens": lambda times: scoring(200 * times, 100),
        "streams, 10 x 256 tokens": lambda times: streams(draws, 10 * times, 256),
        "streams, 100 x 256 tokens": lambda times: streams(draws, 100 * times, 256),
    }
    for name, make in jobs.items():
        with start("scripted") as server, server.running():
            send(server.url, streams(draws, 1, 4) + scoring(1, 4), 1)
            costs = [[_cost(server, make(times)) for times in (1, 10)] for _ in range(3)]
        cpu, more_cpu = (
            median(seconds for seconds, _ in size) for size in zip(*costs, strict=True)
        )
        (_, memory), (_, more_memory) = costs[0]  # Later jobs fit in what this one freed.
        print(
            f"ten times the {name}: CPU {cpu:.2f} s to {more_cpu:.2f} s, "
            f"peak memory +{memory:.0f} MiB to +{more_memory:.0f} MiB"
        )
    with start("embedded, whole window") as server, server.running():
        _, memory = _cost(server, scoring(1, 8000))
    logits = 8000 * 49152 * 4 / 2**20
    print(f"scoring 8,000 tokens: peak memory +{memory:.0f} MiB; all logits are {logits:.0f} MiB")


def stall() -> None:
    """The longest gap in a stream while the server makes a reply of two million logprobs."""
    draws = random.Random(0)
    large = {"prompt": [tokens(draws, 1000) for _ in range(100)], **SCORE, "logprobs": 20}
    (small,) = streams(draws, 1, 8000)

    async def watch(url: str) -> None:
        async with session() as http:
            reply = asyncio.ensure_future(http.post(url, data=json.dumps(large)))
            arrivals = [time.perf_counter()]
            while not reply.done():
                async with http.post(url, json=small) as stream:
                    async for _ in stream.content.iter_any():
                        arrivals.append(time.perf_counter())
            size = len(await reply.result().read()) / 2**20
        gap = max(later - earlier for earlier, later in pairwise(arrivals))
        print(
            f"during a reply of {size:.0f} MiB, another stream's longest gap: {gap * 1000:.0f} ms"
        )

    with start("scripted") as server, server.running():
        asyncio.run(watch(f"{server.url}/v1/completions"))


def _cost(server: Contender, bodies: list[Body]) -> tuple[float, float]:
    """CPU seconds, and MiB by which the peak exceeds the memory in use before."""
    folder = Path(f"/proc/{server.process.pid}")

    def mib(name: str) -> float:
        return int(re.findall(rf"{name}:\s*(\d+)", (folder / "status").read_text())[0]) / 1024

    (folder / "clear_refs").write_text("5")
    memory, cpu = mib("VmRSS"), server.cpu_seconds
    send(server.url, bodies, len(bodies))
    return server.cpu_seconds - cpu, mib("VmHWM") - memory
