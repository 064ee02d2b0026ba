"""Two servers behind HAProxy, with the shipped config but for its addresses."""

import json
import re
import socket
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.support.servers import COMMAND, ROOT, Client, run_server, started, wait_for
from tests.support.wire import connect, post_head

pytestmark = [pytest.mark.slow, pytest.mark.embedded]
FOLDER = ROOT / "docker/eight-gpus"
LONG = {"prompt": "a", "max_tokens": 500, "n": 200, "ignore_eos": True}


@pytest.fixture(scope="module")
def servers(engine, tiny_model):
    with (
        run_server(engine, tiny_model, key="k", ready=False) as one,
        run_server(engine, tiny_model, key="k") as two,
    ):
        wait_for(lambda: one.health() == "ready", 120)
        yield one, two


@pytest.fixture(scope="module")
def router(servers, tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    config = (FOLDER / "haproxy.cfg").read_text().replace("bind :8000", f"bind {address}")
    for number, server in enumerate(servers):
        config = config.replace(f"gpu{number}:8000", server.url.removeprefix("http://"))
    (path := tmp_path_factory.mktemp("router") / "haproxy.cfg").write_text(
        re.sub(r"  server .*gpu\d:8000\n", "", config)
    )
    client = Client(f"http://{address}", "k")

    def answers():
        with suppress(httpx.TransportError):
            return client.http.get("/health").status_code == 200

    with started(["haproxy", "-db", "-f", path]), client.http:
        wait_for(answers)
        yield client


def prompt_tokens(servers):
    return [server.metric("completiond_prompt_tokens_total") for server in servers]


def test_each_server_has_a_gpu_and_a_line_in_the_router():
    services = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]
    routed = re.findall(r"server \w+ (\w+):8000", (FOLDER / "haproxy.cfg").read_text())
    assert ["router", *routed] == list(services)
    assert [services[name]["gpus"][0]["device_ids"] for name in routed] == [[n] for n in "01234567"]


def test_routes_fields_and_errors_pass_untouched(router, servers):
    odd = {"prompt": "Hi é", "seed": 1, "banned_strings": ["a"], "logprobs": 1, "unheard_of": 1}
    for path, body in [
        ("/v1/completions", odd),
        ("/v1/completions", {"prompt": "a " * 100_000, "max_tokens": 0}),
        ("/v1/loglikelihood", {"context": "Hi", "continuations": [" a"]}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "n": -1}),
        ("/mii/a/b", {"prompts": ["Hi"], "seed": 1, "max_new_tokens": 3}),
        ("/tokenize", {"prompt": "Hi"}),
    ]:
        got, right = (each.post(path, **body) for each in (router, servers[0]))
        varies = r'"(id|created|cached_tokens)":("[^"]*"|\d+)'
        assert re.sub(varies, "", got.text) == re.sub(varies, "", right.text)
        assert got.status_code == right.status_code
        assert got.headers.get("x-ignored-parameters") == right.headers.get("x-ignored-parameters")
    assert router.http.get("/v1/models", headers={"Authorization": ""}).status_code == 401
    assert router.http.get("/v1/models", headers={"Cookie": "a" * 60_000}).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_a_stream_flows_and_a_client_that_leaves_is_aborted(router, servers, stream):
    def total(name):
        return sum(server.metric(f"completiond_{name}") for server in servers)

    before, body = total("completion_tokens_total"), json.dumps(LONG | {"stream": stream}).encode()
    with connect(router) as connection:
        head = post_head(len(body)).replace(b"\r\n", b"\r\nx-api-key: k\r\n", 1)
        connection.sendall(head + body)
        received = b""
        while stream and b"data: " not in received:
            received += connection.recv(4096)
        wait_for(lambda: total("active_sequences"))
    wait_for(lambda: not total("pending_requests"), 60)
    assert total("completion_tokens_total") - before < 200 * 500 / 2


def test_a_shared_prefix_stays_on_one_server_and_others_spread(router, servers):
    homes = set()
    for topic in range(16):
        before = prompt_tokens(servers)
        for end in "abc":  # What comes before the prompt in the body does not matter.
            router.post(user=end, prompt=f"Topic {topic}. " * 16 + end, max_tokens=0)
        used = tuple(new > old for old, new in zip(before, prompt_tokens(servers), strict=True))
        homes.add(used)
    assert homes == {(True, False), (False, True)}


def test_runpod_jobs_are_found_again(router):
    for number in range(8):
        job = router.post("/v2/x/runsync", input={"prompt": str(number), "max_tokens": 1}).json()
        assert router.http.get(f"/v2/x/status/{job['id']}").json()["status"] == "COMPLETED"


def test_a_run_finishes_though_a_server_is_killed(router, servers, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [
        {"prompt": str(n), "seed": n, "max_tokens": 24, "ignore_eos": True} for n in range(200)
    ]
    source.write_text("\n".join(map(json.dumps, lines)))
    command = [*COMMAND, "run", source, "-o", output, "--url", router.url, "--api-key", "k"]
    with started([*command, "--concurrency", "8"]) as (run, _):
        wait_for(lambda: output.exists() and output.read_text().count("\n") > 8, 60)
        wait_for(lambda: servers[1].metric("completiond_active_sequences"))
        servers[1].process.kill()
        assert output.read_text().count("\n") < len(lines)
        assert run.wait(120) == 0
    replies = [json.loads(line)["response"]["body"] for line in output.read_text().splitlines()]
    assert sorted(reply["choices"][0]["seed"] for reply in replies) == list(range(len(lines)))
