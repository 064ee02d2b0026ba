"""Adapters' names, lifetimes and bounds, in every dialect, on a scripted engine."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from completiond import StartupError
from completiond.batch.files.paths import File
from completiond.batch.run import run_file
from completiond.batch.runner import Options
from completiond.batch.sending import targets
from completiond.service.adapters import registry
from completiond.settings import Settings
from tests.support.adapters import load, save_adapter
from tests.support.scripted_adapters import adapter_server
from tests.support.servers import wait_for
from tests.support.wire import open_request

ONE = {"prompt": "a", "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate("abc"):
        save_adapter(tiny_model, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def shared(tiny_model, folder):
    with adapter_server(tiny_model, adapters={"sql": str(folder / "a")}, aliases=["t"]) as server:
        yield server


@pytest.fixture
def server(tiny_model, folder):
    with adapter_server(tiny_model, adapter_dir=folder, max_adapters=1) as server:
        yield server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", ONE | {"model": "NAME"}),
        ("/v1/completions", ONE | {"model": "NAME", "echo": True, "logprobs": 1}),
        ("/v1/chat/completions", CHAT | {"model": "NAME"}),
        ("/v1/loglikelihood", {"continuations": "a", "model": "NAME"}),
        ("/completions", ONE | {"model": "NAME"}),
        ("/v1/engines/NAME/completions", ONE),
        ("/v1/engines/other/completions", ONE | {"model": "NAME"}),
        ("/mii/NAME", ONE),
        ("/v1/llm/completions-sync?model_endpoint_name=NAME", ONE),
        ("/v1/llm/completions-stream?model_endpoint_name=NAME", ONE),
        ("/v2/NAME/runsync", {"input": ONE}),
        ("/v2/other/runsync", {"input": ONE | {"model": "NAME"}}),
        ("/v2/NAME/run", {"input": {"openai_input": CHAT}}),
        ("/v2/NAME/openai/v1/completions", ONE),
        ("/v2/NAME/openai/v1/chat/completions", CHAT | {"model": "NAME"}),
        ("/v2/NAME/openai/v1/loglikelihood", {"continuations": "a"}),
    ],
)
def test_every_route_picks_the_adapter_or_the_base(shared, path, body):
    shared.service.model.scores.clear()
    for name in ("sql", "t"):
        shared.engine.used.clear()
        response = shared.http.post(
            path.replace("NAME", name), content=json.dumps(body).replace("NAME", name)
        )
        assert response.status_code == 200, response.text
        shared.wait_until_idle()
        assert set(shared.engine.used) == ({None} if name == "t" else shared.engine.adapters.keys())
        if '"model"' in response.text:
            assert f'"model":"{name.replace("t", "tiny")}"' in response.text


def test_a_path_and_a_body_that_disagree(shared):
    response = shared.post("/v1/engines/sql/completions", model="tiny", **ONE)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "model")


def test_models_and_the_tokenizer(shared, tiny_model, folder):
    listed = shared.http.get("/v1/models").json()["data"]
    assert [(each["id"], each["root"], each["parent"]) for each in listed] == [
        ("tiny", tiny_model, None),
        ("t", tiny_model, None),
        ("sql", str(folder / "a"), "tiny"),
    ]
    assert shared.http.get("/v1/models/sql").json() == listed[-1]
    assert shared.http.get("/v2/sql/openai/v1/models").json()["data"] == listed
    assert shared.post("/tokenize", model="sql", prompt="a").status_code == 200
    assert '"sql"' in shared.post(model="nope", **ONE).json()["error"]["message"]


def test_nothing_changes_without_adapter_dir(shared, folder):
    for route in ("load", "unload"):
        path = f"/v1/{route}_lora_adapter"
        response = shared.post(path, lora_name="sql", lora_path=str(folder / "b"))
        assert response.status_code == 400
        assert "`adapter_dir`" in response.text


def test_names(server):
    def refusal(route="load", **body):
        response = server.post(f"/v1/{route}_lora_adapter", lora_path="b", **body)
        return response.status_code, response.json()["error"]["message"]

    response = load(server, "<b>", "a", inplace=True)
    assert response.text == "Success: LoRA adapter '<b>' added successfully."
    assert response.headers["content-type"].startswith("text/plain")
    assert response.headers["x-ignored-parameters"] == "inplace"
    for (status, message), (expected, words) in (
        (refusal(lora_name="<b>"), (400, "`load_inplace`")),
        (refusal(lora_name="second"), (400, "`max_adapters`, 1")),
        (refusal(lora_name="tiny"), (400, "served model")),
        (refusal(lora_name=""), (400, "`lora_name` should")),
        (refusal("unload", lora_name="second"), (404, "no such adapter")),
    ):
        assert (status, words in message) == (expected, True), message
    (adapter,) = server.engine.adapters.values()
    assert server.post("/v1/unload_lora_adapter", lora_name="<b>").status_code == 200
    assert (server.engine.adapters, adapter.folder.exists()) == ({}, False)
    assert server.post(model="<b>", **ONE).status_code == 404


def test_replaced_weights_last_until_their_sequences_have_left_the_engine(server):
    load(server, "policy", "a")
    (old,) = server.engine.adapters.values()
    server.engine.pause = 1000
    with open_request(server, {"model": "policy", "n": 2, "stream": True} | ONE):
        wait_for(lambda: server.engine.active == 2)
        load(server, "policy", "b", load_inplace=True)
        assert (len(server.engine.adapters), old.folder.exists()) == (2, True)
        full = server.post(
            "/v1/load_lora_adapter", lora_name="policy", lora_path="c", load_inplace=True
        )
        assert (full.status_code, "still in use" in full.text) == (429, True)
    wait_for(lambda: not old.folder.exists())
    assert server.engine.active_at_removal == [0]
    load(server, "policy", "c", load_inplace=True)


def test_loads_take_turns_and_leave_the_server_free(server, monkeypatch):
    monkeypatch.setattr(registry, "MAX_CHANGES", 2)
    copies, inside, go = server.copies, [], threading.Event()
    add = copies.add
    monkeypatch.setattr(
        copies, "add", lambda path: (inside.append(path), go.wait(60), add(path))[2]
    )
    with ThreadPoolExecutor(2) as pool:
        loads = [pool.submit(load, server, "x", path, load_inplace=True) for path in "ab"]
        wait_for(lambda: inside and server.service.model.adapters._changes == 2)
        third = server.post("/v1/unload_lora_adapter", lora_name="x")
        server.complete(**ONE)
        seen = len(inside)
        go.set()
    assert (third.status_code, seen) == (429, 1)
    assert [each.result().status_code for each in loads] == [200, 200]
    assert len(server.engine.adapters) == 1


def test_an_adapter_that_the_engine_refuses(tiny_model, folder):
    with adapter_server(tiny_model, refuses=True, adapter_dir=folder) as server:
        response = server.post("/v1/load_lora_adapter", lora_name="x", lora_path="a")
        assert (response.status_code, server.engine.refused.folder.exists()) == (400, False)
        assert server.post(model="x", **ONE).status_code == 404
    with (
        pytest.raises(StartupError, match=r"Cannot load .*/a\. The adapter"),
        adapter_server(tiny_model, refuses=True, adapters={"x": str(folder / "a")}),
    ):
        pass


def test_run_mixes_adapters_but_not_an_adapters_versions(server, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(f"{json.dumps(ONE)}\n{json.dumps(ONE | {'model': 'x'})}\n")

    def run(model=None):
        target = targets.choose_target([server.url], Settings(**{"model": model} if model else {}))
        run_file(File.at(source), File.at(output), Options([target], 2))

    load(server, "x", "a")
    run()
    run()
    lines = map(json.loads, output.read_text().splitlines())
    assert sorted(line["response"]["body"]["model"] for line in lines) == ["tiny", "x"]
    with pytest.raises(StartupError, match="another model"):
        run("x")
    load(server, "x", "b", load_inplace=True)
    with pytest.raises(StartupError, match='another model, adapter or window as "x"'):
        run()


def test_a_paused_and_full_server_takes_prime_rls_next_policy(tiny_model, folder):
    settings = {"adapter_dir": folder, "training": True, "max_pending": 1}
    with adapter_server(tiny_model, **settings) as server, ThreadPoolExecutor(1) as pool:
        assert server.post("/load_lora_adapter", lora_name="x", lora_path="a").status_code == 200
        server.complete(**ONE, model="x")
        server.post("/pause")
        server.wait_until_idle()
        held = pool.submit(server.complete, **ONE, model="x")
        wait_for(lambda: server.service.admission.pending)
        try:
            statuses = [
                server.post("/load_lora_adapter", lora_name="x", lora_path="b").status_code,
                server.post("/v1/load_lora_adapter", lora_name="x", lora_path="c").status_code,
                server.post("/v1/unload_lora_adapter", lora_name="y").status_code,
            ]
        finally:
            server.post("/resume")
        held.result()
        assert (statuses, len(set(server.engine.used))) == ([200, 400, 404], 2)
