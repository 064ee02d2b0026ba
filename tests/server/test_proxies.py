"""What gateways, proxies and their operators count on: TLS, a prefix, metrics and advice."""

import ssl
import subprocess
import sys
from contextlib import suppress

import httpx
import openai
import pytest

from completiond import StartupError
from completiond.server.tls import Tls
from completiond.settings import Settings
from tests.support.scripted import scripted_server
from tests.support.servers import run_process, wait_for
from tests.support.wire import events, refusal


def certify(folder, name):
    files = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", f"/CN={name}"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-out", files[0], "-keyout", files[1]]
    subprocess.run(command, check=True, capture_output=True)
    return files


@pytest.mark.slow
def test_the_sdk_streams_over_tls_with_a_clients_certificate_and_a_renewed_one(tmp_path):
    ours, theirs = certify(tmp_path, "server"), certify(tmp_path, "client")
    flags = [f"--ssl-certfile={ours[0]}", f"--ssl-keyfile={ours[1]}", "--enable-ssl-refresh"]
    flags += [f"--ssl-ca-certs={theirs[0]}", "--ssl-cert-reqs=2", "--api-server-count=2"]

    def client(*own):
        context = ssl.create_default_context(cafile=ours[0])
        if own:
            context.load_cert_chain(*own)
        return httpx.Client(verify=context, trust_env=False)

    def answers(*own):
        with suppress(httpx.TransportError), client(*own) as http:
            return http.get(f"{server.url}/health").is_success

    command = [sys.executable, "-m", "tests.support.several", "serve", "--port", "0", *flags]
    with run_process(command) as server:
        sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k", http_client=client(*theirs))
        request = {"model": Settings().model, "prompt": "a", "seed": 1}
        chunks = [chunk.choices[0].text for chunk in sdk.completions.create(**request, stream=True)]
        assert len(chunks) > 4
        assert "".join(chunks) == sdk.completions.create(**request).choices[0].text
        assert not answers()
        certify(tmp_path, "server")
        wait_for(lambda: answers(*theirs) and answers(*theirs))


def test_tls_files_that_do_not_fit_stop_the_start(tmp_path):
    (certificate, key), (_, other) = certify(tmp_path, "one"), certify(tmp_path, "two")
    for given, words in [
        ({"ssl_certfile": certificate, "ssl_keyfile": other}, "two.key for TLS: .*MISMATCH"),
        ({"ssl_certfile": tmp_path / "none"}, "none for TLS: .*No such file"),
        ({"ssl_keyfile": key}, "need `ssl_certfile`"),
        ({"ssl_certfile": certificate, "ssl_cert_reqs": 2}, "needs `ssl_ca_certs`"),
    ]:
        with pytest.raises(StartupError, match=words):
            Tls(Settings(**given))


def test_routes_answer_with_and_without_the_prefix_and_still_need_the_key():
    with scripted_server(key="k", root_path="/llm", public_metrics=True) as server:
        for prefix in ("", "/llm"):
            assert server.post(f"{prefix}/v1/completions", prompt="a").status_code == 200
            codes = [
                httpx.get(f"{server.url}{prefix}{path}", trust_env=False).status_code
                for path in ("/health", "/metrics", "/v1/models")
            ]
            assert codes == [200, 200, 401]
        assert server.http.get("/openapi.json").json()["servers"] == [{"url": "/llm"}]


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/v1/responses", "/v1/chat/completions"),
        ("/v1/batches/batch_1", "`completiond run`"),
        ("/infill", "`suffix`"),
    ],
)
def test_a_route_that_people_expect_says_what_to_use(scripted, path, advice):
    assert advice in refusal(scripted.post(path), 404)["message"]


@pytest.mark.parametrize("include_usage", [False, True])
def test_as_in_vllm_running_totals_need_include_usage(include_usage):
    options = {"continuous_usage_stats": True, "include_usage": include_usage}
    with scripted_server(vllm_replies=True) as server:
        *chunks, _ = events(server.post(prompt="a", stream=True, stream_options=options))
    assert {bool(chunk.get("usage")) for chunk in chunks} == {include_usage}


def test_the_fields_that_vllms_router_adds_are_known_even_to_a_strict_server():
    added = {"no_stop_trim": False, "return_hidden_states": False, "skip_special_tokens": True}
    chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "logprobs": False}
    chat |= {"separate_reasoning": True, "stream_reasoning": True, "include_reasoning": True}
    with scripted_server(strict=True) as server:
        assert server.choice("a", seed=1, **added) == server.choice("a", seed=1)
        assert server.post(prompt="a", no_stop_trim=True).json()["error"]["param"] == "no_stop_trim"
        reply = server.post("/v1/chat/completions", **chat, **added).json()
        # The scripted model has no chat template, which is looked for after the fields are read.
        assert "template" in reply["error"]["message"]
