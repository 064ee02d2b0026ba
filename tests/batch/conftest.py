import pytest
from typer.testing import CliRunner

from completiond import cli


@pytest.fixture
def score(tmp_path, monkeypatch):
    """`completiond score` on a server, in an empty folder. A refusal raises `StartupError`."""
    monkeypatch.chdir(tmp_path)

    def scored(server, source, output, *flags):
        arguments = ["score", source, "-o", output, "--url", server.url, *flags]
        return CliRunner().invoke(cli.app, arguments, catch_exceptions=False)

    return scored
