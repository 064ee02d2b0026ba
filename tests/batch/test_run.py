"""`completiond run`, against a scripted server unless a test needs a model."""

import json
import os
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import httpx
import pytest
from typer.testing import CliRunner

from completiond import StartupError, cli
from completiond.batch.files.output import Output
from completiond.batch.files.paths import File
from completiond.batch.run import run_file
from completiond.batch.runner import Options
from completiond.batch.sending import fleet, targets
from completiond.settings import Settings
from tests.support.reference import reference
from tests.support.scripted import ScriptedEngine, scripted_server
from tests.support.servers import (
    COMMAND,
    FORKED,
    ROOT,
    VLLM_ARGS,
    engine_flags,
    started,
    wait_for,
)
from tests.support.wire import assert_close

SAMPLES = ROOT / "tests/batch/samples"
LINES = [{"prompt": f"line {number} é", "seed": number, "max_tokens": 2} for number in range(6)]


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_through(connect, source, output, concurrency):
    target = targets.Target(lambda: nullcontext([connect]))
    run_file(File.at(source), File.at(output), Options([target], concurrency))


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(jsonl(LINES))
    return path


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(source, output):
    def ran(server, concurrency=4, flags=(), **settings):
        target = targets.choose_target([server.url], Settings(**settings))
        run_file(File.at(source), File.at(output), Options([target], concurrency, **dict(flags)))
        return {line["custom_id"]: line for line in read(output)}

    return ran


@pytest.mark.slow
def test_each_kind_of_line_on_a_model_of_its_own(engine, tiny_model, source, output):
    chat = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 2}
    batch_line = {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": chat}
    scoring = {"context": [1, 300], "continuations": [310, 320]}
    source.write_text(jsonl([LINES[0], chat, scoring, batch_line]))
    flags = ["--engine", engine, "--dtype", "float32"]
    flags += engine_flags(VLLM_ARGS if engine == "vllm" else {})
    program = [*FORKED, "completiond"] if engine == "vllm" else COMMAND
    command = [*program, "run", source, tiny_model, "-o", output, *flags]
    with started(command) as (process, log):
        assert process.wait(600) == 0
        assert "4/4" in log.read_text()
    bodies = {line["custom_id"]: line["response"]["body"] for line in read(output)}
    assert {name: body["object"] for name, body in bodies.items()} == {
        "1": "text_completion",
        "2": "chat.completion",
        "3": "loglikelihood",
        "c": "chat.completion",
    }
    expected = sum(reference(tiny_model).scores([1, 300, 310, 320])[1:])
    assert_close(bodies["3"]["data"][0]["logprob"], expected)


def test_a_bad_line_gets_an_error_line_and_the_rest_go_on(scripted, source, run):
    bad = {
        b'{"prompt": "a",}': "Line 1 is not valid JSON",
        b'{"prompt": "caf\xe9"}': "UTF-8",
        b"[1]": "JSON object",
        b'{"prompt": "a", "max_tokens": 9000}': "maximum context length",
        b'{"prompt": "a", "stream": true}': "`stream`",
        b'{"url": "/v1/embeddings", "body": {}}': "/v1/embeddings",
        b'{"body": {"prompt": "a"}, "seed": 1}': '"seed" outside `body`',
        b'{"prompt": "a", "completion": "b"}': "`context` and `continuations`",
        b'{"prompt": "a", "seed": NaN}': "has NaN at column 25",
        b'[{"prompt": "a"}]': "JSON array",
        b'{"text": "a"}': "`prompt` is required",
    }
    source.write_bytes(b"\n".join([*bad, b"", b'{"prompt": "a", "custom_id": 7}']))
    results = run(scripted)
    assert (results.pop(7)["error"], len(results)) == (None, len(bad))
    for number, words in enumerate(bad.values(), 1):
        assert words in results[str(number)]["error"]["message"]
    assert (results["1"]["response"], results["4"]["response"]["status_code"]) == (None, 400)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_file_saved_another_way_is_the_same_input(
    scripted, source, output, run, encoding, newline
):
    first = run(scripted)
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:3]))
    source.write_text(jsonl(LINES), encoding, newline=newline)
    for name, line in run(scripted).items():
        assert line["response"]["body"]["choices"] == first[name]["response"]["body"]["choices"]
    assert len(read(output)) == len(LINES)


def test_lines_with_a_prefix_in_common_are_sent_together(scripted, source, run):
    prompts = [[first, 5, last] for last in (7, 8, 9) for first in (100, 200)]
    source.write_text(jsonl({"prompt": prompt, "max_tokens": 1} for prompt in prompts))
    run(scripted, concurrency=1)
    assert [ids for ids, _ in scripted.engine.generated] == sorted(prompts)
    assert sorted(path.name for path in source.parent.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_an_output_cut_at_any_place_is_finished(scripted, output, run):
    run(scripted)
    whole = output.read_bytes()
    line = whole.index(b"\n")
    for size in (0, 3, 30, line, line + 1, line + 5, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:size])
        run(scripted)
        assert sorted(line["custom_id"] for line in read(output)) == list("123456")
        assert output.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


@pytest.mark.slow
def test_killed_again_and_again_it_writes_every_line_once(scripted, source, output):
    source.write_text(jsonl({"prompt": [5, number], "max_tokens": 1} for number in range(300)))
    scripted.engine.pause = 0.05
    command = [*COMMAND, "run", source, "-o", output, "--url", scripted.url, "--concurrency", "8"]
    for done, how in ((20, signal.SIGKILL), (80, signal.SIGINT)):
        with started(command) as (process, log):
            wait_for(lambda n=done: output.exists() and output.read_bytes().count(b"\n") > n, 60)
            process.send_signal(how)
            assert process.wait(30) != 0
            assert "Traceback" not in log.read_text()
    assert output.read_bytes().count(b"\n") < 300
    scripted.engine.pause = 0
    subprocess.run(command, check=True, timeout=120)
    assert sorted(int(line["custom_id"]) for line in read(output)) == list(range(1, 301))


def test_it_refuses_to_mix_runs(scripted, source, output, run):
    run(scripted)
    kept = output.read_bytes()
    other = ScriptedEngine()
    other.info = replace(other.info, build="another")
    for engine in (other, ScriptedEngine(window=64)):
        with scripted_server(engine) as server, pytest.raises(StartupError, match="another model"):
            run(server)
    output.write_bytes(kept.splitlines(keepends=True)[0])
    with scripted_server(other) as server:
        assert len(run(server, flags={"any_fingerprint": True})) == len(LINES)
    output.write_bytes(kept)
    with pytest.raises(StartupError, match="does not serve other/model"):
        run(scripted, model="other/model")
    with Output(output), pytest.raises(StartupError, match="Another run"):
        run(scripted)
    source.write_text(jsonl(LINES[::-1]))
    with pytest.raises(StartupError, match="another input"):
        run(scripted)
    assert output.read_bytes() == kept
    for foreign in (b"notes", b'{"id": "other"}\n'):
        output.write_bytes(foreign)
        with pytest.raises(StartupError, match="not written by"):
            run(scripted)
        assert output.read_bytes() == foreign


@pytest.mark.parametrize("content", ["", json.dumps(LINES, indent=2), "prompt,seed\na,1"])
def test_a_file_with_no_request_is_refused_whole(scripted, source, output, run, content):
    source.write_text(content)
    with pytest.raises(StartupError, match="one JSON object a line"):
        run(scripted)
    assert not output.exists()


def test_a_line_that_a_trainer_aborts_is_sent_again(source, run):
    source.write_text('{"custom_id": "a", "prompt": "a", "max_tokens": 40, "ignore_eos": true}')
    with scripted_server(training=True) as server, ThreadPoolExecutor() as pool:
        server.engine.pause = 0.02
        running = pool.submit(run, server)
        wait_for(lambda: server.engine.active)
        assert [server.post(path).status_code for path in ("/pause", "/resume")] == [200, 200]
        body = running.result()["a"]["response"]["body"]
    assert body["usage"]["completion_tokens"] == 40


def test_it_backs_off_when_the_server_is_full(run):
    with scripted_server(max_pending=1, key="k") as server:
        server.engine.pause = 0.02
        with pytest.raises(StartupError, match="--api-key"):
            run(server)
        results = run(server, api_key=["k"])
        assert server.metric('completiond_requests_total{route="/v1/completions",status="429"') > 0
    assert [line["error"] for line in results.values()] == [None] * len(LINES)


def test_a_server_that_stays_away_ends_the_run_and_fails_no_line(
    scripted, output, run, monkeypatch
):
    monkeypatch.setattr(fleet, "PATIENCE", 0.2)
    scripted.engine.dead = True
    with pytest.raises(StartupError, match="Run again"):
        run(scripted)
    assert read(output) == []


def test_a_frozen_server_ends_the_run_but_a_slow_one_does_not(scripted, output, run, monkeypatch):
    monkeypatch.setattr(fleet, "PATIENCE", 1)
    scripted.engine.pause, scripted.engine.stalled_for = 0.8, 1000
    with pytest.raises(StartupError, match="not healthy"):
        run(scripted, concurrency=6)
    scripted.engine.stalled_for = 0
    assert len(run(scripted, concurrency=6)) == len(LINES)


def test_a_500_is_tried_again_and_a_proxys_error_fails_its_line_only(scripted, source, output):
    replies = {
        b"line 0": [httpx.Response(500, json={"error": "upstream"})],
        b"line 1": [httpx.Response(500, json={"error": "upstream"}) for _ in range(3)],
        b"line 2": [httpx.Response(413, json={"message": "Too large"})],
    }

    def proxy(request):
        if waiting := replies.get(request.content[11:17]):
            return waiting.pop()
        reply = scripted.http.request(request.method, request.url.path, content=request.content)
        return httpx.Response(reply.status_code, content=reply.content)

    def connect():
        return httpx.AsyncClient(transport=httpx.MockTransport(proxy), base_url=scripted.url)

    run_through(connect, source, output, 2)
    errors = {line["custom_id"]: line["error"]["message"] for line in read(output) if line["error"]}
    assert errors == {"2": '{"error":"upstream"}', "3": '{"message":"Too large"}'}


def test_a_line_with_a_value_that_json_lacks_keeps_its_id(scripted, source, run):
    lines = [{"custom_id": "a", "prompt": "\ud83d"}, {"custom_id": "b", "seed": float("nan")}]
    source.write_text("\n".join(map(json.dumps, [*lines, LINES[0]])))
    failed = {name: bool(line["error"]) for name, line in run(scripted).items()}
    assert failed == {"a": True, "b": True, "3": False}


def test_each_distinct_warning_is_printed_once(scripted, source, run, capsys):
    source.write_text(jsonl(line | {name: 0} for line in LINES for name in ("temprature", "sed")))
    run(scripted)
    told = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert sorted("temprature" in line for line in told) == [False, True]


def test_a_null_is_no_field(scripted, source, run):
    columns = dict.fromkeys(("prompt", "messages", "context", "continuations", "body", "url"))
    rows = [{"context": "a", "continuations": " b"}, {"prompt": "a"}, {"seed": 1}]
    source.write_text(jsonl(columns | row for row in rows))
    replies = [line["response"] for _, line in sorted(run(scripted).items())]
    kinds = [reply["body"]["object"] for reply in replies]
    assert kinds == ["loglikelihood", "text_completion", "text_completion"]
    assert len({reply["request_id"] for reply in replies} - {None}) == 3


@pytest.mark.parametrize(
    ("changed", "words"),
    [
        ({"window": 2}, "window"),
        *[(aliases, 'no longer answers for "tuned"') for aliases in ({}, {"aliases": ["*"]})],
    ],
)
def test_a_server_that_comes_back_changed_stops_the_run_and_fails_no_line(
    source, output, run, changed, words
):
    source.write_text(jsonl(line | {"model": "tuned"} for line in LINES))
    engine = ScriptedEngine(changed.get("window", 8192))
    name = "tuned" if "window" in changed else "base"
    with (
        scripted_server(served_name="tuned") as before,
        scripted_server(engine, served_name=name, aliases=changed.get("aliases", [])) as after,
    ):

        def proxy(request):
            server = after if len(read(output)) >= 2 else before
            reply = server.http.request(request.method, request.url.path, content=request.content)
            return httpx.Response(reply.status_code, content=reply.content)

        def connect():
            return httpx.AsyncClient(transport=httpx.MockTransport(proxy), base_url=before.url)

        with pytest.raises(StartupError, match=words):
            run_through(connect, source, output, 1)
        assert len(read(output)) == 2
        assert [line["error"] for line in run(before).values()] == [None] * len(LINES)


def test_failed_lines_can_be_done_again_and_a_run_of_nothing_else_fails(scripted, source, output):
    def exit_status(*flags):
        arguments = ["run", str(source), "-o", str(output), "--url", scripted.url, *flags]
        return CliRunner().invoke(cli.app, arguments).exit_code

    source.write_text(jsonl(line | {"model": "later"} for line in LINES))
    assert exit_status() == 1
    scripted.service.model.validator.names.append("later")
    assert (exit_status(), exit_status("--retry-errors")) == (1, 0)
    assert [line["error"] for line in read(output)] == [None] * len(LINES)


def test_a_full_disk_is_one_line_and_the_next_run_finishes(scripted, output, run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        with pytest.raises(StartupError, match=r"Cannot write .*: File too large"):
            run(scripted)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(run(scripted)) == len(LINES)


def test_a_pipe_is_read_whole(scripted, source, run):
    source.unlink()
    os.mkfifo(source)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(source.write_text, jsonl(LINES))
        assert len(run(scripted)) == len(LINES)


def test_the_first_format_still_resumes(scripted, source, output, run):
    source.write_bytes((SAMPLES / "in.jsonl").read_bytes())
    stored = (SAMPLES / "out-1.jsonl").read_bytes()
    output.write_bytes(stored)
    scripted.service.model.fingerprint = read(output)[-1]["response"]["body"]["system_fingerprint"]
    assert len(run(scripted)) == 4
    assert (output.read_bytes(), scripted.engine.generated) == (stored, [])


@pytest.mark.slow
def test_memory_does_not_grow_with_the_lines(scripted, source, output):
    peaks = []
    for size in (20_000, 200_000):
        with source.open("w") as file:
            for number in range(1000):
                file.write(json.dumps({"prompt": f"{number} " + "x" * size, "n": 0}) + "\n")
        output.unlink(missing_ok=True)
        command = [*COMMAND, "run", source, "-o", output, "--url", scripted.url]
        with started(command) as (process, _):
            peaks.append(os.wait4(process.pid, 0)[2].ru_maxrss / 1024)
        assert len(read(output)) == 1000
    assert peaks[1] < peaks[0] + 60, "the larger input has 180 MiB more"
