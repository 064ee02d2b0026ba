import pytest
from typer.testing import CliRunner

from completiond import cli


@pytest.fixture
def command(tmp_path, monkeypatch):
    """`completiond` in an empty folder. A refusal raises `StartupError`."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def score(command):
    def scored(server, source, output, *flags):
        return command("score", source, "-o", output, "--url", server.url, *flags)

    return scored
