"""Several request processes look like one server, in its limits, its jobs and its ending."""

import asyncio
import signal
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import psutil
import pytest

from completiond.engines.peers import PEERS
from completiond.service.admission.replies import ReplyBudget, Room
from completiond.settings import Settings
from tests.support.servers import ROOT, Client, gone, run_process, wait_for
from tests.support.several import COMMAND
from tests.support.wire import connect, events, open_request, refusal

pytestmark = pytest.mark.slow
ENDLESS = {"prompt": "a", "max_tokens": 4000, "stream": True}


def several(*flags, count=2):
    return run_process([*COMMAND, f"--api-server-count={count}", *flags])


@pytest.fixture(scope="module")
def three():
    with several("--max-pending=6", "--cors-origins=*", "--runpod-max-jobs=12", count=3) as server:
        yield server


def holders(server):
    """The process that holds each client's connection, by the client's port."""
    port = server.http.base_url.port
    return {
        connection.raddr.port: process
        for process in server.children()
        for connection in process.net_connections("tcp")
        if connection.raddr and connection.laddr.port == port
    }


def holder(server, connection):
    return wait_for(lambda: holders(server).get(connection.getsockname()[1]))


@contextmanager
def on_each_process(server, count):
    """Clients that keep their connections, and so their processes."""
    with ExitStack() as stack:
        clients = [Client(server.url) for _ in range(2 * count)]
        for client in clients:
            stack.enter_context(client.http).get("/health")
        assert len(set(holders(server).values())) == count
        yield clients


def test_connections_that_stay_open_are_spread_evenly(three):
    with ExitStack() as stack:
        kept = [stack.enter_context(connect(three)) for _ in range(30)]
        first = holder(three, kept[0])
        for connection in [each for each in kept if holder(three, each) == first]:
            connection.close()
        wait_for(lambda: list(holders(three).values()).count(first) <= 1)
        for _ in range(10):
            holder(three, stack.enter_context(connect(three)))
        counts = Counter(holders(three).values()).values()
        assert (len(counts), max(counts) - min(counts) <= 1) == (3, True)


def test_any_process_gives_the_totals(three):
    before = three.metric("completiond_completion_tokens_total")
    with on_each_process(three, 3) as clients:
        for client in clients:
            client.complete("a", max_tokens=2)
        found = {client.metric("completiond_completion_tokens_total") for client in clients}
    assert found == {before + 12}


def test_the_limit_on_requests_is_the_whole_servers(three):
    with ExitStack() as stack:
        for count in range(1, 7):
            stack.enter_context(open_request(three, ENDLESS))
            wait_for(lambda count=count: three.metric("completiond_pending_requests") == count)
        with on_each_process(three, 3) as clients:
            assert {client.post(prompt="a").status_code for client in clients} == {429}
    three.wait_until_idle()


def test_a_batch_leaves_room_for_other_processes_and_takes_what_they_free(three):
    with open_request(three, ENDLESS | {"n": 100}) as first:
        wait_for(lambda: three.metric("completiond_active_sequences") == 28)
        with open_request(three, ENDLESS | {"n": 100}) as second:
            assert holder(three, first) != holder(three, second)
            wait_for(lambda: three.metric("completiond_active_sequences") == 30)
            assert three.metric("completiond_queued_sequences") == 170
            first.close()
            wait_for(lambda: three.metric("completiond_queued_sequences") == 72)
    three.wait_until_idle()


def test_any_poll_finds_a_runpod_job(three):
    with on_each_process(three, 3) as clients:
        for taker in clients:
            job = taker.post("/v2/x/runsync", input={"prompt": "a", "max_tokens": 1}).json()
            assert job["status"] == "COMPLETED"
            for client in clients:
                assert client.http.get(f"/v2/x/status/{job['id']}").json() == job
        for taker, other in pairwise(clients):
            job = taker.post("/v2/x/run", input=ENDLESS).json()
            assert other.post(f"/v2/x/cancel/{job['id']}").json()["status"] == "CANCELLED"
        for client in clients:
            assert client.http.get("/v2/x/health").json()["jobs"]["completed"] == 6
            assert client.http.get("/v2/x/status/unknown").status_code == 404
    assert "Traceback" not in three.log()


def test_the_limit_on_runpod_jobs_is_the_whole_servers(three):
    def kept():
        return sum(three.http.get(f"/v2/x/status/{job}").status_code == 200 for job in jobs)

    with on_each_process(three, 3) as clients:
        body = {"prompt": "a", "max_tokens": 1}
        takers = [client for client in clients[:3] for _ in range(12)]
        jobs = [taker.post("/v2/x/runsync", input=body).json()["id"] for taker in takers]
    wait_for(lambda: kept() == 12)


def test_odd_polls_and_a_frozen_peer_get_an_answer(three):
    preflight = {"Origin": "http://page", "Access-Control-Request-Method": "GET"}
    assert three.http.options("/v2/x/health", headers=preflight).status_code == 200
    assert three.http.get("/v2/a%3F/health").status_code == 200
    with on_each_process(three, 3), connect(three) as connection:
        asked = holder(three, connection)
        frozen = next(each for each in holders(three).values() if each != asked)
        frozen.suspend()
        try:
            connection.sendall(b"GET /v2/x/health HTTP/1.1\r\nHost: test\r\n\r\n")
            assert connection.recv(12) == b"HTTP/1.1 200"
        finally:
            frozen.resume()


def test_a_peers_small_replies_cannot_starve_a_large_one(monkeypatch, tmp_path):
    def budget_of(index):
        for name, value in {"count": 2, "index": index, "folder": tmp_path}.items():
            monkeypatch.setattr(PEERS, name, value)
        return ReplyBudget(Settings(max_pending_reply_bytes=10 * 2**20, client_timeout=2))

    async def race():
        here, there = budget_of(0), budget_of(1)
        await (older := Room(there)).reserve(2 * 2**20)
        large = asyncio.create_task(Room(here).reserve(9 * 2**20))
        await asyncio.sleep(0.05)
        await Room(there).reserve(2 * 2**20)
        await asyncio.sleep(0.05)
        assert not large.done()
        older.close()
        await large

    asyncio.run(race())


@contextmanager
def streaming_on_both(server, **fields):
    with ThreadPoolExecutor(2) as pool, on_each_process(server, 2) as clients:
        streams = [pool.submit(client.post, **ENDLESS | fields) for client in clients[:2]]
        wait_for(lambda: server.metric("completiond_active_sequences") == 2)
        yield streams


def test_a_signal_drains_every_process():
    """Each gets it, as from a terminal or systemd, and must count it only once."""
    with several() as server, streaming_on_both(server, max_tokens=150) as streams:
        family = server.children()
        for process in [server.process, *set(holders(server).values())]:
            process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.health() == "draining")
        assert refusal(server.post(prompt="a"), 503)["code"] == "shutting_down"
        assert [events(stream.result())[-1] for stream in streams] == ["[DONE]"] * 2
        assert server.process.wait(30) == 0
        assert gone(family)


def test_when_one_is_killed_the_other_finishes_and_the_server_exits():
    with several() as server, streaming_on_both(server, max_tokens=150) as streams:
        family = server.children()
        next(iter(holders(server).values())).kill()
        (finished,) = [stream for stream in streams if not stream.exception()]
        assert events(finished.result())[-1] == "[DONE]"
        assert server.process.wait(10) == 1
        assert gone(family)


@pytest.mark.parametrize("victim", ["engine", "supervisor"])
def test_no_process_outlives_the_engine_or_the_supervisor(victim):
    with several() as server, streaming_on_both(server) as streams:
        family = server.children()
        core = next(process for process in family if process.name() == "sleep")
        if victim == "engine":  # It is noticed even while the server drains.
            server.process.terminate()
            wait_for(lambda: server.health() == "draining")
        (core if victim == "engine" else psutil.Process(server.process.pid)).kill()
        assert {events(stream.result())[-1]["error"]["code"] for stream in streams} == {
            "engine_dead"
        }
        assert server.process.wait(30) == (0 if victim == "engine" else -signal.SIGKILL)
        assert gone(family)


def test_a_process_that_cannot_start_stops_the_server(monkeypatch):
    monkeypatch.setenv("SCRIPTED_FAILURE", "1")
    command = [*COMMAND, "--api-server-count=2"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=120)
    assert result.returncode == 1
    assert result.stderr.endswith("completiond: This process was told to fail.\n")
