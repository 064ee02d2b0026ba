"""A client's view of streams and logprobs, written apart from the server's code."""

import json
import re
import socket
from contextlib import suppress


def events(response):
    """The payloads of an SSE reply, after checking its framing."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = response.content.split(b"\n\n")
    assert rest == b""
    assert all(block.startswith((b"data: ", b":")) and b"\r" not in block for block in blocks)
    data = [block[6:] for block in blocks if block.startswith(b"data: ")]
    return ["[DONE]" if item == b"[DONE]" else json.loads(item) for item in data]


def fold(chunks):
    """The choices that a stream's chunks add up to."""
    choices = {}
    for chunk in chunks:
        if chunk == "[DONE]" or not chunk["choices"]:
            continue
        (piece,) = chunk["choices"]
        whole = choices.setdefault(piece["index"], json.loads(json.dumps(piece)) | {"new": True})
        if whole.pop("new", False):
            continue
        assert whole["finish_reason"] is None, "a chunk came after the last"
        assert whole["seed"] == piece["seed"]
        whole["text"] += piece["text"]
        whole["finish_reason"], whole["stop_reason"] = piece["finish_reason"], piece["stop_reason"]
        for name in ("token_ids", "sampled_logprobs"):
            if piece.get(name):
                whole[name] += piece[name]
        for name, values in (piece["logprobs"] or {}).items():
            if isinstance(values, list):
                whole["logprobs"][name] += values
    assert all(choice["finish_reason"] for choice in choices.values())
    return [choices[index] for index in sorted(choices)]


def label_bytes(label):
    if not label.startswith("bytes:"):
        return label.encode()
    return re.sub(rb"\\x([0-9a-f]{2})", lambda m: bytes.fromhex(m[1].decode()), label[6:].encode())


def assert_close(got, expected, tolerance=1e-3):
    """Equal JSON, but for the last digits of floats."""
    if isinstance(expected, float):
        assert abs(got - expected) < tolerance, (got, expected)
    elif isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for name in expected:
            assert_close(got[name], expected[name], tolerance)
    elif isinstance(expected, list):
        assert len(got) == len(expected), (got, expected)
        for one, other in zip(got, expected, strict=True):
            assert_close(one, other, tolerance)
    else:
        assert got == expected


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def open_request(server, body, path="/v1/completions"):
    """Send a request on a bare socket, to read slowly or to hang up on."""
    data = json.dumps(body).encode()
    connection = connect(server)
    connection.sendall(post_head(len(data), path=path) + data)
    return connection


def post_head(length, *headers, path="/v1/completions"):
    lines = [f"POST {path} HTTP/1.1", "Host: test", f"Content-Length: {length}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n"


def read_to_end(connection):
    """All that the server sends before it hangs up."""
    parts = []
    with suppress(ConnectionResetError):
        while part := connection.recv(2**20):
            parts.append(part)
    return b"".join(parts)


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=30)
