"""`completiond check` passes a sound server, and names each fault that is planted in one."""

import subprocess
import sys

import pytest

from completiond import StartupError
from completiond.check.client import Client
from completiond.check.report import run_checks
from tests.support.servers import COMMAND, run_process

pytestmark = pytest.mark.slow
FORGETS_SEEDS = """
from completiond import cli
import numpy

make = numpy.random.default_rng
numpy.random.default_rng = lambda seed=None: make()
cli.main()
"""


def check(*arguments):
    command = [*COMMAND, "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


def failures(output):
    return [line[6:29].strip() for line in output if line.startswith("FAIL")]


def test_a_sound_server_passes(request, engine):
    """A real model would take over a minute on vLLM's CPU build."""
    server = request.getfixturevalue("server" if engine == "embedded" else "tiny_server")
    result = check(f"{server.url}/v1/")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (", deterministic" in result.stdout) == (engine == "embedded")
    assert sum(line.startswith("ok") for line in result.stdout.splitlines()) == 6


def test_a_server_that_forgets_seeds_fails(tiny_model):
    command = [sys.executable, "-c", FORGETS_SEEDS, "serve", tiny_model, "--port", "0"]
    with run_process([*command, "--api-key", "k"]) as server:
        result = check(server.url, "--api-key", "k")
        assert (result.returncode, failures(result.stdout.splitlines())) == (
            1,
            ["seeds under load"],
        )
        with pytest.raises(StartupError, match=r"HTTP 401.*Send an API key"):
            run_checks(server.url, None, print)
    with pytest.raises(StartupError, match=r"Cannot check .*refused"):
        run_checks(server.url, None, print)


def drop_a_character(fields, choice):
    choice["text"] = choice["text"][:-1]


def keep_the_stop(fields, choice):
    choice["text"] += "".join(fields.get("stop", ""))


def count_offsets_in_bytes(fields, choice):
    starts = choice["logprobs"]["text_offset"]
    starts[:] = [len(choice["text"][:start].encode()) for start in starts]


def spoil_one_cached_row(fields, choice):
    if "cache_salt" in fields:
        choice["logprobs"]["token_logprobs"][64] -= 1e-5


def report_tempered_logprobs(fields, choice):
    if fields.get("temperature"):
        choice["logprobs"]["token_logprobs"][-1] /= 2


@pytest.mark.embedded
@pytest.mark.parametrize(
    ("calls", "fault", "name"),
    [
        (["streamed_choice"], drop_a_character, "stream and whole reply"),
        (["complete"], keep_the_stop, "stops"),
        (["complete", "streamed_choice"], count_offsets_in_bytes, "offsets"),
        (["complete"], spoil_one_cached_row, "cached and cold scores"),
        (["complete"], report_tempered_logprobs, "generated and scored"),
    ],
)
def test_each_check_sees_its_fault(tiny_server, monkeypatch, calls, fault, name):
    def spoilt(sound):
        def call(client, prompt, **fields):
            reply = sound(client, prompt, **fields)
            fault(fields, reply.get("choices", [reply])[0])
            return reply

        return call

    for call in calls:
        monkeypatch.setattr(Client, call, spoilt(getattr(Client, call)))
    output = []
    assert not run_checks(tiny_server.url, None, output.append)
    assert name in failures(output)
    assert "seeds under load" not in failures(output)
