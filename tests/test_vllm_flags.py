"""Command lines that were written for `vllm serve`, and the settings that they give."""

import shlex

import pytest
from typer.testing import CliRunner

from completiond import StartupError, cli
from completiond.server import process
from completiond.service.loading import start as loading
from completiond.settings import read_keys


@pytest.fixture
def given(monkeypatch):
    """The settings that a command line gives, but for those that it leaves at their defaults."""
    found = []
    monkeypatch.setattr(process, "serve", lambda settings: found.append(settings) or 0)
    monkeypatch.setattr(loading, "run_worker", lambda settings: found.append("a worker"))
    monkeypatch.setattr(cli.signal, "signal", lambda *_: None)

    def settings_of(line):
        result = CliRunner().invoke(cli.app, ["serve", *shlex.split(line)], catch_exceptions=False)
        assert result.exit_code == 0, result.output
        if (settings := found.pop()) == "a worker":
            return settings
        keys = {"api_key": keys} if (keys := read_keys(settings)) else {}
        return settings.model_dump(exclude_defaults=True) | keys

    return settings_of


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m --served-model-name a b c", {"served_name": "a", "aliases": ["b", "c"]}),
        ("--served_model_name=a --model m", {"served_name": "a"}),
        ("m --served-model a b", {"served_name": "a", "aliases": ["b"]}),
        ("m --enable-lora --lora-module a=b", {"adapters": {"a": "b"}}),
        (
            """m --override-generation-config '{"temperature": 0.2}'"""
            " --override_generation_config.top_k=5",
            {"defaults": {"temperature": 0.2, "top_k": 5}},
        ),
        ("m --api-key a b,c", {"api_key": ["a", "b,c"]}),
        ("--api-key -a m", {"api_key": ["-a"]}),
        ("m --enable-lora --lora-modules a=b c=d", {"adapters": {"a": "b", "c": "d"}}),
        ("""m --lora-modules '{"name": "a", "path": "b"}'""", {"adapters": {"a": "b"}}),
        ("m --max-lora-rank 8 -asc 2", {"max_adapter_rank": 8, "api_server_count": 2}),
        ("""m --allowed-origins '["*"]'""", {"cors_origins": ["*"]}),
        (
            """m --return-tokens-as-token-ids --defaults '{"seed": 1}'""",
            {"defaults": {"seed": 1, "return_tokens_as_token_ids": True}},
        ),
        ("m --max_model_len=99 --root-path llm/", {"max_model_len": 99, "root_path": "/llm"}),
        ("m --max-logprobs -1 --no_draw_seeds", {"max_logprobs": -1, "draw_seeds": False}),
        ("--disable-log-requests m --enable-prompt-tokens-details", {}),
        ("--disable-uvicorn-access-log m --uvicorn-log-level warning --max-log-len=9", {}),
        ("--max_num_seqs 9 m", {"engine_args": {"max_num_seqs": 9}}),
        ("--trust-remote-code m", {"engine_args": {"trust_remote_code": True}}),
        ("m --revision 1e5", {"engine_args": {"revision": "1e5"}}),
    ],
)
def test_what_needs_no_vllm(engine, given, line, expected):
    assert given(line) == {"model": "m"} | expected


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("-tp 2 m", {"tensor_parallel_size": 2}),
        (
            "m --no-enable-prefix-caching -O3",
            {"enable_prefix_caching": False, "optimization_level": 3},
        ),
        ("m --max-model-len 32k --seed -1", {"max_model_len": "32k", "seed": -1}),
        ("m --gpu-memory-util .9", {"gpu_memory_utilization": ".9"}),
        (
            "m --hf_overrides.a_b.c 1.5 --hf-overrides.d=e",
            {"hf_overrides": {"a_b": {"c": 1.5}, "d": "e"}},
        ),
        ("m --lora-target-modules a b", {"lora_target_modules": ["a", "b"]}),
        ("m --disable-log-stats --response-role assistant", {"disable_log_stats": True}),
    ],
)
def test_engine_flags_in_any_spelling_reach_vllm(given, tiny_model, line, expected):
    from completiond.engines.vllm.startup.arguments import parse_arguments

    assert given(line) == {"model": "m", "engine_args": expected}
    parse_arguments({"model": tiny_model} | expected)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("m --tool-call-parser hermes", "does not offer --tool-call-parser"),
        ("--enable-auto-tool-choice m", "does not offer --enable-auto-tool-choice"),
        ("m --max-pendin 1 --prot 1", "--(max-pendin|prot). Did you mean `(max-pending|port)`"),
        ('m --lora-modules \'{"name": "a"}\'', "--lora-modules takes NAME=PATH"),
        ("m --override-generation-config [1]", "--override-generation-config takes JSON"),
        ("""m --override-generation-config '{"warmth": 1}'""", "warmth"),
        ("m --config missing.yaml", "Cannot read missing.yaml"),
    ],
)
def test_what_is_lacking_or_misspelt_is_named(engine, given, line, words):
    with pytest.raises(StartupError, match=words):
        given(line)


def test_a_yaml_file_gives_way_to_the_command_line(engine, given, tmp_path):
    (file := tmp_path / "vllm.yaml").write_text(
        "model: m\r\nport: 1\r\napi_key: [a, b]\r\nserved-model-name: s\r\nmax-num-seqs: 9\r\n"
        "trust-remote-code: true\r\ndisable-log-stats: false\r\nheadless: false\r\nhost:\r\n",
        encoding="utf-8-sig",
    )
    arguments = {"max_num_seqs": 9, "trust_remote_code": True}
    expected = {"model": "m", "port": 1, "api_key": ["a", "b"], "served_name": "s"}
    assert given(f"--config {file}") == expected | {"engine_args": arguments}
    overridden = {"model": "n", "port": 2, "api_key": ["c"]}
    overridden["engine_args"] = arguments | {"max_num_seqs": 3}
    line = f"n --port 2 --config={file} --api-key c --max_num_seqs 3"
    assert given(line) == expected | overridden


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("api-key: 0123", {"api_key": ["0123"]}),
        ("api-key: [yes, -b]\nport: 1", {"api_key": ["yes", "-b"], "port": 1}),
        ("served-model-name: [1.10, -b]", {"served_name": "1.10", "aliases": ["-b"]}),
        ("allowed-origins: [a, b]", {"cors_origins": ["a", "b"]}),
        ('trust-remote-code: "true"', {"engine_args": {"trust_remote_code": True}}),
        ('trust-remote-code: "False"', {"engine_args": {"trust_remote_code": False}}),
        ("override-generation-config: {top_p: 0.5}", {"defaults": {"top_p": 0.5}}),
        ("lora-modules: [{name: a, path: b}]", {"adapters": {"a": "b"}}),
        ("--port: 1", {"port": 1}),
    ],
)
def test_a_yaml_value_stays_as_typed_and_with_its_key(engine, given, tmp_path, text, expected):
    (file := tmp_path / "vllm.yaml").write_text(f"{text}\nmodel: m")
    assert given(f"--config {file}") == {"model": "m"} | expected


def test_vllms_key_is_the_last_resort(given, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert given("m")["api_key"] == ["theirs"]
    assert given("m --api-key ours")["api_key"] == ["ours"]


def test_headless_is_a_worker(given):
    assert given("m --headless") == "a worker"
