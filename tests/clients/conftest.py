"""Real clients, unmodified, from a venv of their own. Each is pointed at loopback before use."""

import os

import pytest

from tests.support.servers import run_server

KEY = "test-key"
os.environ |= {
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "LLM_ENGINE_DISABLE_VERSION_CHECK": "1",
}


@pytest.fixture(scope="session")
def server():
    with run_server(
        "embedded", key=KEY, max_model_len=2048, aliases="gpt-3.5-turbo-instruct"
    ) as running:
        os.environ |= {
            "OPENAI_API_KEY": KEY,
            "RUNPOD_API_KEY": KEY,
            "RUNPOD_ENDPOINT_BASE_URL": f"{running.url}/v2",
            "SCALE_API_KEY": KEY,
            "LLM_ENGINE_BASE_PATH": running.url,
        }
        running.key = KEY
        yield running
