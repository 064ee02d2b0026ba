"""Both engines against vLLM's own server."""

import json
import random
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders import MODEL, Contender, start
from benchmarks.load import SCORE, Workload, send, streams, tokens
from benchmarks.results import Results
from tests.clients.tasks import OFFLINE, write_choice_task

HARNESS = Path(".venv-clients/bin/lm_eval")
NAMES = ("peer", "vllm", "embedded")


def one_round(results: Results, number: int, workloads: list[Workload], *, harness: bool) -> None:
    """Start each server afresh. They take turns on each repeat, as a shared host's speed drifts."""
    draws = random.Random(number)
    with ExitStack() as servers:
        started = {name: servers.enter_context(start(name)) for name in _order(number)}
        field = {name: started[name] for name in NAMES}
        warm_up = [*streams(draws, 2, 4, logprobs=5), {"prompt": tokens(draws, 40), **SCORE}]
        for name, server in field.items():
            results.add("start to ready", "s", name, server.seconds_to_ready)
            with server.running():
                send(server.url, warm_up, 3)
        for workload in workloads:
            for repeat in range(workload.repeats):
                bodies, rates = workload.make(draws), {}
                for name in _order(number + repeat):
                    with field[name].running():
                        rates[name] = workload.rate(field[name].url, bodies)
                for name in NAMES:
                    results.add(workload.name, workload.unit, name, rates[name])
        for label, logprobs in (("", None), (", logprobs 5", 5)):
            bodies = streams(draws, 16, 96, logprobs=logprobs)
            for name in ("peer", "vllm"):
                cost = 1e6 * _cpu_seconds(field[name], bodies) / (16 * 96)
                results.add(f"API process CPU{label}", "µs/token", name, cost)
        if harness:
            _evaluate(results, field)


def _order(turn: int) -> tuple[str, ...]:
    """Each goes first in turn, so that none always follows the same neighbour."""
    first = turn % len(NAMES)
    return NAMES[first:] + NAMES[:first]


def _cpu_seconds(server: Contender, bodies: list[dict[str, object]]) -> float:
    with server.running():
        before = server.cpu_seconds
        send(server.url, bodies, len(bodies))
        return server.cpu_seconds - before


def _evaluate(results: Results, field: dict[str, Contender]) -> None:
    """The harness's own wall time, with its start-up, on a 5-shot task with four answers."""
    scores = {}
    for name, server in field.items():
        with tempfile.TemporaryDirectory() as folder, server.running():
            task = write_choice_task(Path(folder), questions=16)
            arguments = f"model={MODEL},base_url={server.url}/v1/completions,num_concurrent=4"
            command = [HARNESS, "run", "--model", "local-completions", "--model_args", arguments]
            command += ["--include_path", folder, "--tasks", task, "--log_samples"]
            started = time.perf_counter()
            subprocess.run(
                [*command, "--output_path", folder], env=OFFLINE, check=True, capture_output=True
            )
            results.add("lm-evaluation-harness", "s", name, time.perf_counter() - started)
            lines = next(Path(folder).rglob("samples_*.jsonl")).read_text().splitlines()
            samples = [json.loads(line) for line in lines]
        scores[name] = [float(score) for s in samples for score, _ in s["filtered_resps"]]
        gap = max(abs(a - b) for a, b in zip(scores["peer"], scores[name], strict=True))
        accuracy = sum(sample["acc"] for sample in samples) / len(samples)
        print(f"    accuracy {accuracy:.4f}; loglikelihoods within {gap:.1e} of the peer's")
        if gap > 1e-3:
            raise RuntimeError(f"{name} scores differently from the peer")
