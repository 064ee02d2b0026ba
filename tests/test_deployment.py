"""The files in configs/ and docker/, as far as they can be tried without Docker."""

import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from completiond.engines.embedded.loading.model import Options
from completiond.settings import load_settings
from tests.support.servers import ROOT, run_process


def test_every_config_loads():
    configs = {path.stem: load_settings({}, path) for path in ROOT.glob("configs/*.toml")}
    assert configs.keys() == {
        *("laptop", "one-gpu", "evaluation", "several-gpus", "two-nodes", "ray", "writing", "code")
    }
    assert Options(**configs["laptop"].engine_options()).kv_cache_mib == 1024


def test_the_gpu_image_has_the_vllm_that_is_tested_and_that_make_run_installs():
    (version,) = re.findall(r"ARG VLLM_VERSION=(\S+)", (ROOT / "docker/gpu.Dockerfile").read_text())
    assert f"vllm=={version}" in (ROOT / "configs/pins/gpu.txt").read_text().split()


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ([], ["serve"]),
        (
            ["--model", "worker", "--api-key", "a b"],
            ["serve", "--model", "worker", "--api-key", "a b"],
        ),
        (["serve", "--port", "1"], ["serve", "--port", "1"]),
        (["worker", "--config", "a b.toml"], ["worker", "--config", "a b.toml"]),
        (["check", "http://localhost:8000"], ["check", "http://localhost:8000"]),
    ],
)
def test_the_entrypoint_serves_unless_a_command_comes_first(given, passed, tmp_path):
    (tmp_path / "completiond").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "completiond").chmod(0o755)
    command = ["sh", ROOT / "docker/entrypoint.sh", *given]
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(command, env=env, text=True).splitlines() == passed


@pytest.mark.parametrize(
    ("command", "runs"),
    [("serve", "completiond serve"), ("bench", "python3 -m vllm.entrypoints.cli.main bench")],
)
def test_a_chart_that_names_vllm_serve_gets_our_server(command, runs, tmp_path):
    (programs := tmp_path / "bin").mkdir()
    shutil.copy(ROOT / "docker/entrypoint.sh", tmp_path)
    shutil.copy(ROOT / "docker/vllm.sh", programs / "vllm")
    for name in ("completiond", "python3"):
        (programs / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"\n')
    for program in programs.iterdir():
        program.chmod(0o755)
    env = {"PATH": f"{programs}:{os.environ['PATH']}"}
    printed = subprocess.check_output(["vllm", command, "a b"], env=env, text=True)
    assert printed.splitlines() == [*runs.split(), "a b"]


@pytest.mark.slow
def test_the_entrypoint_and_health_check_honour_runpods_variables(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    env = {
        "PORT": port,
        "MODEL_NAME": tiny_model,
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }

    def check():
        command = [sys.executable, ROOT / "docker/healthcheck.py"]
        return subprocess.run(command, env=env, capture_output=True).returncode

    assert check() == 1
    with run_process(["sh", "docker/entrypoint.sh", "--api-key", "k"], env, key="k") as server:
        assert (server.url.endswith(port), check()) == (True, 0)
        assert server.http.get("/ping").status_code == 200
        assert server.complete("a")["model"] == tiny_model
