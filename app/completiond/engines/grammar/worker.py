"""A child process that writes constraints as Lark, and tries them within limits.

Nothing can interrupt llguidance, so past a limit the whole process ends. It also ends when its
input does, so it cannot outlive its parent. Each message is a line of JSON.
"""

import json
import os
import sys
import threading
import time
from types import SimpleNamespace
from typing import Any

import llguidance
import psutil

from completiond.engines.grammar.translate import translate

MAX_COMPILE_BYTES = 256 * 2**20
_STACK_BYTES = 7 * 2**20
"""Less than the server's and vLLM's threads have, so a deep grammar overflows it here first."""


def main() -> None:
    vocabulary = load_vocabulary(**json.loads(sys.stdin.buffer.readline()))
    max_bytes = psutil.Process().memory_info().rss + MAX_COMPILE_BYTES
    threading.stack_size(_STACK_BYTES)
    _send({})
    for line in sys.stdin.buffer:
        threading.Thread(
            target=_watch, args=[vocabulary, max_bytes], kwargs=json.loads(line)
        ).start()
    os._exit(0)


def load_vocabulary(tokens: list[str], special: list[int]) -> llguidance.LLTokenizer:
    """From each token's bytes as Latin-1, which is far quicker than from a whole tokenizer."""
    description = SimpleNamespace(
        tokens=[token.encode("latin-1") for token in [*tokens, "<>"]],
        special_token_ids=[*special, len(tokens)],
        eos_token_id=len(tokens),
        bos_token_id=None,
    )
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(description), slices=[])


def _watch(
    vocabulary: llguidance.LLTokenizer, max_bytes: int, kind: str, source: str, seconds: float
) -> None:
    reply: dict[str, Any] = {}
    process, start = psutil.Process(), time.process_time()
    work = threading.Thread(target=lambda: reply.update(_attempt(vocabulary, kind, source)))
    work.start()
    while work.is_alive():
        if time.process_time() - start > seconds or process.memory_info().rss > max_bytes:
            os._exit(1)
        work.join(0.01)
    if not reply:  # The thread failed, as it does when the system refuses it memory.
        os._exit(1)
    _send(reply | {"seconds": time.process_time() - start})


def _attempt(vocabulary: llguidance.LLTokenizer, kind: str, source: str) -> dict[str, str]:
    try:
        return {"lark": translate(vocabulary, kind, source)}
    except RecursionError:
        return {"problem": "it is nested too deeply."}
    except ValueError as error:
        return {"problem": str(error)}


def _send(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)
