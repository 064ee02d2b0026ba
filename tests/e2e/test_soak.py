"""10,000 mixed requests, with bad input and disconnects among them."""

import asyncio
import json
import random

import aiohttp
import psutil
import pytest

from tests.support.wire import fold

REQUESTS, CLIENTS, KINDS = 10_000, 24, 150


def body_of(kind):
    """Its reply is known, so one that is lost or goes to the wrong client shows."""
    token = 260 + kind % 100
    body = {
        "prompt": [5 + kind] * (1 + kind % 40),
        "max_tokens": kind % 4,
        "n": 1 + (kind % 7 == 0),
    }
    body |= {"logit_bias": {token: 100}, "return_token_ids": True, "stream": kind % 2 == 0}
    return body | ({"echo": True, "logprobs": kind % 3} if kind % 5 == 0 else {}), token


async def one_request(session, draws):
    body, token = body_of(draws.randrange(KINDS))
    body["prompt"].append(draws.randrange(5, 370))
    fate = draws.random()
    if fate < 0.1:
        bad = draws.choice(
            ["{", json.dumps(body | {"top_p": 9}), json.dumps(body | {"prompt": [10**7]})]
        )
        async with session.post("/v1/completions", data=bad) as reply:
            assert reply.status == 400
    elif fate < 0.15:
        async with session.post(
            "/v1/completions", json=body | {"max_tokens": 900, "stream": True}
        ) as reply:
            assert reply.status == 200
            reply.close()
    else:
        async with session.post("/v1/completions", json=body) as reply:
            text = await reply.text()
        if body["stream"]:
            assert text.endswith("data: [DONE]\n\n")
            choices = fold(json.loads(block[6:]) for block in text.split("\n\n")[:-2])
        else:
            choices = json.loads(text)["choices"]
        answers = [(choice["prompt_token_ids"], choice["token_ids"]) for choice in choices]
        assert answers == [(body["prompt"], [token] * body["max_tokens"])] * body["n"]


async def soak(url, count, seed):
    draws, numbers = random.Random(seed), iter(range(count))

    async def client(session):
        for _ in numbers:
            await one_request(session, draws)

    async with asyncio.timeout(900), aiohttp.ClientSession(url) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))


@pytest.mark.embedded
@pytest.mark.slow
def test_nothing_is_lost_or_mixed_up_and_memory_stays_flat(tiny_server):
    sizes = []
    for part in range(5):
        asyncio.run(soak(tiny_server.url, REQUESTS // 5, part))
        tiny_server.wait_until_idle()
        sizes.append(psutil.Process(tiny_server.process.pid).memory_info().rss / 2**20)
    print("resident MiB after each fifth:", [round(size) for size in sizes])
    assert sizes[-1] - sizes[0] < 25
    assert "Traceback" not in tiny_server.log()
