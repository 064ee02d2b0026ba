"""The servers that are compared. Only the one being measured runs; the others are suspended."""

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
}
_COMMON = f"--model {MODEL} --host 127.0.0.1 --dtype float32 --max-model-len 2048"
_COMMON += " --max-logprobs 64"
_OURS = f"-m completiond serve {_COMMON} --engine"
COMMANDS = {
    "peer": f"-m vllm.entrypoints.openai.api_server {_COMMON} --enforce-eager --block-size 32",
    "vllm": f"{_OURS} vllm --engine-arg enforce_eager=true --engine-arg block_size=32",
    "embedded": f"{_OURS} embedded",
    "embedded, whole window": "-m completiond serve --engine embedded",
    "scripted": "-m tests.support.scripted",
}


@dataclass
class Contender:
    url: str
    process: psutil.Process
    seconds_to_ready: float

    @property
    def cpu_seconds(self) -> float:
        """Of the process that answers HTTP, which for vLLM's front end in Rust is a child."""
        in_rust = (each for each in self.process.children() if each.name() == "vllm-rs")
        times = next(in_rust, self.process).cpu_times()
        return float(times.user + times.system)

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
