import asyncio
import signal
import sys
import time

import pytest

from completiond.dialects.runpod.store import Store
from completiond.settings import Settings
from tests.support.scripted import scripted_server
from tests.support.servers import run_process, wait_for
from tests.support.wire import fold, open_request

ENDLESS = {"prompt": "a", "max_tokens": 8000}


def run(server, route="runsync", **body):
    return server.post(f"/v2/any/{route}", **body).json()


def status(server, job):
    return server.http.get(f"/v2/any/status/{job['id']}")


@pytest.mark.parametrize("place", ["sampling_params", "sampling_parameters", None])
def test_sampling_fields_work_wherever_they_are_put(scripted, place):
    fields = {"seed": 5, "max_tokens": 4}
    job = run(scripted, input={"prompt": "a"} | ({place: fields} if place else fields))
    (output,) = job["output"]
    text = scripted.choice("a", **fields)["text"]
    assert (job["status"], output["choices"][0]["tokens"], output["choices"][0]["text"]) == (
        "COMPLETED",
        [text],
        text,
    )
    assert (output["usage"]["input"], output["usage"]["output"]) == (1, 4)
    assert status(scripted, job).json() == job
    assert min(job["delayTime"], job["executionTime"]) >= 0


def test_defaults_and_stray_fields(scripted):
    (output,) = run(scripted, input={"prompt": "a", "max_batch_size": 5}, temperature=0)["output"]
    assert (output["usage"]["output"], output["choices"][0]["finish_reason"]) == (100, "length")
    assert [
        '"temperature"' in output["warnings"][0],
        '"max_batch_size"' in output["warnings"][1],
    ] == [True, True]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"prompt": "a", "sampling_parameters": {"top_p": 7}}, "`sampling_parameters.top_p`"),
        (
            {"prompt": "a", "seed": 1, "sampling_params": {"seed": 2}},
            "`sampling_params.seed` contradicts `seed`",
        ),
        ({"prompt": "a", "apply_chat_template": True}, "chat template"),
        ({"openai_route": "/v1/embeddings"}, "`openai_route`"),
        ({}, "`prompt`"),
    ],
)
def test_bad_input_is_a_failed_job(scripted, given, words):
    job = run(scripted, input=given)
    assert job["status"] == "FAILED"
    assert words in job["error"]


@pytest.mark.parametrize("name", ["webhook", "s3Config"])
def test_the_server_never_calls_out(scripted, name):
    reply = scripted.post("/v2/any/run", input={"prompt": "a"}, **{name: "anywhere"})
    assert reply.status_code == 400
    assert name in reply.json()["error"]


def test_polls_give_each_chunk_once_and_in_order(scripted):
    scripted.engine.pause = 0.005
    fields = {"seed": 5, "n": 2, "max_tokens": 40}
    job = run(scripted, "run", input={"prompt": "a", "stream": True, "sampling_params": fields})
    assert job["status"] == "IN_QUEUE"
    polls = []
    wait_for(
        lambda: (
            polls.append(scripted.http.get(f"/v2/any/stream/{job['id']}").json())
            or polls[-1]["status"] == "COMPLETED"
        )
    )
    chunks = [item["output"] for poll in polls for item in poll["stream"]]
    assert [choice["text"] for choice in fold(chunks)] == [
        c["text"] for c in scripted.complete("a", **fields)["choices"]
    ]
    assert chunks[-1]["usage"]["output"] == 80
    assert scripted.http.get(f"/v2/any/stream/{job['id']}").json()["stream"] == []
    assert status(scripted, job).json()["output"] == chunks


def test_cancel_and_timeout_stop_generation(scripted):
    scripted.engine.pause = 0.01
    job = run(scripted, "runsync?wait=100", input=ENDLESS)
    wait_for(lambda: status(scripted, job).json()["status"] == "IN_PROGRESS")
    assert scripted.http.get("/v2/any/health").json()["jobs"]["inProgress"] == 1
    assert run(scripted, f"cancel/{job['id']}") == {"id": job["id"], "status": "CANCELLED"}
    assert run(scripted, input=ENDLESS, policy={"executionTimeout": 30})["status"] == "TIMED_OUT"
    scripted.wait_until_idle()
    assert (scripted.engine.active, status(scripted, job).json()["status"]) == (0, "CANCELLED")


def test_openai_routes(scripted):
    fields = {"prompt": "a", "seed": 1}
    expected = scripted.complete(**fields)["choices"]
    job = run(scripted, input={"openai_route": "/v1/completions", "openai_input": fields})
    assert job["output"][0]["choices"] == expected
    assert scripted.post("/v2/any/openai/v1/completions", **fields).json()["choices"] == expected
    assert run(scripted, input={"openai_route": "/v1/models"})["output"] == [
        scripted.http.get("/v1/models").json()
    ]
    (listed,) = run(scripted, input={"openai_route": "/v1/models", "limit": 1})["output"]
    assert listed["warnings"] == ['Unknown field "input.limit" was ignored.']


def test_the_workers_other_ways_to_name_a_route(tiny_model):
    text = {"prompt": "a", "seed": 1, "max_tokens": 0}
    chat = {"messages": [{"role": "user", "content": "a"}], "seed": 1, "max_tokens": 0}
    with scripted_server(model=tiny_model) as server:
        for path, body in (("/v1/completions", text), ("/v1/chat/completions", chat)):
            expected = server.post(path, **body).json()["choices"]
            for given in (
                {"route": path, "body": body},
                {"route": path, "body": body, "method": "post"},
                {"openai_input": body},
            ):
                (output,) = run(server, input=given)["output"]
                assert (output["choices"], output.get("warnings")) == (expected, None)
        (listed,) = run(server, input={"route": "/v1/models", "method": "GET"})["output"]
        assert listed == server.http.get("/v1/models").json()
        assert "`route`" in run(server, input={"route": "/v1/embeddings"})["error"]


@pytest.mark.parametrize("bound", [{"runpod_max_jobs": 2}, {"runpod_max_mib": 0.004}])
def test_the_oldest_result_goes_when_the_store_is_full(bound):
    with scripted_server(**bound) as server:
        jobs = [run(server, input={"prompt": "a", "seed": 1}) for _ in range(3)]
        assert [status(server, job).status_code for job in jobs] == [404, 200, 200]


def test_running_jobs_are_never_dropped_and_oversized_ones_fail():
    with scripted_server(runpod_max_jobs=1, runpod_max_mib=0.004) as server:
        assert (
            "MiB" in run(server, input={"prompt": "a", "max_tokens": 500, "stream": True})["error"]
        )
        server.engine.pause = 0.01
        job = run(server, "run", input=ENDLESS)
        assert server.post("/v2/any/run", input=ENDLESS).status_code == 429
        assert status(server, job).status_code == 200


@pytest.mark.parametrize("stream", [True, False])
def test_an_oversized_job_evicts_nobody(stream):
    with scripted_server(runpod_max_mib=0.02) as server:
        others = [run(server, input={"prompt": "a"}) for _ in range(5)]
        assert run(server, input=ENDLESS | {"stream": stream})["status"] == "FAILED"
        assert [status(server, job).json() for job in others] == others


def test_the_job_with_most_output_fails_and_the_byte_counts_hold():
    async def fill():
        store = Store(Settings(runpod_max_mib=100 / 2**20, runpod_max_jobs=2))
        large, small = store.open(), store.open()
        store.append(large, [b"a" * 95])
        store.append(small, [b"a" * 10])
        assert (large.final, small.final, store.running_bytes.total) == ("FAILED", None, 10)

        store.end(small, "CANCELLED")
        store.open(), store.open()
        assert small.id not in store.records
        store.append(small, [b"a chunk that was on its way"])
        assert (store.running_bytes.total, store.result_bytes.total) == (0, 0)

    asyncio.run(fill())


def test_a_client_that_leaves_runsync_cancels_its_job(scripted):
    scripted.engine.pause = 60
    with open_request(scripted, {"input": ENDLESS}, "/v2/any/runsync"):
        wait_for(lambda: scripted.engine.active)
    scripted.wait_until_idle()
    assert not scripted.app.state.runpod.expects_pollers


@pytest.mark.slow
def test_a_shutdown_waits_for_pollers_and_no_longer():
    command = [sys.executable, "-m", "tests.support.scripted", "0"]
    env = {"SCRIPTED_PAUSE": "0.02", "COMPLETIOND_SHUTDOWN_GRACE": "inf"}
    with run_process(command, env) as server:
        polled, streamed = (run(server, "run", input={"prompt": "a"}) for _ in range(2))
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.health() == "draining")
        server.wait_until_idle()
        for _ in range(2):  # The SDK asks again after the last chunks.
            time.sleep(0.3)  # Long enough for a server that is not waiting to leave.
            reply = server.http.get(f"/v2/any/stream/{streamed['id']}").json()
        assert (reply["status"], reply["stream"]) == ("COMPLETED", [])
        assert status(server, polled).json()["output"][0]["usage"]["output"] == 100
        assert server.process.wait(30) == 0


def test_a_result_that_nobody_polls_is_expected_only_if_it_ends_during_a_shutdown(monkeypatch):
    monkeypatch.setattr("completiond.dialects.runpod.store._NEXT_POLL", 0)

    async def expected(draining):
        store = Store(Settings())
        store.draining = draining
        store.end(store.open(), "COMPLETED")
        return store.expects_pollers

    assert [asyncio.run(expected(draining)) for draining in (False, True)] == [False, True]


def test_results_expire():
    with scripted_server(runpod_keep_seconds=0.05) as server:
        job = run(server, input={"prompt": "a"})
        wait_for(lambda: status(server, job).status_code == 404)
        assert server.app.state.runpod.result_bytes.total == 0


def test_null_is_not_given_and_a_stored_error_is_short(scripted):
    assert run(scripted, input={"prompt": "a", "openai_route": None})["status"] == "COMPLETED"
    long = "k" * 100_000
    assert len(run(scripted, input={long: 1, "sampling_params": {long: 2}})["error"]) == 1000
