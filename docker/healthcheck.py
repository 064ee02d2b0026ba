"""The images' health check. It fails unless /health answers 200, wherever the server listens."""

import os
import sys
from argparse import ArgumentParser
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

# Process 1 is completiond, or an init that was given the entrypoint and its arguments.
words: list[str] = []
with suppress(OSError):
    words = Path("/proc/1/cmdline").read_text().split("\0")
while words and not words.pop(0).endswith(("/completiond", "/entrypoint.sh")):
    pass
if words and words[0] in ("run", "score", "generate", "compare", "worker", "check"):
    sys.exit(0)  # These listen on no port, and the container ends when they do.

parser = ArgumentParser(allow_abbrev=False)
for name in ("host", "port", "config"):
    parser.add_argument(f"--{name}", default=os.environ.get(f"COMPLETIOND_{name.upper()}"))
flags, _ = parser.parse_known_args(words)
port = flags.port or os.environ.get("PORT")
if flags.config and not port:
    from completiond.settings import load_settings  # This takes a second, so only when needed.

    port = load_settings({}, Path(flags.config)).port

# On Linux a connection to 0.0.0.0 or :: goes to loopback.
connection = HTTPConnection(flags.host or "127.0.0.1", int(port or 8000), timeout=5)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
