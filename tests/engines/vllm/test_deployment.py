"""A server that is started as `vllm serve` would be, with two request processes, as gateways and
tracing see it."""

import asyncio
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.test_soak import soak
from tests.support.adapters import save_adapter
from tests.support.reference import reference
from tests.support.servers import FORKED, Client, gone, run_process, wait_for
from tests.support.wire import assert_close, events, open_request

pytestmark = pytest.mark.vllm
ENDLESS = {"prompt": "a", "max_tokens": 900, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def receiver():
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def tuned(tiny_model, adapter_dir):
    return save_adapter(tiny_model, adapter_dir / "deployed")


@pytest.fixture(scope="module")
def deployed(tiny_model, tuned, adapter_dir, receiver):
    """Its last test ends it."""
    flags = f"""--port 0 --dtype float32 --enforce-eager --block-size 32 --max_num_seqs=8
        --api-server-count 2 --served-model-name tiny --disable-log-requests
        --enable-lora --lora-modules tuned={adapter_dir}/deployed idle={adapter_dir}/deployed
        --otlp-traces-endpoint http://127.0.0.1:{receiver.server_port}/v1/traces"""
    env = {"OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf", "OTEL_BSP_SCHEDULE_DELAY": "200"}
    with run_process([*FORKED, "completiond", "serve", tiny_model, *flags.split()], env) as server:
        yield server


def samples(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def test_each_process_scores_the_model_and_its_adapter(deployed, tiny_model, tuned, tokens):
    ids, clients = tokens(70), [Client(deployed.url) for _ in range(2)]
    for name, right in (("tiny", reference(tiny_model)), ("tuned", tuned)):
        for client in clients:
            choice = client.choice(ids, model=name, echo=True, logprobs=0, max_tokens=0)
            assert_close(choice["logprobs"]["token_logprobs"], [None, *right.scores(ids)])
        replies = [client.complete([5, *ids], model=name, seed=1) for client in clients]
        assert len({(r["choices"][0]["text"], r["system_fingerprint"]) for r in replies}) == 1
        assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 64


def test_a_gateway_sees_all_that_wait_and_the_adapters_in_use(deployed):
    def in_use():
        (series,) = samples(deployed, "vllm:lora_requests_info")
        assert abs(series.value - time.time()) < 60
        return series.labels

    none = {"max_lora": "2", "running_lora_adapters": "", "waiting_lora_adapters": ""}
    assert in_use() == none
    with open_request(deployed, ENDLESS | {"model": "tuned", "n": 50}):
        wait_for(lambda: deployed.metric("vllm:num_requests_running") == 7, 60)
        (waiting,) = samples(deployed, "vllm:num_requests_waiting")
        assert (waiting.value, waiting.labels["model_name"]) == (43, "tiny")
        wait_for(lambda: in_use() == none | {"running_lora_adapters": "tuned"})
        assert deployed.metric("vllm:kv_cache_usage_perc") > 0
    deployed.wait_until_idle()
    assert in_use() == none
    assert samples(deployed, "vllm:cache_config_info")[0].labels["block_size"] == "32"


def test_a_choice_that_ends_on_a_stop_string_is_counted_and_traced(deployed, receiver):
    def endings():
        found = samples(deployed, "vllm:request_success_total")
        return {sample.labels["finished_reason"]: sample.value for sample in found}

    def spans():
        requests = map(ExportTraceServiceRequest.FromString, list(receiver.bodies))
        scopes = [s for r in requests for each in r.resource_spans for s in each.scope_spans]
        return [span for s in scopes for span in s.spans if span.trace_id.hex() == "ab" * 16]

    body = {"prompt": "confidential", "max_tokens": 60, "logit_bias": {300: 100}}
    stop = deployed.choice(**body | {"max_tokens": 3})["text"]
    before, headers = endings(), {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    for fields in ({"stop": stop}, {"max_tokens": 1}):
        deployed.http.post("/v1/completions", json=body | fields, headers=headers)
    deployed.complete("untraced", max_tokens=1)
    assert endings() == before | {"stop": before["stop"] + 1, "length": before["length"] + 2}
    wait_for(lambda: len(spans()) == 2)
    assert {span.parent_span_id.hex() for span in spans()} == {"cd" * 8}
    assert not any(b"confidential" in body for body in receiver.bodies)


def test_a_short_soak(deployed):
    asyncio.run(soak(deployed.url, 300, 0))
    deployed.wait_until_idle()
    assert "Traceback" not in deployed.log()


def test_a_killed_core_ends_every_request_and_every_process(deployed):
    family = deployed.children()
    with deployed.http.stream("POST", "/v1/completions", json=ENDLESS) as stream:
        next(child for child in family if "EngineCor" in child.name()).kill()
        stream.read()
    assert events(stream)[-1]["error"]["code"] == "engine_dead"
    assert deployed.process.wait(60) == 1
    assert gone(family)
