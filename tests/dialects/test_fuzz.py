"""Schemathesis on our own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.scripted import ScriptedEngine, scripted_server


@pytest.mark.slow
def test_no_request_gets_a_500(tmp_path, tiny_model):
    from completiond.engines.grammar.grammars import Grammars
    from tests.support.scripted import model_files

    class Checking(ScriptedEngine):
        async def check(self, sampling, opening):
            await grammars.matcher(sampling.constraint)

    grammars = Grammars(model_files(tiny_model).tokenizer)
    engine = Checking(window=64)
    with scripted_server(engine, model=tiny_model, aliases=["*"], max_sequences=16) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        command += [
            "--checks",
            "not_a_server_error,response_schema_conformance,status_code_conformance",
        ]
        command += ["--phases", "examples,fuzzing", "--max-examples", "25", "--seed", "1"]
        command += ["--suppress-health-check", "all", "--generation-database", "none"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, timeout=600)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-2000:]
    assert len(engine.generated) > 10
