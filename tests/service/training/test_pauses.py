"""Who waits for whom during pauses and updates, on a scripted engine."""

import asyncio
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import run_process, wait_for
from tests.support.weights import GENERATE, ok
from tests.support.wire import events, open_request, refusal

SLOW = {"max_tokens": 40, "ignore_eos": True, "return_weight_versions": True}


@contextmanager
def training(**settings):
    engine = ScriptedEngine()
    engine.pause = 0.01
    with scripted_server(engine, training=True, **settings) as server, ThreadPoolExecutor() as pool:
        server.checking = threading.Event()
        server.checking.set()
        checks = SimpleNamespace(check=lambda place, _: server.checking.wait(20) and place)
        server.service.training._checkpoints = checks

        def start(**fields):
            """A request, once the server has it in hand."""
            pending = server.service.admission.pending
            reply = pool.submit(server.post, **{"prompt": "a"} | fields)
            wait_for(lambda: server.service.admission.pending > pending)
            return reply

        server.start, server.pool = start, pool
        yield server


def versions(reply):
    return [span["version"] for span in ok(reply.result())["choices"][0]["weight_versions"]]


@pytest.mark.parametrize("path", ["/pause", "/update_weights", "/reset_prefix_cache"])
def test_without_the_setting_a_route_names_it(scripted, path):
    assert "`training`" in refusal(scripted.post(path), 404)["message"]
    assert ok(scripted.http.get("/version"))["version"] == "0.36.0"


def test_server_info_needs_the_key_and_holds_no_secret():
    with training(key="sesame", engine_args={"hf_token": "hush"}) as server:
        reply = server.http.get("/server_info?config_format=json")
        assert ok(reply)["vllm_config"]["model_config"]["dtype"] == "torch.float32"
        assert [word for word in ("sesame", "hush") if word in reply.text] == []
        assert server.http.post("/pause", headers={"Authorization": ""}).status_code == 401
        assert server.post("/collective_rpc").status_code == 404
        assert refusal(server.post("/pause?mode=later"))["param"] == "mode"


def test_an_update_lets_requests_finish_and_holds_new_ones():
    with training() as server:
        with server.engine.held():
            early = server.start(**SLOW)
            wait_for(lambda: server.engine.active)
            updating = server.pool.submit(server.post, "/update_weights", weight_dir="a")
            wait_for(lambda: not server.service.training._open.is_set())
            late = server.start(**SLOW)
        assert (versions(early), versions(late)) == (["default"], ["1"])
        ok(updating.result())
        assert len({ok(each.result())["system_fingerprint"] for each in (early, late)}) == 2


def test_a_full_server_still_resumes():
    with training(max_pending=1) as server:
        ok(server.post("/pause?mode=wait"))
        held = server.start()
        refusal(server.post(prompt="a"), 429)
        assert not server.engine.generated
        ok(server.post("/resume"))
        ok(held.result())


def test_a_second_update_is_refused():
    with training() as server:
        server.checking.clear()
        first = server.pool.submit(server.post, "/update_weights", weight_dir="a")
        wait_for(lambda: server.service.training._updating)
        refusal(server.post("/update_weights", weight_dir="b"), 409)
        refusal(server.post("/start_weight_update"), 409)
        server.complete("a")
        server.checking.set()
        ok(first.result())
        assert server.engine.control.loaded == ["a"]


@pytest.mark.parametrize("calls", [["/pause?mode=keep"], ["/pause", "/start_weight_update"]])
def test_the_old_weights_serve_on_if_the_trainer_dies(calls):
    with training(pause_timeout=0.5) as server:
        for path in calls:
            ok(server.post(path))
        assert versions(server.start(**SLOW)) == ["default"]
        assert ok(server.http.get("/is_paused")) == {"is_paused": False}
        refusal(server.post("/finish_weight_update"), 409)


def test_refused_calls_do_not_prolong_a_dead_trainers_hold():
    with training(pause_timeout=0.5) as server:
        ok(server.post("/start_weight_update"))
        wait_for(lambda: server.post("/resume").status_code == 200)
        assert versions(server.start(**SLOW)) == ["default"]


def test_a_trainer_that_dies_in_a_transfer_stops_the_server():
    with training(pause_timeout=0.5) as server:
        ok(server.post("/start_weight_update"))
        ok(server.post("/update_weights", update_info={}))
        wait_for(lambda: server.health() == "dead")
        assert not server.service.training._open.is_set()


def test_requests_that_outlast_the_timeout_keep_their_weights():
    with training(pause_timeout=0.1) as server:
        with server.engine.held():
            long = server.start(**SLOW)
            wait_for(lambda: server.engine.active)
            refused = server.post("/update_weights", weight_dir="a")
        assert "Nothing has changed" in refusal(refused, 503)["message"]
        assert versions(long) == versions(server.start(**SLOW)) == ["default"]


def test_an_abort_fails_a_score_and_ends_a_choice():
    with training() as server:
        server.engine.pause = 0.3
        server.engine.score = lambda _: asyncio.sleep(30)
        scoring = server.start(prompt=["a b", "c d", "e f"], echo=True, logprobs=0, max_tokens=9)
        writing = server.start(**SLOW, banned_strings=["zzz"])
        ranking = server.start(**SLOW, best_of=2)
        body = {"prompt": "a", "max_new_tokens": 40}
        unmarked = server.pool.submit(server.post, "/v1/llm/completions-sync", **body)
        wait_for(lambda: len(server.service.model.jobs) == 4)
        ok(server.post("/pause?mode=abort"))
        assert [each.result().status_code for each in (scoring, ranking, unmarked)] == [503] * 3
        assert ok(writing.result())["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize(
    ("path", "body"),
    [("/pause?mode=abort", {}), ("/pause?mode=wait", {}), ("/update_weights", {"weight_dir": "a"})],
)
def test_a_trainer_waits_for_no_reader(path, body):
    unread = {"prompt": "information " * 1000, "echo": True, "n": 1500, "max_tokens": 1}
    with training(pause_timeout=20) as server, open_request(server, unread | {"stream": True}):
        jobs = server.service.model.jobs
        wait_for(lambda: any(len(job._outbox) >= 1024 for job in list(jobs.values())))
        ok(server.post(path, **body))
        ok(server.post("/resume"))
        assert server.choice("a", max_tokens=1)["finish_reason"] == "length"


def test_an_abort_waits_for_no_earlier_pause():
    with training() as server:
        endless = server.start(**SLOW | {"max_tokens": 2000})
        wait_for(lambda: server.engine.active)
        waiting = server.pool.submit(server.post, "/pause?mode=wait")
        wait_for(lambda: not server.service.training._open.is_set())
        ok(server.post("/pause?mode=abort"))
        ok(waiting.result())
        assert ok(endless.result())["choices"][0]["finish_reason"] == "abort"


def test_a_reply_that_spans_an_update_says_so_unasked():
    with training() as server:
        fields = {"prompt": "a", "max_tokens": 80}
        assert server.choice("a", max_tokens=1)["weight_versions"] is None
        with server.engine.held():
            whole, streamed = server.start(**fields), server.start(**fields, stream=True)
            mii, llm_engine = (
                server.pool.submit(server.post, path, **fields)
                for path in ("/mii/a", "/v1/llm/completions-sync")
            )
            wait_for(lambda: server.engine.active == 4)
            wait_for(lambda: all(job.first_output for job in server.service.model.jobs.values()))
            ok(server.post("/pause?mode=keep"))
            ok(server.post("/update_weights", weight_dir="a"))
            ok(server.post("/resume"))
        for choice in (
            ok(whole.result())["choices"][0],
            events(streamed.result())[-2]["choices"][0],
            ok(mii.result())[0],
            ok(llm_engine.result())["output"],
        ):
            last = choice["weight_versions"][-1]
            assert (last["version"], last["end"]) == ("1", 80)


def test_a_score_finishes_before_a_freeze():
    with training() as server:
        first = server.service.model.fingerprint
        with server.engine.held():
            scoring = server.start(prompt="a b c", echo=True, logprobs=0, **SLOW)
            wait_for(lambda: server.service.model.scores._pending)
            pausing = server.pool.submit(server.post, "/pause?mode=keep")
            wait_for(lambda: not server.service.training._open.is_set())
            assert not wait([pausing], timeout=0.3).done
        ok(pausing.result())
        ok(server.post("/update_weights", weight_dir="a"))
        ok(server.post("/resume"))
        assert ok(scoring.result())["system_fingerprint"] == first


def test_a_score_under_way_across_a_change_is_neither_given_nor_stored(monkeypatch):
    monkeypatch.setattr("completiond.service.training.pauses._SCORING_GRACE", 0)
    with training() as server:
        score, frozen = server.engine.score, asyncio.Event()

        async def waiting(request):
            await frozen.wait()
            return await score(request)

        async def resume():
            frozen.set()

        server.engine.score, server.engine.control.resume = waiting, resume
        scoring = server.start(prompt="a b c", echo=True, logprobs=0, max_tokens=0)
        wait_for(lambda: server.service.model.scores._pending)
        for path, body in [
            ("/pause?mode=keep&clear_cache=0", {}),
            ("/update_weights", {"weight_dir": "a"}),
        ]:
            ok(server.post(path, **body))
        ok(server.post("/resume"))
        assert refusal(scoring.result(), 503)["code"] == "aborted"
        assert server.metric("completiond_score_cache_bytes") == 0


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({}, "`weight_dir`"),
        ({"weight_dir": "a", "update_info": {}}, "`weight_dir`"),
        ({"weights_dir": "a"}, "weights_dir"),
        ({"update_info": [{"ipc_handles_pickled": "gAQ="}]}, "Pickled"),
    ],
)
def test_a_bad_update_names_its_cause(body, named):
    with training() as server:
        assert named in refusal(server.post("/update_weights", **body))["message"]


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"token_ids": []}, "`token_ids`"),
        ({"token_ids": [10**6]}, "`token_ids`"),
        ({"features": {"mm_hashes": {}}}, "`features`"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "`kv_transfer_params`"),
        ({"sampling_params": {"prompt_logprob_start": 1}}, "needs `prompt_logprobs`"),
        ({"sampling_params": {"echo": True}}, "`sampling_params.echo`"),
        ({"sampling_params": {"top_p": 2}}, "`top_p`"),
        ({"sampling_params": {"prompt_logprob_start": 3}}, "`prompt_logprob_start`"),
        ({"sampling_params": {"prompt_logprob_token_ids": [[1]]}}, "which makes 2; got 1"),
        ({"sampling_params": {"prompt_logprob_token_ids": [[1], [-2]]}}, "got -2"),
        ({"sampling_params": {"prompt_logprob_token_ids": [[1] * 21, []]}}, "`max_logprobs`"),
        ({"sampling_params": {"prompt_logprobs": 1}, "stream": True}, "`stream`"),
    ],
)
def test_a_bad_rollout_names_its_cause(scripted, body, named):
    reply = scripted.post(GENERATE, **{"token_ids": [1, 2, 3], "sampling_params": {}} | body)
    assert named in refusal(reply)["message"]


@pytest.mark.parametrize("name", ["truncate_prompt_tokens", "truncation_length", "num_ctx"])
def test_no_truncation_moves_the_rows_of_a_prompts_scores(name):
    ids = list(range(100, 140))
    params = {"prompt_logprobs": 0, "prompt_logprob_start": 10, "max_tokens": 1}
    with scripted_server(defaults={name: 21}) as server:
        sent = server.post(GENERATE, token_ids=ids, sampling_params=params | {name: 21})
        assert refusal(sent)["param"] == name
        rows = ok(server.post(GENERATE, token_ids=ids, sampling_params=params))["prompt_logprobs"]
        assert [int(*row) for row in rows[11:]] == ids[11:]
        echoed = server.choice(ids, echo=True, logprobs=0, max_tokens=0)
        assert len(echoed["logprobs"]["tokens"]) == 40
        assert server.complete(ids, max_tokens=1)["usage"]["prompt_tokens"] <= 21


def test_named_ids_have_no_rank(scripted):
    params = {"max_tokens": 1, "logprobs": 2, "logprob_token_ids": [7, 8]}
    (choice,) = ok(scripted.post(GENERATE, token_ids=[1], sampling_params=params))["choices"]
    assert {each["rank"] for each in choice["logprobs"]["content"][0]["top_logprobs"]} == {None}


@pytest.mark.slow
def test_sigterm_ends_a_pause_and_then_the_process():
    command = [sys.executable, "-m", "tests.support.scripted", "0"]
    with (
        run_process(command, {"COMPLETIOND_TRAINING": "1"}) as server,
        ThreadPoolExecutor() as pool,
    ):
        ok(server.post("/pause?mode=keep"))
        held = pool.submit(server.post, prompt="a")
        wait_for(lambda: server.metric("completiond_pending_requests"))
        server.process.send_signal(signal.SIGTERM)
        ok(held.result())
        assert server.process.wait(20) == 0
