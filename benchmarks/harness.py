"""lm-evaluation-harness on both engines, against its own transformers back end."""

import json
import subprocess

from benchmarks.contenders import MODEL, Contender
from benchmarks.results import Results
from tests.clients.tasks import OFFLINE

TASKS = {5: 32, 0: 48}
"""Shots, and the number of questions. Each question has four answers."""
RECIPE = {"max_length": 2048, "batch_size": 64, "num_concurrent": 2}
"""As in docs/recipes.md."""
BATCH_SIZES = (1, 4, 16)


def compare(results: Results, field: dict[str, Contender]) -> None:
    for shots, questions in TASKS.items():
        row, stock = (
            f"harness, {shots}-shot",
            {"pretrained": MODEL, "dtype": "float32", "device": "cpu"},
        )
        trials = {
            size: _evaluate("hf", stock | {"batch_size": size}, shots, questions // 8)[0]
            for size in BATCH_SIZES
        }
        best = min(trials, key=trials.__getitem__)
        print(f"    --model hf is fastest at batch size {best}, of {trials}")
        seconds, expected = _evaluate("hf", stock | {"batch_size": best}, shots, questions)
        results.add(row, "s", "hf", seconds)
        for name, server in field.items():
            arguments = {"model": MODEL, "base_url": f"{server.url}/v1/completions"} | RECIPE
            with server.running():
                seconds, scores = _evaluate("local-completions", arguments, shots, questions)
            results.add(row, "s", name, seconds)
            gap = max(abs(one - other) for one, other in zip(expected, scores, strict=True))
            print(f"    loglikelihoods are within {gap:.1e} of those of --model hf")
            if gap > 1e-3:
                raise RuntimeError(f"{name} scores differently from --model hf")


def _evaluate(*arguments: object) -> tuple[float, list[float]]:
    command = [".venv-clients/bin/python", "-m", "benchmarks.evaluate", *map(json.dumps, arguments)]
    output = subprocess.run(command, env=OFFLINE, check=True, capture_output=True).stdout
    seconds, scores = json.loads(output.splitlines()[-1])
    return seconds, scores
