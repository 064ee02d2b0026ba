"""The embedded engine against llama.cpp's server, on each GGUF file in LLAMA_GGUF_DIR.

It takes `llama-server` from LLAMA_SERVER or else PATH. That should be built for this CPU.
"""

import random
import re
import shutil
import sys
from os import environ
from pathlib import Path

import psutil

from benchmarks.contenders import Contender, start
from benchmarks.load import Body, Workload, send, streams, tokens
from benchmarks.results import Results

_SAMPLING = {"temperature": 1, "top_k": 40, "min_p": 0}
"""With no top-k, llama.cpp would sort the vocabulary for each token."""
_PREFILL = 256


def _prefill(draws: random.Random) -> list[Body]:
    return [{"prompt": tokens(draws, _PREFILL), "max_tokens": 1}]


def _streams(count: int) -> Workload:
    def make(draws: random.Random) -> list[Body]:
        bodies = streams(draws, count, 24, **_SAMPLING)
        return [body | {"prompt": body["prompt"][:4]} for body in bodies]

    return Workload(f"{count} at once", "tokens/s", make, count, 3)


WORKLOADS = (_streams(1), _streams(8), Workload("prefill", "prompts/s", _prefill, 1, 3))


def measure(results: Results) -> None:
    server = shutil.which(environ.get("LLAMA_SERVER", "llama-server"))
    files = sorted(Path(environ.get("LLAMA_GGUF_DIR", ".")).glob("*.gguf"))
    if not (server and files):
        print("Skipping llama.cpp: it needs LLAMA_SERVER, and files in LLAMA_GGUF_DIR.")
        return
    for file in files:
        _compare(results, server, file)


def _compare(results: Results, server: str, file: Path) -> None:
    """They take turns on each repeat, as a shared host's speed drifts."""
    threads = psutil.cpu_count(logical=False)
    theirs = f"--host 127.0.0.1 --threads {threads} --parallel 8 --ctx-size 4096 --cache-ram 0"
    ours = "-m completiond serve --engine embedded --engine-arg draft_tokens=0"
    draws = random.Random(0)
    with (
        start("llama.cpp", [server, "--model", str(file), *theirs.split()]) as peer,
        start("embedded", [sys.executable, *ours.split(), str(file)]) as embedded,
    ):
        field = {"llama.cpp": peer, "embedded": embedded}
        for contender in field.values():
            with contender.running():
                send(contender.url, streams(draws, 1, 2), 1)
        for workload in WORKLOADS:
            for repeat in range(workload.repeats):
                bodies, rates = workload.make(draws), {}
                for name in sorted(field, reverse=bool(repeat % 2)):
                    with field[name].running():
                        rates[name] = workload.rate(field[name].url, bodies)
                for name in field:
                    results.add(f"{file.stem}, {workload.name}", workload.unit, name, rates[name])
        for name, contender in field.items():
            results.add(f"{file.stem}, start", "s", name, contender.seconds_to_ready)
            results.add(f"{file.stem}, peak memory", "MiB", name, _peak_mib(contender))


def _peak_mib(contender: Contender) -> float:
    status = Path(f"/proc/{contender.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
