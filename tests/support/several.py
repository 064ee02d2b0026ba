"""`completiond serve` with a scripted engine in each of several request processes."""

import math
import os
import subprocess
import sys
from functools import partial

from completiond import StartupError, cli
from completiond.engines.peers import PEERS
from completiond.server import process
from completiond.service.service import Service
from tests.support.scripted import ScriptedEngine, model_files


class SharedScript:
    """A child that only sleeps stands for the engine's core."""

    modules = ("tests.support.several", "transformers.models.auto.tokenization_auto")

    def __init__(self, settings, _):
        self.settings, self.processes = settings, settings.api_server_count
        self._core = subprocess.Popen(["sleep", "900"])
        self.pids = [self._core.pid]

    def start(self):
        from tests.support.several import join  # Pickle cannot find it under `__main__`.

        return [partial(join, self.settings)] * self.processes

    @property
    def dead(self):
        return self._core.poll() is not None

    def close(self):
        self._core.kill()


def join(settings, metrics):
    if str(PEERS.index) == os.environ.get("SCRIPTED_FAILURE"):
        raise StartupError("This process was told to fail.")
    engine = ScriptedEngine(capacity=(32, math.inf))
    engine.pause = 0.02
    return Service(settings, model_files(), engine, metrics)


COMMAND = [sys.executable, "-m", "tests.support.several", "serve", "--port", "0"]

if __name__ == "__main__":
    process.serve = partial(process.serve, load=SharedScript)
    cli.main()
