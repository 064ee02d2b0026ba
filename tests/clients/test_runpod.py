import asyncio

import aiohttp
import pytest

from tests.support.servers import wait_for

SAMPLING = {"seed": 3, "max_tokens": 12}
JOB = {"prompt": "Once upon a time", "sampling_params": SAMPLING}
ENDLESS = {"prompt": "Once", "sampling_params": {"max_tokens": 2000, "ignore_eos": True}}


@pytest.fixture
def runpod(server):
    import runpod

    assert runpod.endpoint_url_base == f"{server.url}/v2"
    runpod.api_key = server.key
    return runpod


@pytest.fixture
def right(server):
    return server.choice(JOB["prompt"], **SAMPLING)["text"]


def text(outputs):
    return "".join(output["choices"][0]["tokens"][0] for output in outputs)


def test_sync(server, runpod, right):
    endpoint = runpod.Endpoint("mine")
    assert text(endpoint.run_sync(JOB)) == right
    job = endpoint.run(JOB)
    assert (text(job.output(timeout=60)), job.status()) == (right, "COMPLETED")
    assert text(endpoint.run(JOB | {"stream": True}).stream()) == right

    job = endpoint.run(ENDLESS)
    wait_for(lambda: job.status() == "IN_PROGRESS")
    assert endpoint.health()["jobs"]["inProgress"] == 1
    assert job.cancel()["status"] == job.status() == "CANCELLED"
    server.wait_until_idle()


def test_asyncio(runpod, right):
    async def scenario():
        async with aiohttp.ClientSession() as session:
            endpoint = runpod.AsyncioEndpoint("mine", session)
            job = await endpoint.run(JOB)
            assert (text(await job.output(timeout=60)), await job.status()) == (right, "COMPLETED")
            job = await endpoint.run(JOB | {"stream": True})
            assert text([output async for output in job.stream()]) == right
            job = await endpoint.run(ENDLESS)
            assert (await job.cancel())["status"] == "CANCELLED"
            assert (await endpoint.health())["jobs"]["completed"] >= 2

    asyncio.run(scenario())
