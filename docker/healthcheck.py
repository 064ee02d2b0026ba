"""The images' health check. It fails unless /health answers 200, wherever the server listens."""

import os
import ssl
import sys
from argparse import ArgumentParser
from contextlib import suppress
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path

# Process 1 is completiond, or an init that was given the entrypoint and its arguments.
words: list[str] = []
with suppress(OSError):
    words = Path("/proc/1/cmdline").read_text().split("\0")
while words and not words.pop(0).endswith(("/completiond", "/entrypoint.sh")):
    pass
others = ("run", "score", "generate", "compare", "worker", "check")
if "--headless" in words or (words and words[0] in others):
    sys.exit(0)  # These listen on no port, and the container ends when they do.

parser = ArgumentParser(allow_abbrev=False)
names = ("host", "port", "config", "ssl_certfile")
for name in names:
    parser.add_argument(*{f"--{name}", f"--{name.replace('_', '-')}"}, dest=name)
flags = {name: value for name, value in vars(parser.parse_known_args(words)[0]).items() if value}
given = {name: os.environ.get(f"COMPLETIOND_{name.upper()}") for name in names} | flags
given["port"] = given["port"] or os.environ.get("PORT")
if (config := given["config"]) and config.endswith((".yaml", ".yml")):
    import yaml

    table = yaml.safe_load(Path(config).read_bytes()) or {}
    given |= {name.replace("-", "_"): value for name, value in table.items()} | flags
elif config:
    from completiond.settings import load_settings

    settings = load_settings({}, Path(config))
    given = {name: given[name] or getattr(settings, name, None) for name in names}

# On Linux a connection to 0.0.0.0 or :: goes to loopback. The certificate names another host.
address = given["host"] or "127.0.0.1", int(given["port"] or 8000)
if given["ssl_certfile"]:
    connection = HTTPSConnection(*address, timeout=5, context=ssl._create_unverified_context())
else:
    connection = HTTPConnection(*address, timeout=5)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
