import asyncio
import time

import openai
import psutil
import pytest

from tests.support.servers import SMOL, wait_for
from tests.support.wire import assert_close, events, fold, open_request

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"logprobs": 2, "return_token_ids": True, "stop": [" the", "."]},
        {"echo": True, "logprobs": 1},
        {"echo": True, "stop": "e ", "include_stop_str_in_output": True},
    ],
)
def test_chunks_fold_to_the_whole_reply(server, fields):
    fields = fields | {
        "prompt": ["Once upon", "東京は", "", "🍵🍵"],
        "n": 2,
        "seed": 4,
        "max_tokens": 8,
    }
    whole = server.complete(**fields)
    *chunks, totals, done = events(
        server.post(**fields, stream=True, stream_options={"include_usage": True})
    )
    assert done == "[DONE]"
    assert_close(fold(chunks), whole["choices"])
    assert [choice["index"] for choice in whole["choices"]] == list(range(8))
    assert all(chunk["usage"] is None for chunk in chunks)
    assert totals["choices"] == []
    assert totals["usage"]["total_tokens"] == whole["usage"]["total_tokens"]


def test_32_async_clients_each_get_their_own_stream(server):
    async def ask(client, number):
        fields = {"model": SMOL, "prompt": f"Story {number}:", "seed": number, "max_tokens": 10}
        stream = await client.completions.create(**fields, stream=True)
        pieces = [chunk.choices[0].text async for chunk in stream]
        return "".join(pieces), (await client.completions.create(**fields)).choices[0].text

    async def everyone():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            return await asyncio.gather(*(ask(client, number) for number in range(32)))

    streamed, whole = zip(*asyncio.run(everyone()), strict=True)
    assert streamed == whole
    assert len(set(whole)) > 28


def rests(server):
    """Whether the server's process goes half a second with next to no work."""
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(0.5)
    return sum(process.cpu_times()[:2]) - before < 0.025


@pytest.mark.parametrize("moment", ["streaming", "unstreamed", "prefill", "scoring", "queued"])
def test_a_client_that_leaves_frees_the_engine(server, engine, moment):
    body = {
        "prompt": "Hello",
        "max_tokens": 2000,
        "ignore_eos": True,
        "stream": moment == "streaming",
    }
    if moment == "prefill":
        body |= {"prompt": list(range(100, 1100)), "max_tokens": 1000}
    if moment == "queued":
        body["n"] = 600
    if moment == "scoring":
        body |= {"prompt": list(range(1100, 2100)), "max_tokens": 1000, "echo": True, "logprobs": 0}
    before = server.metric("vllm:generation_tokens_total")
    with open_request(server, body) as connection:
        gauge = "queued" if moment == "queued" else "active"
        wait_for(lambda: server.metric(f"completiond_{gauge}_sequences"))
        if moment == "streaming":
            assert connection.recv(100).startswith(b"HTTP/1.1 200")
    server.wait_until_idle()
    assert server.choice("Hello", max_tokens=2)["text"]
    # Our gauges count what jobs have handed over, so they fall even if the engine works on.
    if engine == "vllm":
        wait_for(lambda: not server.metric("vllm:num_requests_running"))
        generated = server.metric("vllm:generation_tokens_total") - before
        assert generated < body["max_tokens"] * body.get("n", 1)
    else:
        wait_for(lambda: rests(server), 10, "an idle engine")
