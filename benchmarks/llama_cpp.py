"""The embedded engine against llama.cpp's server, with f16 weights.

It takes `llama-server` from LLAMA_SERVER or else PATH. LLAMA_GGUF_DIR holds a file for each model,
such as SmolLM2-135M.gguf, from llama.cpp's `convert_hf_to_gguf.py --outtype f16`.
"""

import random
import shutil
import sys
from itertools import product
from os import environ
from pathlib import Path

import psutil

from benchmarks.contenders import MODEL, start
from benchmarks.load import WORKLOADS, send, streams
from benchmarks.results import Results

MODELS = (MODEL, "HuggingFaceTB/SmolLM2-360M", "openai-community/gpt2")
_SAMPLINGS = {
    "top-p": {"temperature": 1, "top_k": 0, "min_p": 0},
    "greedy": {"temperature": 0, "top_k": 1},
}
"""llama.cpp's defaults differ from the API's. With no top-k it sorts, which greedy leaves out."""


def measure(results: Results) -> None:
    for model in MODELS:
        _compare(results, model)


def _compare(results: Results, model: str) -> None:
    """They take turns on each repeat, as a shared host's speed drifts."""
    short = model.rpartition("/")[2]
    server = shutil.which(environ.get("LLAMA_SERVER", "llama-server"))
    weights = Path(environ.get("LLAMA_GGUF_DIR", "."), f"{short}.gguf")
    if not server or not weights.is_file():
        lacking = f"{weights} (see LLAMA_GGUF_DIR)" if server else "llama-server (see LLAMA_SERVER)"
        print(f"Skipping llama.cpp on {short}: there is no {lacking}.")
        return
    threads = psutil.cpu_count(logical=False)
    theirs = f"--host 127.0.0.1 --threads {threads} --parallel 16 --ctx-size 4096 --cache-ram 0"
    ours = f"-m completiond serve --model {model} --engine embedded --dtype float32"
    draws = random.Random(0)
    with (
        start("llama.cpp", [server, "--model", str(weights), *theirs.split()]) as peer,
        start("embedded", [sys.executable, *ours.split()]) as embedded,
    ):
        field = {"llama.cpp": peer, "embedded": embedded}
        for contender in field.values():
            with contender.running():
                send(contender.url, streams(draws, 16, 2), 16)
        workloads = [workload for workload in WORKLOADS if "stream" in workload.name]
        for workload, (kind, fields) in product(workloads, _SAMPLINGS.items()):
            for repeat in range(workload.repeats):
                bodies, rates = [body | fields for body in workload.make(draws)], {}
                for name in sorted(field, reverse=bool(repeat % 2)):
                    with field[name].running():
                        rates[name] = workload.rate(field[name].url, bodies)
                for name in field:
                    results.add(
                        f"{workload.name}, {kind}, {short}", workload.unit, name, rates[name]
                    )
