"""Clients with different API keys share no cache and no job."""

import pytest

from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import Client

IDS = list(range(100, 140))
SCORE = {"prompt": IDS, "echo": True, "logprobs": 0, "max_tokens": 0}


class Recording(ScriptedEngine):
    namespace = None

    def generate(self, request):
        self.namespace = request.namespace
        return super().generate(request)

    def score(self, request):
        self.namespace = request.namespace
        return super().score(request)


@pytest.fixture
def clients():
    with scripted_server(Recording(), key="one", api_key=["one", "two"]) as first:
        second = Client(first.url, "two")
        with second.http:
            yield first, second


def cached(client, **fields):
    return client.post(**SCORE, **fields).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_cached_tokens_shows_only_a_keys_own_prompts(clients):
    first, second = clients
    assert [cached(each) for each in (first, second, first, second)] == [0, 0, 40, 40]
    cached(first, cache_salt="a")
    assert cached(second, cache_salt=first.engine.namespace.salt) == 0


def test_a_key_is_the_same_client_however_it_is_sent(clients):
    first, second = clients
    cached(first)
    second.http.headers = {"x-api-key": "one"}
    assert cached(second) == 40


def test_every_route_gives_the_engine_its_keys_namespace(clients):
    found = set()
    for path, body in {
        "/v1/completions": {"prompt": "a"},
        "/v1/loglikelihood": {"context": "a", "continuations": " b"},
        "/generative_scoring": {"query": "a", "items": ["b"], "label_token_ids": [5, 6]},
        "/inference/v1/generate": {"token_ids": IDS, "sampling_params": {"max_tokens": 1}},
        "/mii/a": {"prompts": ["a"], "max_new_tokens": 1},
        "/v1/llm/completions-sync": {"prompt": "a"},
        "/v2/a/runsync": {"input": {"prompt": "a"}},
    }.items():
        for number, client in enumerate(clients):
            assert client.post(path, **body).status_code == 200
            found.add((number, clients[0].engine.namespace))
    assert len(found) == len({namespace for _, namespace in found}) == 2


def test_a_runpod_job_does_not_exist_for_another_key(clients):
    first, second = clients
    job = first.post("/v2/a/runsync", input={"prompt": "a"}).json()["id"]
    for action in ("status", "stream", "cancel"):
        statuses = [each.post(f"/v2/a/{action}/{job}").status_code for each in (second, first)]
        assert statuses == [404, 200]
    assert [each.http.get("/v2/a/health").json()["jobs"]["completed"] for each in clients] == [1, 0]
