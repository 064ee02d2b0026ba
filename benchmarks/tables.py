"""`completiond score` against minicons, counting each whole command."""

import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.contenders import MODEL, start
from benchmarks.healing import TEXTS
from benchmarks.load import send, tokens
from benchmarks.results import Results

_WORDS = [word for word in TEXTS["prose"].split() if word.isalpha()]
BATCH_SIZES = (1, 4, 16, 64)


def _text(draws: random.Random, words: int) -> str:
    return " ".join(draws.choices(_WORDS, k=words))


def measure(results: Results) -> None:
    draws = random.Random(0)
    contexts = [_text(draws, 190) for _ in range(16)]
    sentences = [{"text": _text(draws, draws.randint(6, 10))} for _ in range(1000)]
    pairs = [{"context": each, "text": _text(draws, 4)} for each in contexts for _ in range(8)]
    _compare(results, "a table of 1,000 sentences", sentences, [])
    templates = ["--context", "{context}", "--continuation", " {text}"]
    _compare(results, "a table of pairs with shared contexts", pairs, templates)
    _entropies(results)


def _compare(results: Results, name: str, rows: list[dict[str, str]], flags: list[str]) -> None:
    with TemporaryDirectory() as scratch:
        whole, trial, theirs, ours = (Path(scratch, f"{file}.csv") for file in "abcd")
        for path, part in ((whole, rows), (trial, rows[: max(len(rows) // 16, 16)])):
            with path.open("w", newline="") as file:
                (writer := csv.DictWriter(file, rows[0])).writeheader()
                writer.writerows(part)
        minicons = [".venv-clients/bin/python", "-m", "benchmarks.minicons_scores", MODEL]
        trials = {size: float(_run([*minicons, trial, theirs, size])[1]) for size in BATCH_SIZES}
        best = min(trials, key=trials.__getitem__)
        print(f"    minicons is fastest at batch size {best}, of {trials}")
        results.add(name, "s", "minicons", _run([*minicons, whole, theirs, best])[0])
        score = [sys.executable, "-m", "completiond", "score", whole, MODEL, "-o", ours]
        results.add(name, "s", "embedded", _run([*score, "--engine", "embedded", *flags])[0])
        scores = (float(row["logprob"]) for row in csv.DictReader(ours.read_text().splitlines()))
        gap = max(abs(a - b) for a, b in zip(scores, json.loads(theirs.read_text()), strict=True))
        print(f"    scores are within {gap:.1e} of those of minicons")
        if gap > 1e-3:
            raise RuntimeError("completiond scores differently from minicons")


def _run(command: list[object]) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
    return time.perf_counter() - started, done.stdout


def _entropies(results: Results) -> None:
    draws = random.Random(0)
    for engine in ("embedded", "vllm"):
        with start(engine) as server, server.running():
            for repeat in range(6):
                for side, wanted in (("without", False), ("with", True)):
                    fields = {"detail": "words", "entropy": wanted, "correct_words": wanted}
                    bodies = [{"continuations": tokens(draws, 512), **fields} for _ in range(2)]
                    rate = 1024 / send(server.url, bodies, 2, "/v1/loglikelihood")
                    if repeat:  # The first only warms up.
                        results.add(
                            f"entropy and corrected words, {engine}", "tokens/s", side, rate
                        )
