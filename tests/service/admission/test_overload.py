import asyncio
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from completiond.core.errors import CompletionError
from completiond.engines.grammar.grammars import Grammars
from completiond.service.jobs.echo import Echo
from tests.support.scripted import ScriptedEngine, model_files, scripted_server
from tests.support.servers import wait_for
from tests.support.wire import connect, events, open_request, read_to_end, refusal

pytestmark = pytest.mark.slow
ENDLESS = {"prompt": "a", "max_tokens": 8000}


def slow_engine(**options):
    engine = ScriptedEngine(**options)
    engine.pause = 0.02
    return engine


def test_beyond_max_pending_is_429_until_a_place_frees():
    with scripted_server(slow_engine(), max_pending=2) as server:
        with open_request(server, ENDLESS), open_request(server, ENDLESS | {"stream": True}):
            wait_for(lambda: server.engine.active == 2)
            for path in ("/v1/completions", "/v2/a/run", "/mii/a", "/tokenize"):
                reply = server.post(path, prompt="a")
                assert (reply.status_code, reply.headers["Retry-After"]) == (429, "1")
            assert server.health() == "ready"
        server.wait_until_idle()
        assert server.engine.active == 0
        assert server.choice("a", max_tokens=1)


def test_a_large_request_leaves_room_for_small_ones():
    capacity, share = (16, math.inf), 14
    with (
        scripted_server(slow_engine(capacity=capacity)) as server,
        open_request(server, ENDLESS | {"n": 4096}),
    ):
        wait_for(lambda: server.engine.active == share)
        assert server.choice("b", max_tokens=2)
        assert len(server.engine.generated) == share + 1
        assert server.metric("completiond_queued_sequences") == 4096 - share


def test_a_large_request_queues_only_so_much_prefill():
    engine = ScriptedEngine(capacity=(64, 1000))
    engine.pause = 60
    prompts = [[number] * 200 for number in range(50)]
    with scripted_server(engine) as server, open_request(server, {"prompt": prompts}):
        wait_for(lambda: server.metric("completiond_queued_sequences") == 46)
        assert engine.active == 4


def stall(server, n, **fields):
    """Read nothing of a reply of some 200 kB a choice until the server gives up, and then all."""
    body = {"prompt": "a", "n": n, "max_tokens": 400, "logprobs": 20} | fields
    dropped = 'completiond_requests_total{route="/v1/completions",status="408"}'
    with open_request(server, body) as connection:
        wait_for(lambda: server.metric(dropped), 60)
        server.wait_until_idle()
        assert server.engine.active == 0
        return read_to_end(connection)


def test_a_stream_that_is_not_read_is_dropped():
    with scripted_server(client_timeout=0.5) as server:
        assert b"[DONE]" not in stall(server, 400, stream=True)


def test_a_whole_reply_that_is_not_read_is_dropped():
    with scripted_server(client_timeout=0.5) as server:
        assert 0 < stall(server, 100).count(b'"finish_reason"') < 100


def test_a_job_that_is_not_read_starts_no_more_sequences(scripted):
    """The engine falls idle with most sequences still waiting, and reading starts them."""

    async def leave_unread():
        service, fields = scripted.service, {"prompt": "a", "n": 400, "max_tokens": 20}
        with service.admit() as ticket, await service.completion(ticket, fields) as job:
            while not scripted.engine.generated or scripted.engine.active:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
            started = len(scripted.engine.generated)
            return started, len([choice async for choice in job.choices()])

    started, finished = asyncio.run(leave_unread())
    assert started < 200 < finished == 400


def test_an_unstreamed_reply_that_outgrows_the_limit_ends_its_request():
    with scripted_server(max_reply_bytes=1000) as server:
        for path in ("/v1/completions", "/mii/a"):
            reply = server.post(path, prompt="a", n=4096, max_tokens=16)
            assert (reply.status_code, "1000 bytes" in reply.text) == (400, True)
        assert len(server.engine.generated) < 1000
        assert events(server.post(prompt="a", max_tokens=1000, stream=True))[-1] == "[DONE]"


def test_a_sender_that_stalls_is_dropped():
    with scripted_server(client_timeout=0.2) as server, connect(server) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: t\r\nContent-Length: 9\r\n\r\n{"
        )
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_others_are_served_during_the_largest_request(scripted):
    """Counted in answers and not in seconds: a blocked event loop would give next to none."""
    prompts = [[number, *range(100, 290)] for number in range(2048)]
    answers = 0
    with ThreadPoolExecutor(1) as pool:
        large = pool.submit(scripted.post, prompt=prompts, n=2, echo=True, logprobs=1, max_tokens=0)
        while not large.done():
            assert scripted.health() == "ready"
            assert scripted.choice("a", max_tokens=2)
            answers += 1
    assert large.result().content.count(b'"finish_reason":"length"') == 4096
    assert answers >= 20


def test_a_failure_after_the_200_is_one_event_and_no_done():
    with scripted_server(slow_engine()) as server, ThreadPoolExecutor(3) as pool:
        streamed = pool.submit(server.post, **ENDLESS, stream=True)
        foreign = pool.submit(server.post, "/v1/llm/completions-stream", **ENDLESS)
        whole = pool.submit(server.post, **ENDLESS)
        wait_for(lambda: server.engine.active == 3)
        server.engine.dead = True
        *chunks, last = events(streamed.result())
        assert last["error"]["code"] == "engine_dead"
        assert all("choices" in chunk for chunk in chunks)
        assert events(foreign.result())[-1]["error"]["status_code"] == 503
        assert refusal(whole.result(), 503)["type"] == "server_error"
        assert refusal(server.post(prompt="a"), 503)["code"] == "engine_dead"
        assert server.health() == "dead"


@pytest.mark.parametrize("failure", [CompletionError("no", status=500), KeyError("a bug")])
def test_one_failed_sequence_ends_its_request_and_no_other(failure):
    class Failing(ScriptedEngine):
        def generate(self, request):
            if request.ids == [13]:
                raise failure
            return super().generate(request)

    with scripted_server(Failing()) as server:
        refusal(server.post(prompt=[[12], [13]], max_tokens=5000), 500)
        server.wait_until_idle()
        assert server.engine.active == 0
        assert server.choice([12])


def test_health_while_loading_and_stalled(scripted):
    scripted.engine.stalled_for = 121
    assert (scripted.health(), scripted.http.get("/ping").status_code) == ("stalled", 503)
    scripted.app.state.service = None
    assert (scripted.health(), scripted.http.get("/ping").status_code) == ("loading", 204)
    assert refusal(scripted.post(prompt="a"), 503)["code"] == "loading"


def test_n_candidates_score_their_prompt_once_without_the_cache():
    with scripted_server(score_cache_mib=0) as server:
        for _ in range(2):
            server.complete("one two", n=5, echo=True, logprobs=1)
        assert [start for _, start in server.engine.scored] == [1, 1]


def test_best_of_lists_the_prompt_of_its_winner_only(scripted, monkeypatch):
    reads, original = [], Echo.entries
    monkeypatch.setattr(Echo, "entries", lambda *given: reads.append(1) or original(*given))
    scripted.complete("one two", best_of=32, echo=True, logprobs=1)
    assert len(reads) == 1


def test_a_request_that_is_still_arriving_is_in_hand_and_is_finished(scripted):
    with connect(scripted) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: t\r\nContent-Length: 14\r\n\r\n{"
        )
        wait_for(lambda: scripted.metric("completiond_pending_requests") == 1)
        scripted.service.admission.draining = True
        connection.sendall(b'"prompt":"a"}')
        assert connection.recv(12) == b"HTTP/1.1 200"
    scripted.wait_until_idle()


def test_others_are_served_while_a_schema_compiles(monkeypatch):
    compiling, release, original = threading.Event(), threading.Event(), Grammars._compile

    def held(grammars, constraint):
        compiling.set()
        assert release.wait(20)
        return original(grammars, constraint)

    class Compiling(ScriptedEngine):
        async def check(self, sampling, opening):
            await Grammars(model_files().tokenizer).matcher(sampling.constraint)

    monkeypatch.setattr(Grammars, "_compile", held)
    with scripted_server(Compiling()) as server, ThreadPoolExecutor(1) as pool:
        constrained = pool.submit(server.complete, "a", guided_json={"type": "object"})
        assert compiling.wait(20)
        assert events(server.post(prompt="a", stream=True))[-1] == "[DONE]"
        release.set()
        assert constrained.result()["choices"]
