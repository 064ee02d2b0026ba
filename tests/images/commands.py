"""What both ways of building share."""

import re
import subprocess

from tests.support.servers import ROOT

VLLM_BASE = "docker.io/vllm/vllm-openai:v"
(VLLM_VERSION,) = re.findall(
    r"ARG VLLM_VERSION=(\S+)", (ROOT / "docker/gpu.Dockerfile").read_text()
)


def run(*command):
    """The result, with all that the command printed in `stdout`."""
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=3600
    )


def output(*command):
    """The standard output of a command that has to succeed."""
    result = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout
