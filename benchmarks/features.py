"""What DRY, banned strings and an adapter cost, against the same streams without them."""

import random
import sys
import tempfile

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks.contenders import COMMANDS, MODEL, Contender, start
from benchmarks.healing import TEXTS
from benchmarks.load import Body, send, streams, tokens
from benchmarks.results import Results

_LENGTH, _WINDOW = 16, 2048
_WORDS = TEXTS["prose"].split()
_BANS = list(dict.fromkeys(" ".join(_WORDS[at : at + 3]) for at in range(2000)))[:1000]
"""Phrases of common words, so that many tokens begin one."""


def measure(results: Results) -> None:
    story = {"prompt": tokens(random.Random(0), _WINDOW - _LENGTH)}
    with tempfile.TemporaryDirectory() as folder:
        config = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), config).save_pretrained(folder)
        for engine in ("vllm", "embedded"):
            command = [sys.executable, *COMMANDS[engine].split(), "--adapters", f"tuned={folder}"]
            with start(engine) as plain, start(engine, command) as adapted:
                for name, repeats, shared, server, own in (
                    ("DRY on a full window", 3, story, plain, {"dry_multiplier": 0.8}),
                    ("1,000 bans", 3, {}, plain, {"banned_strings": _BANS}),
                    ("an adapter of rank 16", 2, {}, adapted, {"model": "tuned"}),
                ):
                    sides = {"without": (plain, shared), "with": (server, shared | own)}
                    _compare(results, f"{name}, {engine}", sides, repeats)


def _compare(
    results: Results, row: str, sides: dict[str, tuple[Contender, Body]], repeats: int
) -> None:
    draws = random.Random(row)  # Prompts of an earlier row would come from the cache.
    for server, fields in sides.values():
        with server.running():  # This also caches a shared prompt, so that generation is timed.
            send(server.url, streams(draws, 1, 2, **fields), 1)
    for count in (1, 16):
        for repeat in range(repeats):
            rates = {}
            for side in sorted(sides, reverse=bool(repeat % 2)):
                server, fields = sides[side]
                with server.running():
                    bodies = streams(draws, count, _LENGTH, **fields)
                    rates[side] = count * _LENGTH / send(server.url, bodies, count)
            for side in sides:
                results.add(f"{row}, {count} at once", "tokens/s", side, rates[side])
