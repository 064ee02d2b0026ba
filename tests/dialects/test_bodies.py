"""Bodies as people send them, and bodies beyond the limits."""

import json

import pytest

from tests.support.scripted import scripted_server
from tests.support.wire import connect, events, refusal

PATH = "/v1/completions"
BODY = json.dumps({"prompt": "Tea 🍵", "seed": 1, "echo": True}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    ("path", "content", "content_type"),
    [
        (PATH, BODY.encode(), None),
        (PATH, BODY.encode(), "application/x-www-form-urlencoded"),
        (PATH, BODY.encode("utf-8-sig"), "text/plain"),
        (PATH, BODY.encode("utf-16"), "application/json"),
        (PATH, BODY.encode("utf-16-be"), "application/json"),
        (PATH, BODY.replace("\n", "\r\n").encode(), "application/json"),
        (PATH + "/", BODY.encode(), "application/json"),
    ],
)
def test_ordinary_forms_give_the_clean_result(scripted, path, content, content_type):
    headers = {"Content-Type": content_type} if content_type else {}
    reply = scripted.http.post(path, content=content, headers=headers)
    assert reply.json()["choices"] == scripted.complete(**json.loads(BODY))["choices"]


@pytest.mark.parametrize(
    ("content", "words", "param"),
    [
        (b'{"prompt": "a",\n  "n": 2,}', "line 2, column", None),
        (b"", "empty", None),
        (b"[1]", "object", None),
        ('{"prompt":\n"café"}'.encode("cp1252"), "line 2 has the byte 0xe9", None),
        (b'{"prompt": "a", "top_p": NaN}', "NaN and Infinity are not JSON numbers", None),
        (b'{"prompt": "a", "logit_bias": {"1": -Infinity}}', "line 1, column 3", None),
        (b'{"prompt": "a",\n"stop": ["\\ud83c"]}', "surrogate in string at line 2", None),
        (b'{"prompt": "a", "seed": 1' + b"0" * 5000 + b"}", "line 1, column 25", None),
        (b"[NaN]", "line 1, column 2", None),
        (b'{"prompt": ' + b"[" * 5000 + b"]" * 5000 + b"}", "64 levels", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_broken_bodies_get_their_cause(scripted, content, words, param):
    error = refusal(scripted.http.post(PATH, content=content))
    assert words in error["message"]
    assert error["param"] == param


def test_brackets_and_quotes_in_strings_are_not_structure(scripted):
    assert scripted.complete(['\\"[{' * 200 + "\\", "]" * 100], max_tokens=0)["choices"]


def test_too_many_nodes(scripted):
    content = b'{"prompt": [' + b"[]," * 10**6 + b"[]]}"
    assert "100000" in refusal(scripted.http.post(PATH, content=content), 413)["message"]


def test_the_size_limit_holds_while_reading():
    with scripted_server(max_body_bytes=1000) as server:
        assert "1000" in refusal(server.post(prompt="a" * 1000), 413)["message"]
        for head in (
            "Content-Length: 99999\r\n\r\n",
            f"Transfer-Encoding: chunked\r\n\r\n7d0\r\n{'a' * 2000}\r\n",
        ):
            with connect(server) as connection:  # Neither body is ever finished.
                connection.sendall(f"POST {PATH} HTTP/1.1\r\nHost: t\r\n{head}".encode())
                assert connection.recv(12) == b"HTTP/1.1 413"


def test_unknown_fields_are_named_in_header_and_body(scripted):
    fields = {"prompt": "a", "max_token": 2, "x\r\nSet-Cookie: 東": 1}
    reply = scripted.post(**fields)
    assert reply.headers["X-Ignored-Parameters"] == "max_token, x%0D%0ASet-Cookie%3A%20%E6%9D%B1"
    assert "`max_tokens`" in reply.json()["warnings"][0]
    streamed = scripted.post(**fields, stream=True)
    first, *rest = events(streamed)
    assert first["warnings"] == reply.json()["warnings"]
    assert not any("warnings" in chunk for chunk in rest)
    assert streamed.headers["X-Ignored-Parameters"] == reply.headers["X-Ignored-Parameters"]


def test_thousands_of_unknown_fields_make_a_bounded_reply(scripted):
    reply = scripted.post(prompt="a", **{f"{number}{'東' * 50}": 1 for number in range(5000)})
    assert len(reply.headers["X-Ignored-Parameters"]) < 2100
    assert len(reply.json()["warnings"]) == 101


def test_unknown_routes_and_methods(scripted):
    assert "/v1/nothing" in refusal(scripted.http.get("/v1/nothing"), 404)["message"]


@pytest.mark.parametrize(
    ("method", "path", "allowed"),
    [
        ("GET", PATH, ["POST"]),
        ("GET", "/mii/a", ["POST"]),
        ("PUT", "/v1/llm/completions-sync/", ["POST"]),
        ("POST", "/v1/models", ["GET"]),
        ("POST", "/health", ["GET", "HEAD"]),
        ("DELETE", "/v2/a/status/b", ["GET", "POST"]),
    ],
)
def test_a_wrong_method_is_told_the_right_ones(scripted, method, path, allowed):
    reply = scripted.http.request(method, path)
    assert (reply.status_code, reply.headers["Allow"]) == (405, ", ".join(allowed))
    assert f"does not take {method}. Use {' or '.join(allowed)}." in reply.text


def test_aliases():
    with scripted_server(aliases=["gpt-3.5-turbo-instruct"], served_name="mine") as server:
        assert server.complete("a", model="gpt-3.5-turbo-instruct")["model"] == "mine"
        assert "mine" in refusal(server.post(prompt="a", model="other"), 404)["message"]
    with scripted_server(aliases=["*"]) as server:
        assert server.post(prompt="a", model="other").status_code == 200


def test_running_usage(scripted):
    reply = scripted.post(
        prompt="a",
        max_tokens=3,
        stream=True,
        logprobs=0,
        stream_options={"continuous_usage_stats": True},
    )
    assert [chunk["usage"]["completion_tokens"] for chunk in events(reply)[:-1]] == [1, 2, 3]


def test_a_chat_template_from_the_settings(tmp_path):
    template = tmp_path / "chat.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}] {{ m.content }}{% endfor %}")
    with scripted_server(chat_template=template) as server:
        messages = [{"role": "developer", "content": "Hi"}]
        assert server.post("/v1/chat/completions", messages=messages, max_tokens=1).is_success
        ((ids, _),) = server.engine.generated
        assert server.post("/detokenize", tokens=ids).json()["prompt"] == "[system] Hi"

        parts = [{"type": "text", "text": "Hi", "cache_control": {}}]
        messages = [{"role": "user", "content": parts, "mood": 1}]
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=1)
        assert [warning.split('"')[1] for warning in reply.json()["warnings"]] == [
            "messages[0].mood",
            "messages[0].content[0].cache_control",
        ]
