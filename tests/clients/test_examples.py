"""Every example in the manual that talks to a server, or opens a model, run as it is written.

A block of text right after an example is what it prints, with … for what is left out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.tasks import write_choice_task
from tests.support.servers import COMMAND, ROOT, run_server

ADDRESS = "http://127.0.0.1:8000"
EXAMPLE = re.compile(
    r"(<!-- Not run by the tests -->\n)?```(sh|python)\n(.*?)```\s*(?:```text\n(.*?)```)?",
    re.DOTALL,
)
EXAMPLES = [
    pytest.param(language, code, shown, id=f"{file.stem}-{number}")
    for file in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    for number, (skipped, language, code, shown) in enumerate(EXAMPLE.findall(file.read_text()))
    if not skipped and (ADDRESS in code or "import completiond" in code)
]


@pytest.fixture(scope="module")
def keyless():
    with run_server("embedded", max_logprobs=64) as server:
        yield server


@pytest.mark.parametrize(("language", "code", "shown"), EXAMPLES)
def test_example(keyless, tmp_path, language, code, shown):
    python = (
        Path(COMMAND[0]).with_name("python") if "import completiond" in code else sys.executable
    )
    task = write_choice_task(tmp_path, questions=1, shots=1)
    env = {
        "TASKS": f"{tmp_path / task}.yaml",
        "PATH": f"{Path(sys.executable).parent}:{Path(COMMAND[0]).parent}:{os.environ['PATH']}",
    }
    command = [python if language == "python" else "sh", "-c", code.replace(ADDRESS, keyless.url)]
    result = subprocess.run(
        command, env=os.environ | env, capture_output=True, text=True, cwd=tmp_path, timeout=300
    )
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.strip()
    assert not re.search(r'"(error|message|warnings)":(?!null)', result.stdout)
    pieces = "".join(shown.split()).split("…")
    assert re.search(".*?".join(map(re.escape, pieces)), "".join(result.stdout.split())), (
        result.stdout
    )
