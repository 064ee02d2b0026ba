"""A Ray cluster of two nodes, which keeps to loopback."""

import os
import secrets
import socket
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.support.servers import started, wait_for


@contextmanager
def two_nodes(*flags):
    """Yields the variables that a client needs, and the processes of both nodes."""
    names = [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup]
    assert names == ["lo"], "Ray listens on every interface, so run this by `make test-clusters`"
    with tempfile.TemporaryDirectory() as home, socket.socket() as closed:
        # Even with usage stats off, Ray asks the clouds' metadata servers where it runs unless
        # this file tells it, and sends one report. That goes to a port of ours, which refuses it.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        closed.bind(("127.0.0.1", 0))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = {
            "HOME": home,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            "RAY_TMPDIR": home,
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *flags]
        start += ["--disable-usage-stats", "--node-ip-address=127.0.0.1", "--min-worker-port=0"]
        start += ["--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        start += [f"--object-store-memory={2**28}"]

        def wait_until_started(process, log):
            wait_for(lambda: process.poll() is not None or "--block" in log.read_text(), 300)
            assert process.poll() is None, log.read_text()

        own = ["--head", f"--port={port}", "--include-dashboard=false"]
        with started([*start, *own], env) as head:
            wait_until_started(*head)
            with started([*start, f"--address=127.0.0.1:{port}"], env) as second:
                wait_until_started(*second)
                yield env | {"RAY_ADDRESS": f"127.0.0.1:{port}"}, [head[0], second[0]]
