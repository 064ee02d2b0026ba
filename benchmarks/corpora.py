"""`completiond score` on shards: its rate and CPU time at a GPU's pace, and how both grow."""

import gzip
import json
import random
import re
from contextlib import ExitStack
from os import environ
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import COMPLETIOND, run
from benchmarks.contenders import MODEL, start
from benchmarks.gpu_pace import SERVERS
from benchmarks.healing import TEXTS
from benchmarks.load import send, tokens
from benchmarks.results import Results

_WORDS = [word for word in TEXTS["prose"].split() if word.isalpha() and word.islower()]
_PACE = {"PREFILL_TOKENS_PER_SECOND": environ.get("PREFILL_TOKENS_PER_SECOND", "100000")}
DATATROVE = [".venv-clients/bin/python", "-m", "benchmarks.datatrove_scores", MODEL]


def write_shards(folder: Path, count: int, rows: int, words: int, seed: int = 0) -> Path:
    """Each row has about as many tokens as words, and 2 kB in all."""
    folder.mkdir()
    draws = random.Random(seed)
    for number in range(count):
        with gzip.open(folder / f"{number}.jsonl.gz", "wt", compresslevel=1) as file:
            for row in range(rows):
                text = " ".join(draws.choices(_WORDS, k=words))
                note = "x" * max(2000 - len(text), 0)
                print(json.dumps({"id": f"{number}/{row}", "text": text, "note": note}), file=file)
    return folder


def measure(results: Results, shards: int = 8, rows: int = 250, repeats: int = 2) -> None:
    """The engine's own rate is what it reaches on token ids, from a client that keeps nothing."""
    name, draws = "GPU's pace, shards of 1,000-token documents", random.Random(0)
    with ExitStack() as stack:
        scratch, servers = Path(stack.enter_context(TemporaryDirectory())), []
        for side in ("peer", "vllm"):
            command, env = SERVERS[side]
            paced = [w.replace("paced_worker.Paced", "prefill_worker.Prefill") for w in command]
            servers.append(stack.enter_context(start(side, paced, env | _PACE)))
        theirs, ours = servers
        for repeat in range(1 + repeats):
            size = rows if repeat else 8  # The first only warms up.
            source = write_shards(scratch / f"in{repeat}", shards, size, 970, repeat)
            with ours.running():
                bodies = [{"continuations": tokens(draws, 1000)} for _ in range(shards * size)]
                rate = 1000 * len(bodies) / send(ours.url, bodies, 256, "/v1/loglikelihood")
                before = ours.cpu_seconds
                own = run(*COMPLETIOND, "score", source, "-o", f"{source}a", "--url", ours.url)
                own_cpu = own.cpu_seconds + ours.cpu_seconds - before
            with theirs.running():
                before = theirs.cpu_seconds
                peer = run(*DATATROVE, theirs.url, source, f"{source}b")
                peer_cpu = peer.cpu_seconds + theirs.cpu_seconds - before
            count = int(re.findall(r"(\d+) tokens scored", own.stderr)[0])
            if repeat:
                results.add(name, "tokens/s", "engine", rate)
                results.add(name, "tokens/s", "score", count / own.seconds)
                results.add(name, "tokens/s", "datatrove", count / peer.seconds)
                results.add(name, "µs/token", "datatrove", 1e6 * peer_cpu / count)
                results.add(name, "µs/token", "score", 1e6 * own_cpu / count)


def growth(_: Results, shards: int = 10, rows: int = 300) -> None:
    with TemporaryDirectory() as scratch, start("scripted") as server, server.running():
        for count, size in ((shards, rows), (10 * shards, rows), (shards, 10 * rows)):
            source = write_shards(Path(scratch, f"{count}x{size}"), count, size, 8)
            cost = run(*COMPLETIOND, "score", source, "-o", f"{source}a", "--url", server.url)
            print(
                f"`score` on {count} shards of {size} rows: CPU {cost.cpu_seconds:.1f} s, "
                f"peak memory {cost.peak_mib:.0f} MiB"
            )
