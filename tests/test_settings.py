import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from completiond import StartupError, cli
from completiond.check import report
from completiond.server import process
from completiond.service.loading import start as loading
from completiond.service.loading.vllm_options import adapter_options, adopt_arguments, vllm_options
from completiond.settings import Settings, load_settings
from tests.support.servers import COMMAND

TOML = """port = 9001
strict = true
engine = "vllm"
[engine_args]
max_num_seqs = 4
enforce_eager = true
"""


@pytest.fixture
def from_file(tmp_path):
    def load(content, **flags):
        path = tmp_path / "settings.toml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_settings(flags, path)

    return load


def test_flags_beat_variables_which_beat_the_file(from_file, monkeypatch):
    monkeypatch.setenv("COMPLETIOND_PORT", "9002")
    monkeypatch.setenv("COMPLETIOND_ENGINE", "embedded")
    monkeypatch.setenv("COMPLETIOND_API_KEY", "a, b")
    monkeypatch.setenv("COMPLETIOND_ENGINE_ARGS", '{"seed": 1, "max_num_seqs": 5}')
    settings = from_file(TOML, port=9003, engine_args={"max-num-seqs": "6", "revision": "1e5"})
    assert (settings.port, settings.engine, settings.strict) == (9003, "embedded", True)
    assert [key.get_secret_value() for key in settings.api_key] == ["a", "b"]
    assert settings.engine_args == {
        "max_num_seqs": 6,
        "enforce_eager": True,
        "seed": 1,
        "revision": "1e5",
    }


@pytest.mark.parametrize(
    "content",
    [
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.replace("\n", "\r\n"),
        TOML.replace("port", "Port").replace("vllm", "vLLM").replace("engine_args", "ENGINE-ARGS"),
        TOML.replace("9001", '"9001"').replace("true", '"True"').replace("4", '" 4 "'),
        'dtype = ""\nmax_model_len = " "\n' + TOML,
    ],
)
def test_files_as_people_save_them(from_file, content):
    assert from_file(content) == from_file(TOML)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("prot = 1", 'Unknown setting "prot" in .*settings.toml. Did you mean `port`'),
        ("disbled_dialects = []", "Did you mean `disabled_dialects`"),
        ("enabled_dialects = []", r"toml\.$"),
        ("dialects = []", r"toml\.$"),
        ("\nport =", "line 2"),
        ('port = "many"', "`port` should be a valid integer.*many"),
        ("port = 1\nPORT = 2", "twice"),
        ('disabled_dialects = ["runpd"]', "runpod"),
        ("api_key = {secret = 1}", "^(?!.*secret).*`api_key`"),
        ('model = "café"'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_mistakes_are_named(from_file, content, words):
    with pytest.raises(StartupError, match=words):
        from_file(content)


def test_a_key_in_the_file_is_never_split(from_file):
    settings = from_file('API-Key = "x,secret"\naliases = "a, b"')
    assert [key.get_secret_value() for key in settings.api_key] == ["x,secret"]
    assert settings.aliases == ["a", "b"]


NUMBERS = {
    name: field.annotation
    for name, field in Settings.model_fields.items()
    if field.annotation in (int, float, int | None)
}


@pytest.mark.parametrize("name", NUMBERS)
def test_inf_is_no_limit_or_is_refused_as_nan_is(from_file, name):
    refused = ["nan", "-inf", "inf"]
    if NUMBERS[name] is float and name != "score_cache_mib":
        assert getattr(from_file(f"{name} = {refused.pop()}"), name) == float("inf")
    for value in refused:
        for written in (value, f'"{value}"'):
            with pytest.raises(StartupError, match=f"`{name}` should"):
                from_file(f"{name} = {written}")


def test_kubernetes_service_links_are_not_settings(monkeypatch):
    monkeypatch.setenv("COMPLETIOND_PORT", "tcp://127.0.0.1:8000")
    monkeypatch.setenv("COMPLETIOND_SERVICE_HOST", "127.0.0.1")
    assert load_settings({}).port == 8000


def last_words(*flags, **env):
    command = [*COMMAND, "serve", "--port", "0", *flags]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | env, timeout=120
    )
    problems = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert (result.returncode, len(problems)) == (1, 1), result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        ([], {"COMPLETIOND_MODLE": "x"}, "Did you mean `model`?"),
        (["--config", "missing.toml"], {}, "Cannot read missing.toml"),
        (["--engine-arg", "eager"], {}, "KEY=VALUE"),
        (["--api-key", ""], {}, "`api_key` is empty"),
        (["--host", "0.0.0.0"], {}, "--allow-anonymous"),
        ([], {"COMPLETIOND_CHAT_TEMPLATE": "missing.jinja"}, "Cannot read missing.jinja"),
        (["--model", "./no/such/folder"], {}, "is not a folder"),
    ],
)
@pytest.mark.slow
def test_a_server_that_cannot_start_says_why_in_one_line(flags, env, words):
    assert words in last_words(*flags, **env)


def test_the_port_is_checked_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        output = last_words("--port", str(taken.getsockname()[1]))
    assert "is in use" in output
    assert "Loading" not in output


@pytest.mark.parametrize(
    ("code", "words"), [("GatedRepo", "is gated"), ("RepoNotFound", "was not found")]
)
@pytest.mark.slow
def test_gated_and_missing_models(tmp_path, code, words):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        output = last_words("--model", "someone/model", **env)
        hub.shutdown()
    assert words in output


def test_version():
    assert subprocess.check_output([*COMMAND, "--version"], text=True).startswith("completiond 0.")


def test_every_setting_is_a_flag(monkeypatch):
    served = []
    monkeypatch.setattr(process, "serve", lambda settings: served.append(settings) or 0)
    flags = ["some/model", "--strict", "--no-draw-seeds", "--max-prompts", "7", "--api-key", "a,b"]
    flags += ["--cors-origins", "a,b", "--cors-origins", "c", "--engine-arg", "seed=1"]
    assert CliRunner().invoke(cli.app, ["serve", *flags]).exit_code == 0
    assert served == [
        Settings(
            model="some/model",
            strict=True,
            draw_seeds=False,
            max_prompts=7,
            api_key=["a,b"],
            cors_origins=["a", "b", "c"],
            engine_args={"seed": 1},
        )
    ]
    listed = CliRunner().invoke(cli.app, ["serve", "--help"]).output
    names = Settings.model_fields.keys() - {"engine_args"}
    assert [name for name in names if f"--{name.replace('_', '-')} " not in listed] == []


def test_engine_arguments_from_text():
    texts = {"a": "7", "b": "True", "c": '"7"', "d": "1.10", "e": '{"x": 1.5}', "f": "auto"}
    typed = {"a": 7, "b": True, "c": "7", "d": "1.10", "e": {"x": 1.5}, "f": "auto"}
    assert load_settings({"engine_args": texts}).engine_args == typed


def test_adapters_from_a_file_a_variable_and_flags(from_file, monkeypatch):
    served, both = [], {"SQL-1": "./a=b", "poems": "someone/poems"}
    assert from_file('[adapters]\nSQL-1 = "./a=b"\npoems = "someone/poems"').adapters == both
    monkeypatch.setattr(process, "serve", lambda settings: served.append(settings.adapters) or 0)
    flags = ["--adapters", "SQL-1=./a=b", "--adapters", "poems=someone/poems"]
    CliRunner().invoke(cli.app, ["serve", *flags])
    CliRunner().invoke(cli.app, ["serve", "--adapters", json.dumps(both)])
    CliRunner().invoke(cli.app, "serve", env={"COMPLETIOND_ADAPTERS": ", ".join(flags[1::2])})
    assert served == [both] * 3
    for wrong in ("./a", "=a", "a=b,a=c"):
        with pytest.raises(StartupError, match="`adapters` should be NAME=PATH"):
            load_settings({"adapters": wrong})


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"max_logprobs": 20, "logprobs_mode": "raw_logprobs", "enable_lora": None}),
        ({"max_logprobs": 0}, {"max_logprobs": 3}),
        ({"max_logprobs": -1}, {"max_logprobs": -1}),
        ({"logprobs_mode": "processed_logprobs"}, {"logprobs_mode": "processed_logprobs"}),
        ({"max_logprobs": 5, "engine_args": {"max_logprobs": 9}}, {"max_logprobs": 9}),
        ({"adapters": "a=b"}, {"enable_lora": True}),
        ({}, {"language_model_only": True}),
        ({}, {"gpu_memory_utilization": None}),
        ({"training": True}, {"gpu_memory_utilization": 0.9}),
        (
            {"training": True, "engine_args": {"kv_cache_memory_bytes": 9}},
            {"gpu_memory_utilization": None},
        ),
    ],
)
def test_settings_that_reach_vllm(given, expected):
    options = vllm_options(load_settings(given))
    assert {name: options.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("given", "resident", "slots", "kept"),
    [
        ({"adapters": "a=b"}, False, 1, 2),
        ({"adapter_dir": "a", "max_adapters": 10}, False, 4, 20),
        ({"adapters": "a=b", "engine_args": {"max_loras": 9}}, False, 9, 9),
        ({"adapter_dir": "a", "engine_args": {"max_cpu_loras": 2}}, False, 2, 2),
        ({"adapters": "a=b,c=d"}, True, 2, 2),
        ({"adapters": "a=b", "adapter_dir": "a"}, True, 5, 5),
        ({"adapter_dir": "a", "engine_args": {"max_loras": 9}}, True, 9, 9),
    ],
)
def test_vllms_slots_for_adapters(given, resident, slots, kept):
    options = adapter_options(load_settings(given), ["a.q_proj"], 8, resident=resident)
    assert (options["max_loras"], options["max_cpu_loras"]) == (slots, kept)


def test_vllm_wraps_the_given_layers_at_the_next_rank_and_never_the_output_layer():
    def wrapped(rank, **arguments):
        settings = load_settings({"adapter_dir": "a", "engine_args": arguments})
        layers = ["layers.0.q_proj", "layers.1.q_proj", "layers.1.mlp.up_proj"]
        options = adapter_options(settings, layers, rank, resident=False)
        return options["lora_target_modules"], options["max_lora_rank"]

    assert wrapped(17) == (["q_proj", "up_proj"], 32)
    assert wrapped(2, lora_target_modules=["o_proj", "lm_head"]) == (["o_proj"], 8)


def test_engine_arguments_that_contradict_settings():
    for given, name, value in (
        ({"logprobs_mode": "processed_logprobs"}, "logprobs_mode", "raw_logprobs"),
        ({"adapter_dir": "a"}, "enable_lora", False),
        ({"adapter_dir": "a"}, "worker_extension_cls", "my.Extension"),
    ):
        with pytest.raises(StartupError, match=f"`{name}` is {value}"):
            vllm_options(load_settings(given | {"engine_args": {name: value}}))


def test_an_engine_argument_alone_is_also_the_setting():
    def adopted(**given):
        settings = load_settings(given | {"engine_args": arguments})
        settings = adopt_arguments(settings, SimpleNamespace(**vllm_options(settings)))
        return settings.max_logprobs, settings.logprobs_mode, settings.max_adapter_rank

    arguments = {"max_logprobs": 64, "logprobs_mode": "processed_logprobs", "max_lora_rank": 128}
    assert adopted() == (64, "processed_logprobs", 128)
    assert adopted(max_logprobs=5, max_adapter_rank=256) == (5, "processed_logprobs", 128)


def test_check_reads_the_key_file(tmp_path, monkeypatch):
    keys = []
    monkeypatch.setattr(report, "run_checks", lambda url, key, echo: keys.append(key) or True)
    (tmp_path / "keys").write_text("# Ours\nfirst\nsecond\n")
    monkeypatch.setenv("COMPLETIOND_API_KEY_FILE", str(tmp_path / "keys"))
    for flags in ([], ["--api-key", "given"]):
        assert CliRunner().invoke(cli.app, ["check", "localhost", *flags]).exit_code == 0
    assert keys == ["first", "given"]


def test_a_worker_that_cannot_start_says_why_in_one_line(tmp_path, monkeypatch):
    def fail(options):
        raise RuntimeError("No such interface.\nA long story follows.")

    (tmp_path / "config.json").write_text("{}")
    monkeypatch.setattr(loading, "find_spec", lambda name: True)
    monkeypatch.setattr(loading, "_prepare_vllm", lambda *_, **__: (None, {}, None))
    arguments = SimpleNamespace(run_headless=fail)
    monkeypatch.setitem(sys.modules, "completiond.engines.vllm.startup.arguments", arguments)
    with pytest.raises(StartupError, match=r"failed: No such interface\.$"):
        loading.run_worker(Settings(model=str(tmp_path)))
