import base64
import json
import logging
import os
import re

import httpx
import pytest

from completiond.server.logs import configure_logging
from tests.support.scripted import scripted_server
from tests.support.servers import wait_for

OPEN = {"/health", "/healthz", "/ping", "/docs", "/openapi.json", "/", "/playground/{name}"}


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    file = tmp_path_factory.mktemp("keys") / "keys"
    file.write_bytes("# the team\r\nfrom-file\r\n\r\n".encode("utf-8-sig"))
    with scripted_server(api_key=["first", "second"], api_key_file=file) as server:
        yield server


def test_every_route_is_closed_unless_listed(keyed):
    closed = 0
    for route in keyed.app.routes:
        path = re.sub(r"\{[^}]+\}", "index.html", route.path)
        for method in route.methods:
            for suffix in ("", "/"):
                status = keyed.http.request(method, path + suffix).status_code
                assert status == (200 if route.path in OPEN else 401), (method, path)
        closed += route.path not in OPEN
    assert closed > 25
    for path in ("/nothing", "/health/x", "/v2/health/health"):
        assert keyed.http.get(path).status_code == 401


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer first"}, 200),
        ({"Authorization": "bEARER second"}, 200),
        ({"Authorization": "from-file"}, 200),
        ({"Authorization": "Basic " + base64.b64encode(b"first:").decode()}, 200),
        ({"x-api-key": "first"}, 200),
        ({"api-key": "first", "Authorization": "Bearer placeholder"}, 200),
        ({"Authorization": "Bearer firs"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "# the team"}, 401),
        ({"Authorization": b"Basic \xe9!"}, 401),
        ({"x-api-key": ""}, 401),
    ],
)
def test_forms_of_the_key(keyed, headers, status):
    assert keyed.http.get("/v1/models", headers=headers).status_code == status


@pytest.mark.parametrize("key", ["voilà", "Å"])
def test_a_key_that_ends_in_a_byte_that_latin_1_calls_a_space(key):
    with scripted_server(api_key=[key]) as server:
        for name, value in (("Authorization", f"Bearer {key}"), ("x-api-key", key)):
            assert server.http.get("/v1/models", headers={name: value.encode()}).status_code == 200


def test_a_refusal_takes_its_dialects_shape(keyed):
    paths = (
        "/v1/completions",
        "/v2/a/openai/v1/completions",
        "/v2/a/run",
        "/v1/llm/completions-sync",
        "/mii/a",
    )
    shapes = [
        {name: type(value) for name, value in keyed.post(path).json().items()} for path in paths
    ]
    assert shapes == [
        {"error": dict},
        {"error": dict},
        {"error": str},
        {"detail": str},
        {"message": str},
    ]


def from_page(server, origin, **headers):
    return server.http.post(
        "/v1/completions", content='{"prompt": "a"}', headers={"Origin": origin, **headers}
    )


def test_foreign_pages_cannot_use_a_keyless_server(scripted):
    for origin in ("https://elsewhere.example", "null", "http://127.0.0.1:1", "http://["):
        assert from_page(scripted, origin).status_code == 403
    assert (
        from_page(scripted, "http://rebound.example:80", Host="rebound.example:80").status_code
        == 403
    )
    assert scripted.engine.generated == []
    own = from_page(scripted, scripted.url)
    assert own.status_code == 200
    assert "access-control-allow-origin" not in own.headers


@pytest.mark.parametrize("key", [None, "secret"])
def test_listed_origins_can(key):
    origin = "https://pad.example"
    with scripted_server(key=key, cors_origins=[origin + "/"]) as server:
        asking = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "authorization",
        }
        assert httpx.options(f"{server.url}/v1/completions", headers=asking).status_code == 200
        reply = from_page(server, origin)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize("as_json", [False, True])
def test_one_log_line_per_request_without_its_text(capsys, monkeypatch, as_json):
    for name in ("completiond", "uvicorn"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [])
    monkeypatch.setattr("os.environ", dict(os.environ))
    configure_logging(as_json=as_json)
    with scripted_server(key="secret-key") as server:
        body = {"prompt": "secret prompt", "user": "secret", "echo": True}
        named = server.http.post(
            "/v1/completions?k=secret", json=body, headers={"X-Request-Id": "mine-1"}
        )
        odd = server.http.get("/a%0Afake", headers={"X-Request-Id": "two words"})
        server.post(prompt="a", top_p="secret value")
        wait_for(lambda: server.metric("completiond_requests_total") >= 3)
    assert named.headers["X-Request-Id"] == "mine-1"
    assert re.fullmatch("[0-9a-f]{32}", odd.headers["X-Request-Id"])
    lines = [line for line in capsys.readouterr().err.splitlines() if "/metrics" not in line]
    assert len(lines) == 3
    assert "secret" not in "".join(lines)
    if as_json:
        expected = {"id": "mine-1", "status": 200, "prompt_tokens": 2, "completion_tokens": 16}
        assert json.loads(lines[0]).items() >= expected.items()
    else:
        assert 'id="mine-1" method="POST" path="/v1/completions" status=200' in lines[0]


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("runpod", "/v2/a/run"),
        ("llm_engine", "/v1/llm/completions-sync"),
        ("metaseq", "/completions"),
        ("mii", "/mii/a"),
    ],
)
def test_a_dialect_can_be_turned_off(scripted, name, path):
    assert scripted.post(path).status_code == 400
    with scripted_server(disabled_dialects=[name]) as server:
        assert server.post(path).status_code == 404
        assert server.choice("a")
