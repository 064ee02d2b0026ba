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

from completiond.engines.grammar.gbnf import is_gbnf, parse_gbnf
from completiond.engines.grammar.lexemes import to_lark
from completiond.engines.grammar.schemas import close_objects

MAX_COMPILE_BYTES = 256 * 2**20
_STACK_BYTES = 4 * 2**20
"""Less than the server's threads have, so that a grammar that is too deep overflows it here."""

# By default llguidance looks ahead through all text that a grammar forces. That never ends for a
# rule such as `/a+/ "a"`, and it turns text that spells a special token into that token.
_NO_LOOKAHEAD = '\n%llguidance {"no_forcing": true}\n'


def main() -> None:
    vocabulary = byte_vocabulary(**json.loads(sys.stdin.buffer.readline()))
    max_bytes = psutil.Process().memory_info().rss + MAX_COMPILE_BYTES
    threading.stack_size(_STACK_BYTES)
    _send({})
    for line in sys.stdin.buffer:
        threading.Thread(target=_watch, args=[vocabulary, max_bytes], kwargs=json.loads(line)).start()
    os._exit(0)


def byte_vocabulary(size: int, special: list[str]) -> llguidance.LLTokenizer:
    """The model's size and special tokens, which Lark can name. Its words would load slowly."""
    tokens = [bytes([byte]) for byte in range(256)] + [name.encode() for name in [*special, "<>"]]
    description = SimpleNamespace(
        tokens=tokens + [b""] * (size - len(tokens)),
        special_token_ids=list(range(256, len(tokens))),
        eos_token_id=len(tokens) - 1,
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
    _send(reply | {"seconds": time.process_time() - start})


def _attempt(vocabulary: llguidance.LLTokenizer, kind: str, source: str) -> dict[str, str]:
    try:
        if kind == "json" and '"oneOf"' in source:
            # llguidance refuses branches that may overlap, and closing them would hide that.
            build(vocabulary, f"start: %json {source}{_NO_LOOKAHEAD}")
        lark = as_lark(kind, source)
        build(vocabulary, lark)
    except RecursionError:
        return {"problem": "it is nested too deeply."}
    except ValueError as error:
        return {"problem": str(error)}
    return {"lark": lark}


def build(vocabulary: llguidance.LLTokenizer, lark: str) -> llguidance.LLMatcher:
    """A matcher that has made its first mask. Raises ValueError."""
    matcher = llguidance.LLMatcher(
        vocabulary,
        llguidance.LLMatcher.grammar_from_lark(lark),
        log_level=0,
        limits=llguidance.LLParserLimits(verbose_errors=False),
    )
    matcher.compute_bitmask()
    if matcher.is_error():
        problem = matcher.get_error()
        # It asserts that its tables are large enough, where it could have checked.
        raise ValueError("it is too large." if problem.startswith("panic") else problem)
    return matcher


def as_lark(kind: str, source: str) -> str:
    return _rules(kind, source) + _NO_LOOKAHEAD


def _rules(kind: str, source: str) -> str:
    if kind == "json":
        schema = json.loads(source)
        close_objects(schema)
        return f"start: %json {json.dumps(schema)}"
    if kind == "grammar":
        return to_lark(parse_gbnf(source)) if is_gbnf(source) else source
    if kind == "regex":
        return f"start: /{llguidance.regex_to_lark(source, '')}/"
    # As one lexeme, since the parser takes only 2,000 alternatives.
    return "start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, json.loads(source)))


def _send(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)
