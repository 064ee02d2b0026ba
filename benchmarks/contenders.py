"""The servers that are compared. Only the one being measured runs; the others are suspended."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from os import environ

import httpx
import psutil

MODEL = "HuggingFaceTB/SmolLM2-135M"
_ENV = {
    "VLLM_CPU_KVCACHE_SPACE": "3",
    "VLLM_CPU_OMP_THREADS_BIND": "0-1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_USE_RUST_FRONTEND": "0",
}
_COMMON = f"--model {MODEL} --host 127.0.0.1 --dtype float32 --max-model-len 2048"
_COMMON += " --max-logprobs 64"
_OURS = f"-m completiond serve {_COMMON} --engine"
_ENGINE = "--enforce-eager --block-size 32 --worker-cls benchmarks.torch_worker.Worker"
COMMANDS = {
    "peer": f"-m vllm.entrypoints.cli.main serve {_COMMON} {_ENGINE}",
    "vllm": f"{_OURS} vllm {_ENGINE}",
    "embedded": f"{_OURS} embedded",
    "embedded, whole window": "-m completiond serve --engine embedded",
    "scripted": "-m tests.support.scripted",
}


@dataclass
class Contender:
    url: str
    process: psutil.Process
    seconds_to_ready: float

    def front_end(self) -> list[psutil.Process]:
        """All its processes but the engine's."""
        family = [self.process, *self.process.children(recursive=True)]
        return [each for each in family if not re.search("EngineCor|Worker", each.name())]

    def cpu_times(self) -> dict[int, float]:
        return {each.pid: sum(each.cpu_times()[:2]) for each in self.front_end()}

    @property
    def cpu_seconds(self) -> float:
        return sum(self.cpu_times().values())

    def computed_tokens(self) -> float:
        """Prompt tokens that went through the model, which no machine changes."""
        text = httpx.get(f"{self.url}/metrics", trust_env=False).text

        def total(pattern: str) -> float:
            return sum(map(float, re.findall(rf"^{pattern} (\S+)$", text, re.MULTILINE)))

        if "vllm:" in text:
            return total('vllm:prompt_tokens_by_source_total.*"local_compute".*')
        return total("completiond_prompt_tokens_total") - total("completiond_cached_tokens_total")

    @contextmanager
    def running(self) -> Iterator[None]:
        _signal_family(self.process, "resume")
        try:
            yield
        finally:
            _signal_family(self.process, "suspend")


@contextmanager
def start(
    name: str, command: list[str] | None = None, env: dict[str, str] | None = None
) -> Iterator[Contender]:
    """Start a server, time it until /health passes, and hand it over suspended."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [*(command or [sys.executable, *COMMANDS[name].split()]), "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, httpx.Client(trust_env=False) as http:
        started = time.monotonic()
        # Its own process group: one with stopped members is hung up when its shell ends.
        process = psutil.Popen(
            command,
            env=environ | _ENV | (env or {}),
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            while not _healthy(http, url):
                if process.poll() is not None or time.monotonic() - started > 900:
                    raise RuntimeError(f"{name} did not start")
                time.sleep(0.1)
            contender = Contender(url, process, time.monotonic() - started)
            _signal_family(process, "suspend")
            yield contender
        except Exception:
            if process.poll() is not None:
                log.seek(0)
                print(f"{name} exited with {process.returncode}:\n{log.read()[-3000:]}")
            raise
        finally:
            _signal_family(process, "resume")
            with suppress(psutil.TimeoutExpired, psutil.NoSuchProcess):
                process.terminate()
                process.wait(30)
            _signal_family(process, "kill")


def _healthy(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(f"{url}/health").status_code == 200
    except httpx.TransportError:
        return False


def _signal_family(process: psutil.Process, action: str) -> None:
    with suppress(psutil.NoSuchProcess):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                getattr(member, action)()
