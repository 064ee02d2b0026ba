"""A child process that renders chat templates within limits. Each message is a line of JSON.

Jinja's sandbox keeps a template from Python's objects, but not from looping or filling memory.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import psutil
from transformers.utils.chat_template_utils import render_jinja_template

SECONDS = 2
MAX_BYTES = 256 * 2**20


def main() -> None:
    max_chars = json.loads(sys.stdin.buffer.readline())["max_chars"]
    with suppress(ValueError):  # macOS has no such limit.
        resource.setrlimit(
            resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MAX_BYTES,) * 2
        )
    print("{}", flush=True)
    for line in sys.stdin.buffer:
        signal.setitimer(signal.ITIMER_PROF, SECONDS)  # Its signal ends the process.
        reply = _render(json.loads(line), max_chars)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


def _render(arguments: dict[str, Any], max_chars: int) -> dict[str, str]:
    try:
        rendered: Any = render_jinja_template(**arguments)
        (text,) = rendered[0]
        if len(text) > max_chars:
            return {"problem": f"it gives over {max_chars} characters."}
        text.encode()  # A template can make a lone surrogate.
    except Exception as error:  # A template can raise anything.
        return {"problem": str(error)[:400] or f"it needs over {MAX_BYTES} bytes."}
    return {"text": text}
