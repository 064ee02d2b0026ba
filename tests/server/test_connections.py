"""Headers, and connections that are silent, half-sent or slow."""

import json
import math
import select
import time
from contextlib import suppress

import pytest

from tests.support.scripted import scripted_server
from tests.support.wire import connect, events, post_head, read_to_end

pytestmark = pytest.mark.slow
HEALTH = b"GET /health HTTP/1.1\r\nHost: t\r\n"


@pytest.fixture(scope="module")
def impatient():
    with scripted_server(client_timeout=1) as server:
        yield server


def head_of(size):
    start = HEALTH + b"Connection: close\r\nCookie: "
    return start.ljust(size - 4, b"a") + b"\r\n\r\n"


def drip(connection):
    """Send a byte at a time until the server answers or hangs up, which it must do in 30 s."""
    for _ in range(300):
        if select.select([connection], [], [], 0.1)[0]:
            return
        with suppress(ConnectionError):
            connection.sendall(b"a")
    pytest.fail("the connection was kept")


def test_a_head_at_the_limit_is_served(scripted):
    with connect(scripted) as connection:
        connection.sendall(head_of(2**16))
        assert read_to_end(connection).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "start",
    [head_of(2**16 + 1), HEALTH + b"a: b\r\n" * 2**14, b"GET /", HEALTH + b"Cookie: "],
    ids=["by one byte", "many headers", "endless path", "endless header"],
)
def test_a_larger_one_is_a_431_before_it_ends(scripted, start):
    with connect(scripted) as connection:
        connection.sendall(start + b"a" * 2**23)
        head, _, body = read_to_end(connection).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 431")
    assert "65536" in json.loads(body)["error"]["message"]


def test_the_limit_is_for_each_request_of_a_connection(scripted):
    for _ in range(4):
        assert scripted.http.get("/health", headers={"Cookie": "a" * 40_000}).status_code == 200


@pytest.mark.parametrize(
    "flood",
    [
        b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\na: " + b"a" * 2**18,
        (HEALTH + b"\r\n") * 1000,
    ],
    ids=["trailers", "pipelined requests"],
)
def test_what_would_pile_up_ends_the_connection(scripted, flood):
    with connect(scripted) as connection:
        with suppress(ConnectionError):
            connection.sendall(flood)
        assert read_to_end(connection).count(b"HTTP/1.1 200") < 1000


def test_a_silent_connection_is_closed(impatient):
    with connect(impatient) as connection:
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("answered", "start"),
    [
        (b"", HEALTH + b"Cookie: "),
        (HEALTH + b"\r\n", HEALTH + b"Cookie: "),
        (HEALTH + b"\r\n" + HEALTH + b"Cookie: ", b""),
        (post_head(10**9), b""),
    ],
    ids=["first head", "second head", "pipelined head", "refused body"],
)
def test_dripping_bytes_does_not_keep_a_connection(impatient, answered, start):
    with connect(impatient) as connection:
        connection.sendall(answered)
        while answered and not connection.recv(4096).endswith(b"}"):
            pass
        connection.sendall(start)
        drip(connection)
        assert read_to_end(connection) == b""


@pytest.mark.parametrize("at_once", [0, 2**20])
def test_a_dripping_body_is_a_408_however_it_began(impatient, at_once):
    with connect(impatient) as connection:
        connection.sendall(post_head(2**21) + b" " * at_once)
        drip(connection)
        assert connection.recv(12) == b"HTTP/1.1 408"
    impatient.wait_until_idle()


def test_a_slow_link_and_a_slow_reply_may_outlast_the_timeout():
    with scripted_server(client_timeout=2) as server, connect(server) as connection:
        server.engine.pause = 2.2
        body = b'{"prompt": "a", "max_tokens": 1}'.ljust(25 * 1024)
        connection.sendall(post_head(len(body)))
        for at in range(0, len(body), 1024):
            time.sleep(0.1)
            connection.sendall(body[at : at + 1024])
        assert connection.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("endless", [math.inf, 1e308])
def test_timeouts_and_the_job_store_may_be_unlimited(endless):
    names = ["client_timeout", "stall_timeout", "runpod_keep_seconds", "runpod_max_mib"]
    with scripted_server(**dict.fromkeys(names, endless)) as server:
        assert server.choice("a")
        assert events(server.post(prompt="a", stream=True))[-1] == "[DONE]"
        assert server.post("/v2/a/runsync", input={"prompt": "a"}).json()["status"] == "COMPLETED"
        assert server.health() == "ready"
