"""Real server processes on loopback."""

import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M"
COMMAND = [os.environ.get("SERVER_COMMAND") or str(Path(sys.executable).with_name("completiond"))]
FORKED = [sys.executable, "-m", "tests.support.forked"]
SLOWED = [sys.executable, "-m", "tests.support.slowed"]
VLLM_ARGS = {"enforce_eager": True, "block_size": 32, "max_num_seqs": 64}


def wait_for(condition, seconds=20, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} s"
        time.sleep(0.02)
    return result


def gone(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(running, processes)))


class Client:
    """A server's address, and short ways to call it."""

    def __init__(self, url, key=None):
        self.url = url
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, timeout=300, headers=headers, trust_env=False)

    def post(self, path="/v1/completions", /, **body):
        return self.http.post(path, json=body)

    def complete(self, prompt, **fields):
        response = self.post(prompt=prompt, **fields)
        assert response.status_code == 200, response.text
        return response.json()

    def choice(self, prompt, **fields):
        (choice,) = self.complete(prompt, **fields)["choices"]
        return choice

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def health(self):
        response = self.http.get("/health")
        assert (response.status_code == 200) == (response.json()["status"] == "ready")
        return response.json()["status"]

    def wait_until_idle(self):
        gauges = ("active_sequences", "queued_sequences", "pending_requests")
        wait_for(lambda: not any(self.metric(f"completiond_{name}") for name in gauges))


class Server(Client):
    def __init__(self, url, key, process, log):
        super().__init__(url, key)
        self.process = process
        self.log = log.read_text

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


@contextmanager
def started(command, env=()):
    """A process and the path of its log. It is ended afterwards, with whatever it started."""
    clean = {name: v for name, v in os.environ.items() if not name.startswith("COMPLETIOND_")}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as output:
            process = subprocess.Popen(
                command, stdout=output, stderr=output, env=clean | dict(env), cwd=ROOT
            )
        try:
            yield process, log
        finally:
            _end(process)
            print(log.read_text()[-30_000:])  # pytest shows it if the test failed.


@contextmanager
def run_process(command, env=(), key=None, ready=True):
    with started(command, env) as (process, log):

        def logged(pattern):
            assert process.poll() is None, log.read_text()[-6000:]
            return re.search(pattern, log.read_text())

        url = wait_for(lambda: logged(r"Listening on (https?://[\d.:]+)"), 60, "listening")[1]
        if ready:
            wait_for(lambda: logged("Ready"), 900, "readiness")
        server = Server(url, key, process, log)
        with server.http:
            yield server


def _end(process):
    if process.poll() is None:
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(40)
        for member in (process, *family):
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def engine_flags(arguments):
    return [f"--engine-arg={name}={value}" for name, value in arguments.items()]


def run_server(
    engine, model=SMOL, *, engine_args=(), env=(), key=None, ready=True, program=None, **settings
):
    program = program or ([*FORKED, "completiond"] if engine == "vllm" else COMMAND)
    command = [*program, "serve", "--engine", engine, "--model", str(model), "--port", "0"]
    command += ["--dtype", "float32", *(["--api-key", key] if key else [])]
    command += engine_flags((VLLM_ARGS if engine == "vllm" else {}) | dict(engine_args))
    variables = {f"COMPLETIOND_{name.upper()}": str(value) for name, value in settings.items()}
    return run_process(command, variables | dict(env), key, ready)
