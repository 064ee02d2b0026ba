"""How long a trainer's update from a folder keeps the server from answering."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from tempfile import TemporaryDirectory

import httpx
from transformers import AutoModelForCausalLM

from benchmarks.contenders import MODEL, start
from benchmarks.load import tokens
from benchmarks.results import Results


def measure(results: Results) -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(TemporaryDirectory())
        AutoModelForCausalLM.from_pretrained(MODEL).save_pretrained(folder)
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        theirs = [("/pause?mode=keep", None), ("/collective_rpc", reload), ("/resume", None)]
        ours = [("/update_weights", {"weight_dir": folder})]
        env = {"VLLM_SERVER_DEV_MODE": "1", "COMPLETIOND_TRAINING": "1"}
        # vLLM's default way of reloading fails on a CPU, so the peer takes the way that we do.
        env |= {"COMPLETIOND_WEIGHTS_DIR": folder, "VLLM_RELOAD_MODE": "layerwise"}
        field = {
            name: stack.enter_context(start(name, env=env)) for name in ("peer", "vllm", "embedded")
        }
        for _ in range(3):
            for name, server in field.items():
                with server.running():
                    seconds = longest_wait(server.url, theirs if name == "peer" else ours)
                results.add("an update's pause", "s", name, seconds)


def longest_wait(url: str, calls: list[tuple[str, dict | None]]) -> float:
    """The longest time between the replies of a client that asks for one token after another."""
    draws = random.Random(0)
    with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:

        def ask() -> float:
            body = {"prompt": tokens(draws, 4), "max_tokens": 1}
            http.post("/v1/completions", json=body).raise_for_status()
            return time.perf_counter()

        def update() -> None:
            # Every call is made before any is checked, since a server left paused answers nobody.
            for reply in [http.post(path, json=body) for path, body in calls]:
                reply.raise_for_status()

        answered = [ask()]
        with ThreadPoolExecutor(1) as pool:
            updating = pool.submit(update)
            while not updating.done():
                answered.append(ask())
            updating.result()
        answered.append(ask())
    return max(later - earlier for earlier, later in pairwise(answered))
