"""The budget for bodies, and work that is given up before it becomes a job."""

import asyncio
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from completiond.core.tokens.tokenizer import Tokenizer
from completiond.dialects import call
from completiond.service.admission.offload import offload
from completiond.service.admission.tickets import shutting_down
from completiond.service.loading.model_files import ModelFiles
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import wait_for
from tests.support.wire import connect, open_request, post_head, refusal

MIB = 2**20
TEXT = "word " * 1000
CHAT = {"messages": [{"role": "user", "content": TEXT}]}
BODIES = {
    "/v1/completions": {"prompt": TEXT},
    "/v1/chat/completions": CHAT,
    "/completions": {"prompt": TEXT},
    "/mii/a": {"prompts": [TEXT]},
    "/v1/llm/completions-sync": {"prompt": TEXT},
    "/v1/llm/completions-stream": {"prompt": TEXT},
    "/v2/a/run": {"input": CHAT},
    "/v2/a/runsync": {"input": {"prompt": TEXT}},
    "/tokenize": {"prompt": TEXT},
}


def padded(size, **fields):
    return json.dumps({"prompt": "a"} | fields).encode().ljust(size)


def test_unfinished_uploads_count_for_the_bytes_that_have_arrived():
    with scripted_server(max_pending_bytes=8 * MIB) as server, ExitStack() as uploads:
        admission = server.service.admission

        def status(size):
            return server.http.post("/v1/completions", content=padded(size)).status_code

        def upload(size, sent=0):
            """The status with which the server asks for a body, or refuses it unsent."""
            connection, before = uploads.enter_context(connect(server)), admission.bytes.total
            connection.sendall(post_head(size, "Expect: 100-continue"))
            answer = int(connection.recv(12)[-3:])
            connection.sendall(b" " * sent)
            wait_for(lambda: admission.bytes.total == before + sent)
            return answer

        assert [upload(30 * MIB) for _ in range(8)] == [100] * 8
        assert [upload(3 * MIB, 1) for _ in range(8)] == [100] * 8
        assert status(MIB) == 200
        wait_for(lambda: admission.pending == 16)
        assert [upload(size + 1, size) for size in (3 * MIB, 2 * MIB, MIB)] == [100] * 3
        assert (upload(2 * MIB), status(MIB // 2), server.health()) == (429, 200, "ready")
        unannounced = server.http.post("/v1/completions", content=iter([padded(2 * MIB)]))
        assert refusal(unannounced, 429)["code"] == "overloaded"
        uploads.close()
        server.wait_until_idle()
        assert (admission.bytes.total, status(2 * MIB)) == (0, 200)


def test_a_body_counts_until_its_job_ends_and_a_lone_one_always_fits():
    with scripted_server(max_pending_bytes=1) as server:
        server.engine.pause = 60
        job = server.http.post("/v2/a/run", content=padded(MIB, input={"prompt": "a"})).json()
        assert server.http.post("/tokenize", content=padded(MIB)).status_code == 429
        server.post(f"/v2/a/cancel/{job['id']}")
        assert server.http.post("/tokenize", content=padded(MIB)).status_code == 200


@pytest.mark.parametrize(
    "bulk",
    ["a" * 70_000, "a" * 1_000_000, b"a" * 2**25, {"prompt": ["a" * 2**10] * 2**11}],
    ids=["long", "million", "body", "fields"],
)
def test_larger_requests_leave_threads_for_smaller_ones(bulk):
    async def crowd():
        release = threading.Event()
        held = [asyncio.create_task(offload(bulk, release.wait)) for _ in range(80)]
        try:
            return await asyncio.wait_for(
                asyncio.create_task(offload("a" * 5000, lambda: not release.is_set())), 20
            )
        finally:
            release.set()
            await asyncio.gather(*held)

    assert asyncio.run(crowd())


def test_work_that_is_cancelled_in_the_queue_is_let_go_at_once():
    async def abandon():
        release, bulk, unwanted = threading.Event(), b"a" * 2**23, threading.Event()
        first = asyncio.create_task(offload(bulk, release.wait))
        second = asyncio.create_task(offload(bulk, unwanted.set))
        unwanted = weakref.ref(unwanted)
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
        del second
        await asyncio.sleep(0)
        kept = unwanted()
        release.set()
        await first
        return kept

    assert asyncio.run(abandon()) is None


@pytest.fixture
def hold(monkeypatch):
    """Make a function wait for `hold.release`, and return the list of its calls."""

    def hold(owner, name):
        calls, original = [], getattr(owner, name)

        def held(*arguments, **options):
            calls.append(arguments)
            assert hold.release.wait(60)
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, held)
        return calls

    hold.release = threading.Event()
    yield hold
    hold.release.set()


@pytest.fixture(scope="module")
def chatting(tmp_path_factory):
    template = tmp_path_factory.mktemp("chat") / "template.jinja"
    template.write_text("{{ messages[0].content }}")
    with scripted_server(chat_template=template) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "owner", "name"),
    [
        *((path, Tokenizer, "encode") for path in BODIES),
        ("/tokenize", call, "parse_json"),
        ("/v1/chat/completions", ModelFiles, "render_chat"),
        ("/v2/a/run", ModelFiles, "render_chat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_client_that_leaves_early_starts_no_job(chatting, hold, monkeypatch, path, owner, name):
    monkeypatch.setattr(call, "_PARSED_AT_ONCE", 0)  # Otherwise a held parse would stop the loop.
    calls = hold(owner, name)
    with open_request(chatting, BODIES[path], path):
        wait_for(lambda: calls)
    chatting.wait_until_idle()
    assert (chatting.engine.generated, chatting.app.state.runpod.records) == ([], {})


def test_an_abandoned_batch_is_tokenized_no_further(scripted, hold):
    calls, batch = hold(Tokenizer, "encode"), [TEXT] * 100
    with open_request(scripted, {"prompt": batch}):
        wait_for(lambda: calls)
    scripted.wait_until_idle()
    hold.release.set()
    asyncio.run(offload(batch, lambda: None))  # This waits for the batch's thread.
    assert len(calls) == 1


class NeverCompiles(ScriptedEngine):
    compiling = 0

    async def check(self, sampling, opening):
        self.loop = asyncio.get_running_loop()
        self.compiling += 1
        try:
            await asyncio.sleep(600)
        finally:
            self.compiling -= 1


def test_a_client_that_leaves_cancels_the_engines_check():
    with scripted_server(NeverCompiles()) as server:
        with open_request(server, {"prompt": "a"}):
            wait_for(lambda: server.engine.compiling)
        wait_for(lambda: not server.engine.compiling)


def test_a_shutdown_ends_requests_at_every_stage(hold):
    calls = hold(Tokenizer, "encode")
    with (
        scripted_server(NeverCompiles()) as server,
        connect(server) as uploading,
        ThreadPoolExecutor(2) as pool,
    ):
        uploading.sendall(post_head(9))
        replies = [pool.submit(server.post, prompt=prompt) for prompt in ([1], TEXT)]
        wait_for(
            lambda: calls and server.engine.compiling and server.service.admission.pending == 3
        )
        server.engine.loop.call_soon_threadsafe(server.service.admission.end_all, shutting_down())
        assert uploading.recv(12) == b"HTTP/1.1 503"
        assert [refusal(each.result(30), 503)["code"] for each in replies] == ["shutting_down"] * 2
        assert not server.engine.compiling
