"""The client side: requests from a fixed number of clients, and the workloads made of them."""

import asyncio
import json
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from completiond.core.tokens.tokenizer import common_prefix

Body = dict[str, Any]
SCORE = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
"""What lm-evaluation-harness sends."""


def tokens(draws: random.Random, count: int) -> list[int]:
    return draws.choices(range(100, 49000), k=count)


def send(url: str, bodies: list[Body], clients: int, path: str = "/v1/completions") -> float:
    """Seconds until every reply has been read to its end."""
    queue = iter([json.dumps(body) for body in bodies])

    async def client(session: aiohttp.ClientSession) -> None:
        for body in queue:
            async with session.post(url + path, data=body) as reply:
                ending = (await reply.read())[-300:]
                if reply.status != 200 or re.search(rb'"error": ?\{', ending):
                    raise RuntimeError(f"{reply.status}: {ending!r}")

    async def everyone() -> float:
        async with session() as shared:
            started = time.perf_counter()
            await asyncio.gather(*(client(shared) for _ in range(clients)))
            return time.perf_counter() - started

    return asyncio.run(everyone())


def session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=900),
        headers={"Content-Type": "application/json"},
    )


def few_shot(draws: random.Random) -> list[Body]:
    shared = tokens(draws, 600)
    questions = [tokens(draws, draws.randint(24, 56)) for _ in range(16)]
    return [
        {"prompt": shared + question + tokens(draws, draws.randint(1, 5)), **SCORE}
        for question in questions
        for _ in range(4)
    ]


def as_continuations(bodies: list[Body]) -> list[Body]:
    """The few-shot workload with one request a question. The salt keeps its cache cold."""
    requests = []
    for at in range(0, len(bodies), 4):
        prompts = [body["prompt"] for body in bodies[at : at + 4]]
        context = prompts[0][: min(common_prefix(prompts[0], other) for other in prompts[1:])]
        answers = [prompt[len(context) :] for prompt in prompts]
        requests.append({"context": context, "continuations": answers, "cache_salt": "apart"})
    return requests


def rollouts(draws: random.Random) -> list[Body]:
    shared, fields = tokens(draws, 600), {"prompt_logprobs": 64, "max_tokens": 1, "temperature": 0}
    return [{"prompt": shared + tokens(draws, 64), **fields} for _ in range(8)]


def unshared(draws: random.Random) -> list[Body]:
    return [{"prompt": tokens(draws, 512), **SCORE} for _ in range(8)]


def streams(draws: random.Random, count: int, length: int = 64, **extra: Any) -> list[Body]:
    fields = {"max_tokens": length, "ignore_eos": True, "top_p": 0.9, "stream": True, **extra}
    return [{"prompt": tokens(draws, 32), "seed": seed, **fields} for seed in range(count)]


@dataclass(frozen=True)
class Workload:
    name: str
    unit: str
    make: Callable[[random.Random], list[Body]]
    clients: int
    repeats: int
    """In each round."""

    def rate(self, url: str, bodies: list[Body]) -> float:
        work = sum(body["max_tokens"] for body in bodies) if "tokens" in self.unit else len(bodies)
        return work / send(url, bodies, self.clients)


WORKLOADS = (
    Workload("few-shot, echo", "answers/s", few_shot, clients=4, repeats=1),
    Workload("teacher, top 64", "rollouts/s", rollouts, clients=8, repeats=2),
    Workload("scoring, nothing shared", "requests/s", unshared, clients=4, repeats=3),
    Workload("1 stream", "tokens/s", lambda draws: streams(draws, 1), clients=1, repeats=3),
    Workload("16 streams", "tokens/s", lambda draws: streams(draws, 16), clients=16, repeats=2),
)
