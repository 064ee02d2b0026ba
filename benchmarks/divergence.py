"""`completiond compare` against llama-perplexity, which it takes from LLAMA_PERPLEXITY or PATH.

LLAMA_KL_FILES names two GGUF files of SmolLM2-360M, with a comma between: float32, then Q4_K_M.
"""

import json
import re
import shutil
from os import environ
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import psutil
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.commands import COMPLETIOND, run
from benchmarks.results import Results

MODEL = "HuggingFaceTB/SmolLM2-360M"
_CHUNK = 512


def measure(results: Results, chunks: int = 40, threads: int | None = None) -> None:
    program = shutil.which(environ.get("LLAMA_PERPLEXITY", "llama-perplexity"))
    if not (program and "LLAMA_KL_FILES" in environ):
        print("Skipping the KL divergence: it needs LLAMA_PERPLEXITY and LLAMA_KL_FILES.")
        return
    exact, quantized = environ["LLAMA_KL_FILES"].split(",")
    with TemporaryDirectory() as scratch:
        whole, documents, logits = (Path(scratch, name) for name in ("a.txt", "b.jsonl", "logits"))
        _write_texts(whole, documents, chunks)
        theirs = [program, "-f", whole, "-c", _CHUNK, "--chunks", chunks, "--no-escape"]
        theirs += ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
        theirs += ["-t", threads or psutil.cpu_count(logical=False), "--kl-divergence-base", logits]
        peer = [run(*theirs, "-m", exact), run(*theirs, "-m", quantized, "--kl-divergence")]
        compare = [*COMPLETIOND, "compare", documents, MODEL, quantized, "--json"]
        compare += ["--engine", "embedded", "--dtype", "float32"]
        own, starts = run(*compare), run(*compare, "--first-tokens", _CHUNK // 2)
    for side, costs in (("llama.cpp", peer), ("embedded", [own])):
        name = f"KL divergence on {chunks * _CHUNK} tokens"
        results.add(name, "s", side, sum(cost.seconds for cost in costs))
        results.add(f"{name}, peak memory", "MiB", side, max(cost.peak_mib for cost in costs))
        print(f"    {side} wrote {sum(cost.written_mib for cost in costs):.1f} MiB")
    # llama.cpp scores only each chunk's second half, so the first halves are taken out of ours.
    every, first = json.loads(own.stdout), json.loads(starts.stdout)
    total, early = (each["candidates"][0]["kl"] * each["tokens"] for each in (every, first))
    kl = (total - early) / (every["tokens"] - first["tokens"])
    their_kl = float(re.findall(r"Mean +KLD: +([\d.]+)", peer[1].stdout + peer[1].stderr)[0])
    print(f"    KL on the same positions: {kl:.5f}, and {their_kl:.5f} from llama.cpp")


def _write_texts(whole: Path, documents: Path, chunks: int) -> None:
    """llama.cpp puts a BOS before the text, cuts it into chunks, and makes each one's first token
    a BOS. The documents are what is left of those chunks."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    prose = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    whole.write_text(text := prose[: 8 * _CHUNK * (chunks + 1)], "utf-8")
    ids = tokenizer.encode(text).ids
    parts = (ids[at * _CHUNK : (at + 1) * _CHUNK - 1] for at in range(chunks))
    documents.write_text("".join(json.dumps({"text": tokenizer.decode(p)}) + "\n" for p in parts))
