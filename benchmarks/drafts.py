"""What drafts gain on an edit, and what they cost on prose."""

import inspect
import sys
import textwrap
from contextlib import ExitStack

from benchmarks.contenders import start
from benchmarks.load import Body, send
from benchmarks.results import Results

MODEL = "HuggingFaceTB/SmolLM2-360M"
_CODE = inspect.getsource(textwrap.indent)
_TOKENS = 128
_EDIT = (
    f"{_CODE}\n\n# The same function, with `prefix` renamed to `margin`:\n"
    "def indent(text, margin, predicate=None):"
)
BODIES: dict[str, Body] = {
    "an edit": {"prompt": _EDIT, "temperature": 0},
    # After a line break with no indent, this model indents with tabs, so every line differs.
    "an edit of every line": {"prompt": _EDIT + "\n", "temperature": 0},
    "prose": {"prompt": "The lighthouse keeper opened the door and saw", "temperature": 0.8},
}


def measure(results: Results) -> None:
    serve = [sys.executable, "-m", "completiond", "serve", MODEL, "--engine", "embedded"]
    commands = {"without": [*serve, "--engine-arg", "draft_tokens=0"], "with": serve}
    with ExitStack() as stack:
        field = {name: stack.enter_context(start(name, each)) for name, each in commands.items()}
        for kind, body in BODIES.items():
            for seed in range(6):
                request = body | {"seed": seed, "max_tokens": _TOKENS, "ignore_eos": True}
                for name, server in field.items():
                    with server.running():
                        seconds = send(server.url, [request], 1)
                    if seed:  # The first only warms up, and caches the prompt.
                        results.add(f"drafts, {kind}", "tokens/s", name, _TOKENS / seconds)
