"""Models, the tokenizer routes, metrics and the examples in the OpenAPI document."""

import jsonschema
import openai
import pytest

from tests.support.servers import SMOL


def test_models(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        (model,) = client.models.list()
        assert (model.id, model.root, model.max_model_len) == (SMOL, SMOL, 2048)
        assert client.models.retrieve(SMOL) == model
        with pytest.raises(openai.NotFoundError, match=SMOL) as caught:
            client.completions.create(model="davinci-002", prompt="Hi")
    assert caught.value.code == "model_not_found"


def test_tokenizer_routes(server, smol):
    text = " Tea 🍵 in 東京.<|endoftext|>"
    tokens = server.post("/tokenize", prompt=text).json()
    assert (tokens["tokens"], tokens["count"]) == (smol.encode(text), len(smol.encode(text)))
    assert server.post("/detokenize", tokens=tokens["tokens"]).json() == {"prompt": text}
    info = server.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["chat_template"]) == ("<|endoftext|>", None)


def test_tokenize_adds_the_bos_when_asked(tiny_server):
    plain = tiny_server.post("/tokenize", prompt="hello", add_special_tokens=False).json()["tokens"]
    assert tiny_server.post("/tokenize", prompt="hello").json()["tokens"] == [1, *plain]
    assert tiny_server.post("/detokenize", tokens=plain).json()["prompt"] == "hello"


def test_fingerprints_differ_between_models(server, tiny_server):
    prints = [
        each.complete("a", max_tokens=0)["system_fingerprint"]
        for each in (server, server, tiny_server)
    ]
    assert prints[0] == prints[1] != prints[2]


def test_metrics_count_what_happened(tiny_server, engine):
    names = [
        'requests_total{route="/v1/completions",status="200"}',
        'requests_total{route="/v1/completions",status="400"}',
        "prompt_tokens_total",
        "completion_tokens_total",
        "time_to_first_token_seconds_count",
    ]
    before = [tiny_server.metric(f"completiond_{name}") for name in names]
    tiny_server.complete([5, 6, 7], max_tokens=5, n=2, ignore_eos=True)
    tiny_server.post(prompt="a", n=0)
    after = [tiny_server.metric(f"completiond_{name}") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [1, 1, 3, 10, 1]
    assert tiny_server.metric("completiond_time_between_tokens_seconds_count") > 0
    assert (tiny_server.metric("vllm:generation_tokens_total") > 0) == (engine == "vllm")


def test_every_example_in_the_api_docs_works(tiny_server):
    document = tiny_server.http.get("/openapi.json").json()
    tried = 0
    for path, methods in document["paths"].items():
        operation = methods.get("post", {})
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        for example in body.get("examples", {}).values():
            jsonschema.validate(example["value"], body["schema"])
            if "weight" in path:  # These need a trainer's files, and have tests of their own.
                continue
            reply = tiny_server.http.post(
                path.format(name="a", endpoint="a"), json=example["value"]
            )
            assert reply.status_code == 200, (path, reply.text)
            assert "X-Ignored-Parameters" not in reply.headers
            schema = operation["responses"]["200"]["content"][
                reply.headers["content-type"].split(";")[0]
            ]
            if reply.headers["content-type"] == "application/json":
                jsonschema.validate(
                    reply.json(), schema["schema"] | {"components": document["components"]}
                )
            tried += 1
    assert tried >= 12
