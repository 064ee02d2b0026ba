import multiprocessing
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest

from completiond.engines.children import Children, kill
from tests.support.servers import wait_for

SPAWN = multiprocessing.get_context("spawn")


def running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize("load_fails", [False, True])
def test_the_engines_processes_are_killed_and_the_hosts_are_not(load_fails):
    children, hosts, engines = Children(), [], []

    def host():
        hosts.append(subprocess.Popen(["sleep", "60"]))
        hosts.append(SPAWN.Process(target=time.sleep, args=[60]))
        hosts[-1].start()

    try:
        with suppress(KeyError), children.adopt():
            core = SPAWN.Process(target=subprocess.run, args=[["sleep", "60"]])
            core.start()
            (thread := threading.Thread(target=host)).start()
            thread.join()
            engines.append(psutil.Process(core.pid))
            engines += wait_for(
                lambda: [child for child in engines[0].children() if child.name() == "sleep"], 50
            )
            engines[1].suspend()
            if load_fails:
                raise KeyError
        if not load_fails:
            core.kill()  # Its frozen worker is now an orphan.
            core.join()
            children.kill()
        wait_for(lambda: not any(map(running, engines)))
        assert hosts[0].poll() is None
        assert hosts[1].is_alive()
    finally:
        kill(set(engines))
        for process in hosts:
            process.kill()
        hosts[0].wait()
