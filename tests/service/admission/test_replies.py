"""The budget for replies in hand, and the rendering of large ones."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from completiond.dialects.openai.rendering import logprobs
from completiond.service.admission.replies import ReplyBudget, Room
from completiond.settings import Settings
from tests.support.scripted import scripted_server
from tests.support.servers import wait_for
from tests.support.wire import open_request, refusal

MIB = 2**20
ECHO = {"prompt": "information " * 2000, "echo": True, "max_tokens": 1, "n": 25}
IDS = list(range(100, 4100))
LARGE = {
    "/v1/completions": ECHO,
    "/completions": {"prompt": IDS, "echo": True, "logprobs": 3, "max_tokens": 0},
    "/v1/loglikelihood": {"continuations": IDS * 2, "detail": "tokens"},
    "/v2/a/runsync": {"input": ECHO},
}
"""Each reply is reckoned at a little over half a MiB."""


@pytest.fixture(scope="module")
def tight():
    with scripted_server(max_pending_reply_bytes=MIB) as server:
        server.budget = server.service.admission.replies
        yield server


@pytest.mark.parametrize("path", LARGE)
def test_a_large_reply_waits_for_room_and_a_small_one_does_not(tight, path):
    tight.engine.pause = 60
    with ThreadPoolExecutor(1) as pool:
        with open_request(tight, ECHO):
            wait_for(lambda: tight.engine.active == ECHO["n"])
            tight.engine.pause = 0
            second = pool.submit(tight.post, path, **LARGE[path])
            wait_for(lambda: tight.budget.waiting)
            tight.complete("a")
            assert not second.done()
        assert second.result().status_code == 200
        assert 0.3 * MIB < len(second.result().content) < 1.2 * MIB
    wait_for(lambda: tight.budget.bytes.total == 0)


def test_whatever_fits_passes_the_line_and_cannot_starve_it():
    async def queue():
        budget = ReplyBudget(Settings(max_pending_reply_bytes=10 * MIB))

        async def ask(size):
            asking = asyncio.create_task((room := Room(budget)).reserve(size * MIB))
            await asyncio.sleep(0)
            return room, asking

        (held, _), (large, waiting), (larger, _) = [await ask(size) for size in (5, 9, 12)]
        passing = [await ask(2) for _ in range(3)]
        assert [room.bytes // MIB for room, _ in passing] == [2, 2, 0]
        held.close()
        await waiting
        assert (large.bytes, larger.bytes, budget.bytes.total) == (9 * MIB, 0, 13 * MIB)
        large.close()
        assert larger.bytes == 12 * MIB

    asyncio.run(queue())


def test_one_that_waits_too_long_gets_a_429_and_one_that_leaves_frees_its_place(tight, monkeypatch):
    tight.engine.pause = 60
    with open_request(tight, ECHO):
        wait_for(lambda: tight.budget.bytes.total)
        with open_request(tight, ECHO):
            wait_for(lambda: tight.budget.waiting)
        wait_for(lambda: not tight.budget.waiting)
        monkeypatch.setattr(tight.budget, "patience", 0.1)
        assert "bytes of replies" in refusal(tight.post(**ECHO), 429)["message"]
    wait_for(lambda: tight.budget.bytes.total == 0)


def test_generated_text_counts_as_it_comes_and_a_lone_reply_may_pass_the_budget(tight):
    long = {"prompt": "a", "n": 9, "max_tokens": 500, "logprobs": 20}
    tight.engine.pause = 60
    with open_request(tight, ECHO):
        wait_for(lambda: tight.engine.active == ECHO["n"])
        tight.engine.pause = 0
        assert refusal(tight.post(**long), 429)["code"] == "overloaded"
    wait_for(lambda: tight.budget.bytes.total == 0)
    assert len(tight.post(**long).content) > MIB


@pytest.mark.parametrize("stream", [False, True])
def test_prompt_logprobs_are_rendered_once_and_off_the_loop(scripted, monkeypatch, stream):
    threads, positions = [], logprobs._positions

    def spy(*arguments):
        threads.append(threading.current_thread())
        return positions(*arguments)

    monkeypatch.setattr(logprobs, "_positions", spy)
    reply = scripted.post(prompt=IDS, prompt_logprobs=3, n=3, max_tokens=0, stream=stream)
    assert reply.text.count(json.dumps(str(IDS[-1]))) == 3
    assert [thread is scripted.thread for thread in threads] == [False]
