"""Our calls and configs against vLLM's Python API, at both ends of the supported range."""

import os
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.vllm


@pytest.mark.parametrize(("version", "path"), [("0.32", ""), ("0.35", f"{sys.prefix}/newest")])
def test_calls_and_configs(version, path):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engines.vllm_api", version],
        env=os.environ | {"PYTHONPATH": path, "VLLM_TARGET_DEVICE": "cpu"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-4000:]
