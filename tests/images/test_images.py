"""Both images, built and run as a user would: on Docker where an engine runs, else on buildah."""

import json
import os
import shutil
import socket
from functools import cache

import pytest

from tests.images.buildah import Buildah
from tests.images.commands import VLLM_BASE, VLLM_VERSION, run
from tests.images.docker import Docker
from tests.support.servers import ROOT, SMOL, Client, wait_for

KEY = "a-key"
ENV = {
    "COMPLETIOND_API_KEY": KEY,
    "MODEL_NAME": SMOL,
    "COMPLETIOND_DTYPE": "float32",
    "COMPLETIOND_SHUTDOWN_GRACE": "50",
    "OMP_NUM_THREADS": "1",  # On a busy machine, more threads only wait for each other.
}
SCORE = {"prompt": "The man turned on the faucet.", "echo": True, "max_tokens": 0, "logprobs": 0}
# From a plain forward pass in transformers.
LOGPROBS = pytest.approx([None, -6.5620, -6.4180, -3.3619, -1.8330, -7.4065, -2.1201], abs=1e-3)
POST = """
import sys
from urllib.request import Request, urlopen
body, key = sys.argv[1:]
request = Request("http://127.0.0.1:8000/v1/completions", body.encode(), {"x-api-key": key})
print(urlopen(request).read().decode())
"""
both_images = pytest.mark.parametrize("kind", ["cpu", "gpu"])


@pytest.fixture(scope="module")
def tool():
    has_engine = shutil.which("docker") and run("docker", "info").returncode == 0
    if not has_engine and (os.geteuid() or not shutil.which("buildah")):
        pytest.fail("Start Docker, or run as root with the programs that buildah.py names.")
    chosen = Docker() if has_engine else Buildah()
    yield chosen
    chosen.close()


@pytest.fixture(scope="module")
def image(tool):
    @cache
    def built(kind):
        tool.prepare(kind)
        tag = f"completiond-test:{kind}"
        result = tool.build(tag, ROOT / f"docker/{kind}.Dockerfile", ROOT)
        assert result.returncode == 0, result.stdout[-6000:]
        return tag

    return built


@pytest.fixture
def is_healthy(tool, image, kind):
    form, *command = tool.config(image(kind))["Healthcheck"]["Test"]
    assert form == "CMD"
    return lambda container: container.exec(*command).returncode == 0


def wait_for_log(container, text):
    def logged():
        assert container.is_running(), container.log()[-6000:]
        return text in container.log()

    wait_for(logged, 1200, f"{text!r} in the log")


@both_images
def test_it_serves_and_then_serves_again_from_its_volume_with_no_network(
    tool, image, kind, is_healthy
):
    arguments = tool.gpu_arguments if kind == "gpu" else ()
    engine = tool.gpu_engine if kind == "gpu" else "embedded"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    hub = {name: value for name, value in os.environ.items() if name.startswith("HF_HUB_")}
    flags = [*arguments, "--host", "127.0.0.1", "--port", str(port)]

    assert list(tool.config(image(kind))["Volumes"]) == ["/cache"]
    with tool.volume(image(kind)) as volume:
        with tool.start(image(kind), flags, ENV | hub, volume, network="host") as container:
            wait_for_log(container, "Listening")
            assert not is_healthy(container)
            wait_for_log(container, "Ready")
            assert is_healthy(container)
            assert f"on the {engine} engine" in container.log()
            status = container.exec("cat", "/proc/1/status").stdout
            assert "Name:\tcompletiond\n" in status
            assert "Uid:\t10001\t10001\t" in status

            url = f"http://127.0.0.1:{port}"
            client = Client(url, KEY)
            assert Client(url).post(**SCORE).status_code == 401
            assert client.choice(**SCORE)["logprobs"]["token_logprobs"] == LOGPROBS

            # A stream that SIGTERM interrupts still runs to its end.
            body = {"prompt": "1, 2, 3, 4,", "temperature": 0, "stop": ", 9", "stream": True}
            with client.http.stream("POST", "/v1/completions", json=body) as stream:
                assert container.stop() == 0, container.log()[-6000:]
                *chunks, last = (line[6:] for line in stream.iter_lines() if line[:5] == "data:")
            text = "".join(json.loads(chunk)["choices"][0]["text"] for chunk in chunks)
            assert (text, last) == (" 5, 6, 7, 8", "[DONE]")

        offline = ENV | {"HF_HUB_OFFLINE": "1"}
        with tool.start(image(kind), arguments, offline, volume, network="none") as container:
            wait_for_log(container, "Ready")
            assert is_healthy(container)
            reply = container.exec("python3", "-c", POST, json.dumps(SCORE), KEY).stdout
            assert json.loads(reply)["choices"][0]["logprobs"]["token_logprobs"] == LOGPROBS
            assert container.stop() == 0, container.log()[-6000:]


@both_images
def test_it_refuses_to_start_without_a_key(tool, image, kind):
    with (
        tool.volume(image(kind)) as volume,
        tool.start(image(kind), [], {}, volume, network="none") as container,
    ):
        wait_for(lambda: not container.is_running(), 120, "an exit")
        assert "Set --api-key" in container.log()


def test_the_health_check_finds_a_configs_port_and_spares_a_worker(tool, image, tmp_path):
    """In the place of completiond is a script that answers on port 8123 alone."""
    (tmp_path / "completiond").write_text("#!/bin/sh\necho started; python3 -m http.server 8123\n")
    (tmp_path / "health").touch()
    (tmp_path / "own.toml").write_text("port = 8123\n")
    (tmp_path / "Dockerfile").write_text(
        f"FROM {image('cpu')}\n"
        "COPY --chmod=755 completiond /usr/local/bin/\n"
        "COPY --chmod=644 health own.toml ./\n"
    )
    tag = "completiond-test:scripted"
    result = tool.build(tag, tmp_path / "Dockerfile", tmp_path)
    assert result.returncode == 0, result.stdout
    _, *check = tool.config(tag)["Healthcheck"]["Test"]
    listening = ("python3", "-c", "import socket; socket.create_connection(('127.0.0.1', 8123))")

    def passes(*arguments, **env):
        with tool.volume(tag) as volume, tool.start(tag, arguments, env, volume, "none") as started:
            wait_for(lambda: started.exec(*listening).returncode == 0, 120, "listening")
            return started.exec(*check).returncode == 0

    assert not passes()
    assert passes("worker")
    assert not passes("--model", "worker")
    assert passes("--config", "own.toml")
    assert passes(COMPLETIOND_CONFIG="own.toml")
    assert not passes("--config", "own.toml", PORT="8000")
    assert passes("serve", "--port=8123", PORT="8000")


def test_the_gpu_image_keeps_compiled_kernels_in_its_volume(tool, image):
    """Triton and FlashInfer, which only a GPU would set to work, write under the home folder."""
    code = (
        "from pathlib import Path; from vllm import envs;"
        "from torch._inductor.runtime.cache_dir_utils import cache_dir;"
        "print(); print(Path.home(), envs.VLLM_CACHE_ROOT, cache_dir())"
    )
    folders = tool.output(image("gpu"), "python3", "-c", code).splitlines()[-1].split()
    assert folders == ["/cache", "/cache/vllm", "/cache/inductor"]


def test_the_gpu_image_keeps_the_packages_of_its_base(tool, image):
    ours, base = (
        set(tool.output(name, "python3", "-m", "pip", "list", "--format=freeze").split())
        for name in (image("gpu"), VLLM_BASE + VLLM_VERSION)
    )
    assert any(package.startswith("nvidia-nccl") for package in base)
    assert base < ours


def test_the_gpu_build_fails_if_a_package_of_its_base_changes(tool, image, tmp_path):
    """Without the override, uv does as pip does, and puts back the NCCL that torch pins."""
    image("gpu")
    version = f"{VLLM_VERSION}-without-override"
    (tmp_path / "Dockerfile").write_text(
        f"FROM {VLLM_BASE}{VLLM_VERSION}\nRUN truncate --size 0 $UV_OVERRIDE\n"
    )
    result = tool.build(VLLM_BASE + version, tmp_path / "Dockerfile", tmp_path)
    assert result.returncode == 0, result.stdout
    argument = f"--build-arg=VLLM_VERSION={version}"
    result = tool.build("completiond-test:refused", ROOT / "docker/gpu.Dockerfile", ROOT, argument)
    assert result.returncode != 0
    assert "Installing completiond replaced nvidia-nccl" in result.stdout
